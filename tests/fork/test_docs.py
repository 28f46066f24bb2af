"""
The manual's Python blocks and shell commands run, its links lead somewhere, and its reference of flags is current.

A page's commands run in order, in one folder, and then its Python blocks as one script. A block that starts with a
comment such as `# name.py` is saved as that file first.
"""

import argparse
import gzip
import json
import math
import os
import random
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import sentencepiece
import write_flags_page
from accelerate.state import AcceleratorState
from composer.patches import exported_patches, with_needs
from datasets import Dataset
from exporter.pages import FENCE, headings
from torch.distributed.run import get_args_parser

from tests.pretraining.families_helper import STACKS
from transformers import (
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    BartConfig,
    BertConfig,
    BertForMaskedLM,
    T5Config,
    train_t5_tokenizer,
)
from transformers.cli.transformers import app
from transformers.pretraining.families import family_of, saved_type
from transformers.testing_utils import slow


ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs/source/en"
MANUAL = sorted(
    page
    for pattern in ("README.md", "EXPORTING.md", "docs/**/*.md", "examples/**/*.md", "benchmark/*.md")
    for page in ROOT.glob(pattern)
)
PAGES = sorted({*MANUAL, *ROOT.glob("*.md"), *ROOT.glob("patches/*.md")})
# A page that goes on from another, with its files and its functions.
CONTINUES = {DOCS / "fine_tuning.md": DOCS / "quickstart.md"}
FILE_NAME = re.compile(r"# (\w+\.(?:py|yaml))\n")
VARIABLES = {"$NODE_RANK": "0", "$FIRST_NODE": "localhost"}


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def commands(page):
    """Each command of the page's shell blocks, as its words."""
    lines = "".join(blocks(page, "bash")).replace("\\\n", " ").replace(" && ", "\n").splitlines()
    return [[VARIABLES.get(word, word) for word in shlex.split(line, comments=True)] for line in lines if line]


def value_of(flag, words, default=None):
    words = [part for word in words for part in (word.split("=", 1) if word.startswith("--") else [word])]
    return words[words.index(flag) + 1] if flag in words else default


@pytest.fixture(scope="module")
def stand_ins():
    """Made-up text, and a tokenizer for it."""
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=rng.randint(2, 5))) for _ in range(80)]
    words += "The sat on the mat A function returns".split()

    def text(lines):
        return [" ".join(rng.choices(words, k=12)) + "." for _ in range(lines)]

    return text, train_t5_tokenizer(text(200), vocab_size=200)


@pytest.fixture
def folder(tmp_path, monkeypatch, stand_ins):
    """The reader's working folder. It has the files that the manual names, and a folder for each name on the Hub."""
    text, tokenizer = stand_ins
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("HF_HOME", str(tmp_path / ".home"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HOME", str(tmp_path / ".home"))
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / ".modules"))
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / ".cache")

    def write(name, lines):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        with (gzip.open if name.endswith(".gz") else open)(name, "wt", encoding="utf-8") as file:
            file.write("\n".join(lines) + "\n")

    for name in ("corpus.txt", "corpus/a.txt", "en.txt", "de.txt", "hu.txt", "wikitext-2/test.txt"):
        write(name, text(400))
    for name in ("valid.txt", "wikitext-2/valid.txt"):
        write(name, text(100))
    write("corpus/a.jsonl.gz", [json.dumps({"text": line}) for line in text(400)])
    for name in ("train.jsonl", "test.jsonl", "nerkor-hu/train.jsonl", "nerkor-hu/test.jsonl"):
        write(name, [json.dumps({"input": line, "target": line.split()[0]}) for line in text(4)])
    for name in ("labelled.jsonl", "labelled-test.jsonl"):
        write(name, [json.dumps({"input": line, "target": str(index % 2)}) for index, line in enumerate(text(8))])
    Path("nerkor-hu-text").mkdir()
    Dataset.from_dict({"text": [f"{line} ő" for line in text(400)]}).to_parquet("nerkor-hu-text/train.parquet")
    for name in "bcd":
        write(f"corpus/{name}.txt", text(20))
    sentencepiece.SentencePieceTrainer.train(input="corpus.txt", model_prefix="my", vocab_size=80, minloglevel=2)
    for name, subset in {"Salesforce/wikitext": "wikitext-103-raw-v1", "allenai/c4": "en"}.items():
        splits = [{"split": split, "path": f"{split}.txt"} for split in ("train", "validation")]
        write(
            f"{name}/README.md",
            ["---", json.dumps({"configs": [{"config_name": subset, "data_files": splits}]}), "---"],
        )
        write(f"{name}/train.txt", text(400))
        write(f"{name}/validation.txt", text(40))

    t5 = {"vocab_size": 400, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_heads": 2, "num_layers": 1}
    AutoModelForSeq2SeqLM.from_config(T5Config(**t5)).save_pretrained("google-t5/t5-small")
    tokenizer.save_pretrained("google-t5/t5-small")
    for name in ("t5-config", "google/t5-v1_1-base", "google/t5-v1_1-small"):
        T5Config(**t5, feed_forward_proj="gated-gelu", tie_word_embeddings=False).save_pretrained(name)
        tokenizer.save_pretrained(name)
    BartConfig(vocab_size=300, d_model=16, encoder_ffn_dim=16, decoder_ffn_dim=16).save_pretrained(
        "facebook/bart-base"
    )
    bert = BertConfig(vocab_size=200, hidden_size=12, intermediate_size=8, num_hidden_layers=1)
    for part in (BertForMaskedLM(bert), tokenizer):
        part.save_pretrained("google-bert/bert-base-uncased")
    monkeypatch.setattr("transformers.pretraining.budget.timing._DRY_SECONDS", 0)
    yield tmp_path
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
        del sys.modules[name]
    AcceleratorState._reset_state(reset_partial_state=True)


def save_files(page):
    for block in blocks(page, "(?:python|yaml)"):
        if named := FILE_NAME.match(block):
            Path(named[1]).write_text(block, encoding="utf-8")


def script_of(page, name):
    return ROOT / name if (ROOT / name).is_file() else page.parent / name


def run_here(page, words):
    """Runs `transformers ...` or `python SCRIPT ...` in this process."""
    with pytest.MonkeyPatch.context() as patch:
        try:
            if words[0] == "transformers":
                assert not app(words[1:], standalone_mode=False)
            else:
                script = script_of(page, words[1])
                patch.setattr(sys, "argv", [str(script), *words[2:]])
                patch.syspath_prepend(script.parent)
                runpy.run_path(str(script), run_name="__main__")
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)


def without_launcher(words):
    """What each process of `torchrun` or of the Slurm script runs."""
    if words[0] == "torchrun":
        args = get_args_parser().parse_args(words[1:])
        return [*([] if args.no_python else ["python"]), args.training_script, *args.training_script_args]
    if words[0] == "sbatch":
        script = next(word for word in words if word.endswith(".slurm"))
        subprocess.run(["bash", "-n", ROOT / script], check=True)
        return ["transformers", "pretrain", *words[words.index(script) + 1 :]]
    return words


def trains(words):
    return words[:2] == ["transformers", "pretrain"] or bool(re.search(r"run_\w+lm\.py$", words[1]))


def pretrain(page, words, run):
    """Runs a pretraining command at tiny size, and checks what it leaves."""
    resumed = value_of("--resume_from_checkpoint", words)
    only_scores = "--do_eval" in words and "--do_train" not in words
    # A higher number stays higher, so that a run can be made longer.
    steps = 2 + int(value_of("--max_steps", words, 0)) // 2000 % 8
    is_timed = "--max_minutes" in words
    tiny = ["--max_minutes", "0.001"] if is_timed else [] if only_scores else ["--max_steps", str(steps)]
    if not (resumed or only_scores):
        tiny += ["--max_seq_length", "32", "--max_eval_samples", "8", "--disable_tqdm", "true"]
    if family := STACKS.get(value_of("--model_type", words)):
        tiny += ["--config_overrides", f"{value_of('--config_overrides', words, '')},{family['config_overrides']}"]
    if not any(word.startswith("--") or word.endswith(".yaml") for word in words):
        tiny += ["--demonstration", "reference"]
    output = resumed or value_of("--output_dir", words)
    if not output:
        output = f"output-{len(list(Path().glob('output-*')))}"
        tiny += ["--output_dir", output]
    run(page, [*words, *tiny])

    output = Path(output)
    if {"--prepare_only", "--dry_run"} & {*words}:
        assert any(output.rglob("tokenizer.json")) and not (output / "model.safetensors").exists()
        return
    results = json.loads((output / "eval_results.json").read_bytes())
    assert 0 < results["eval_loss"] < math.inf
    if "--sampling_alpha" in words:
        assert results["eval_de_loss"] > 0
    if only_scores:
        assert not (output / "model.safetensors").exists()
    else:
        state = json.loads((output / "trainer_state.json").read_bytes())
        # How many steps fit into a time depends on the machine.
        assert state["global_step"] == (state["max_steps"] if is_timed else steps) > 0
        trust = {"trust_remote_code": "--model_class" in words}
        kind = family_of(saved_type(json.loads((output / "config.json").read_bytes()))).architecture
        model = kind.auto_class.from_pretrained(output, **trust)
        assert len(AutoTokenizer.from_pretrained(output, **trust)) <= model.config.vocab_size
        assert all(weight.isfinite().all() for weight in model.parameters())


class Parsed(BaseException):
    pass


def parse_only(page, words):
    """Checks a command that needs the network, another machine or hours."""
    if words[0].endswith("pip"):
        result = subprocess.run([sys.executable, "-m", "pip", *words[1:], "--help"], capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
    elif words[0] == "make":
        assert re.search(rf"^{words[1]}:", (ROOT / "Makefile").read_text(encoding="utf-8"), re.MULTILINE)
    elif words[0] == "python" and words[1].startswith(("benchmark/", "utils/")):
        parse = argparse.ArgumentParser.parse_args

        def parse_and_stop(*args, **kwargs):
            raise Parsed(parse(*args, **kwargs))

        with pytest.MonkeyPatch.context() as patch, pytest.raises(Parsed):
            patch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
            run_here(page, words[: words.index(">")] if ">" in words else words)
    else:
        assert words[0] == "echo" or words[:3] == ["python", "-m", "venv"], f"No test covers `{shlex.join(words)}`."


def follow(page, words, capsys):
    words = without_launcher(words)
    if trains(words):
        pretrain(page, words, run_here)
    elif words[:2] == ["transformers", "finetune"]:
        run_here(page, [*words, "--max_steps", "2", "--learning_rate", "0.01", "--disable_tqdm", "true"])
        results = json.loads(Path(value_of("--output_dir", words), "all_results.json").read_bytes())
        assert len(results["test_scores"]) == int(value_of("--seeds", words, 1))
    elif words[:2] == ["transformers", "compare"]:
        run_here(page, words)
        assert all(Path(name).stat().st_size for name in words[words.index("--output") + 1 :])
    elif words[:2] == ["transformers", "fill"]:
        capsys.readouterr()
        run_here(page, words)
        printed = capsys.readouterr().out
        # A model of BART's objective writes the whole text anew.
        assert printed.endswith("\n") if "<mask>" in words[3] else re.search(r"(?s)(The|returns) ?\[.*\]", printed)
    elif words[1].endswith("train_t5_tokenizer.py"):
        run_here(page, words)
        tokenizer = AutoTokenizer.from_pretrained(value_of("--output_dir", words))
        assert tokenizer.decode(tokenizer.encode("the mat<extra_id_0>")[:-2]) == "the mat"
    else:
        parse_only(page, words)


def stories():
    """The pages that have something to run, each after the one that it continues."""
    pages = [page for page in PAGES if blocks(page, "python") or (page in MANUAL and commands(page))]
    last = [page for page in pages if page not in CONTINUES.values()]
    return [[CONTINUES[page], page] if page in CONTINUES else [page] for page in last]


@pytest.mark.parametrize("pages", stories(), ids=lambda pages: "+".join(map(name_of, pages)))
def test_commands_and_snippets_run(pages, folder, capsys):
    for page in (page for page in pages if page in MANUAL):
        subprocess.run(["bash", "-n"], input="".join(blocks(page, "bash")), text=True, check=True)
        save_files(page)
        for words in commands(page):
            follow(page, words, capsys)
    snippets = [block for page in pages for block in blocks(page, "python") if not FILE_NAME.match(block)]
    script = folder / "snippets.py"
    script.write_text("\n".join(snippets), encoding="utf-8")
    runpy.run_path(str(script), run_name="__main__")


def run_on_two_processes(page, words):
    program = ["--no_python", *words] if words[0] == "transformers" else [str(script_of(page, words[1])), *words[2:]]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node", "2"]
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    env = {**os.environ, "PATH": path, "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run([*launcher, *program], env=env, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    assert "with 2 processes" in result.stderr + result.stdout


@slow
@pytest.mark.parametrize(
    ("page", "words"),
    [
        pytest.param(page, words, id=value_of("--output_dir", words))
        for page in MANUAL
        for words in commands(page)
        # The baseline's command is the variant's, less one flag.
        if words[:2] == ["torchrun", "--standalone"] and "baseline" not in words
    ],
)
def test_torchrun_commands_run(page, words, folder):
    save_files(page)
    pretrain(page, without_launcher(words), run_on_two_processes)


def anchors(page):
    titles = (heading[1].lower() for heading in headings(page.read_text(encoding="utf-8")))
    return {re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_and_scripts_exist(page):
    text = page.read_text(encoding="utf-8")
    scripts = re.findall(r"\b(?:benchmark|utils|examples/pytorch)/\w+\.py", text)
    missing = [script for script in scripts if not (ROOT / script).exists()]
    prose = re.sub(FENCE, "", text, flags=re.MULTILINE)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            missing.append(f"{path}#{anchor}")
    assert missing == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert [page.name for page in ROOT.glob("docs/**/*.md") if name_of(page) not in readme] == []


def test_the_flags_page_is_current():
    page = write_flags_page.PAGE.read_text(encoding="utf-8")
    assert page == write_flags_page.render(), "Run `python utils/write_flags_page.py`."


def test_the_table_of_exports_has_every_patch_with_its_commits():
    page = (ROOT / "EXPORTING.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| `(\w+)` \|[^|]+\|[^|]+\| (\d+) \|", page, re.MULTILINE)
    patches = exported_patches(ROOT)
    assert sorted(rows) == [(name, str(len(with_needs([name], patches)))) for name in sorted(patches)]
