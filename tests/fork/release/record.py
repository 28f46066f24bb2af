"""
Records what release f921d57 offered, for test_release.py. `run_t5_mlm.py` beside this file is that release's script.

    python tests/fork/release/record.py CHECKOUT    # with that checkout installed
"""

import ast
import contextlib
import json
import random
import runpy
import shutil
import sys
import tarfile
import tempfile
import tomllib
from pathlib import Path
from unittest.mock import patch

import transformers


HERE = Path(__file__).resolve().parent
COMMON = (
    "--train_file corpus.txt --cache_dir cache --max_seq_length 32 --per_device_train_batch_size 4 --max_steps 8 "
    "--save_steps 4 --logging_steps 1 --max_eval_samples 4 --use_cpu "
    "--config_overrides vocab_size=150,d_model=8,d_kv=4,d_ff=8,num_heads=2,num_layers=1,dropout_rate=0.1"
)
COMMANDS = {
    f"{data}-{optimizer}": f"{COMMON} --output_dir {data}-{optimizer} {data_flags} {optimizer_flags}".split()
    for data, data_flags in {"packed": "", "streamed": "--streaming --shuffle_buffer_size 8"}.items()
    for optimizer, optimizer_flags in {
        "muon": "",
        "adamw_rms": "--optim adamw_rms",
        "adafactor": "--adafactor --learning_rate 0.02",
    }.items()
}


def run_released_script(flags):
    with patch.object(sys, "argv", ["run_t5_mlm.py", *flags]):
        runpy.run_path(str(HERE / "run_t5_mlm.py"), run_name="__main__")


def public_names(body, prefix=""):
    """Each public name, with its parameters if it is a function."""
    for node in body:
        target = node.targets[0] if isinstance(node, ast.Assign) else getattr(node, "target", None)
        name = getattr(node, "name", None) or getattr(target, "id", "_")
        if name == "logger" or (name.startswith("_") and name != "__init__"):
            continue
        is_method = isinstance(node, ast.FunctionDef) and not (prefix and node.decorator_list)
        yield prefix + name, [each.arg for each in node.args.args] if is_method else None
        if isinstance(node, ast.ClassDef):
            yield from public_names(node.body, f"{name}.")


def record_names(checkout):
    package = checkout / "src/transformers"
    modules = {
        ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__"): path
        for path in sorted(package.rglob("*.py"))
        if not path.stem.endswith("_splice")
    }
    names = {name: dict(public_names(ast.parse(path.read_bytes()).body)) for name, path in modules.items()}
    patches = [tomllib.loads(path.read_text("utf-8")) for path in sorted(checkout.glob("patches/*.toml"))]
    exported = [name for each in patches for edit in each.get("edit", []) for name in edit.get("names", [])]
    return {"transformers": dict.fromkeys(exported), **names}


def record_flags():
    seen = []
    with patch.object(transformers.HfArgumentParser, "parse_args", lambda self: seen.append(self) or sys.exit()):
        with contextlib.suppress(SystemExit):
            run_released_script([])
    return {
        option: action.dest for action in seen[0]._actions for option in action.option_strings if "-" not in option[2:]
    }


def record_runs():
    """Each command's run as a kill after its first checkpoint left it, and in `finished/` as it ends unbroken."""
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefgh", k=rng.randint(2, 5))) for _ in range(60)]
    lines = [" ".join(rng.choices(words, k=12)) + "\n" for _ in range(150)]
    Path("corpus.txt").write_text("".join(lines), encoding="utf-8")
    save = transformers.Trainer._save_checkpoint
    Path("finished").mkdir()
    for name, flags in COMMANDS.items():
        run_released_script(flags)
        shutil.move(name, "finished")
        shutil.rmtree(f"finished/{name}/checkpoint-4")
        Path(f"finished/{name}/loss.png").unlink()
        with patch.object(transformers.Trainer, "_save_checkpoint", lambda *args: (save(*args), sys.exit())):
            with contextlib.suppress(SystemExit):
                run_released_script(flags)
    with tarfile.open(HERE / "runs.tar.xz", "w:xz") as archive:
        for name in ("corpus.txt", "finished", *COMMANDS):
            archive.add(name)


if __name__ == "__main__":
    offered = {"flags": record_flags(), **record_names(Path(sys.argv[1]).resolve())}
    rows = [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in offered.items()]
    (HERE / "offered.json").write_text("{\n" + ",\n".join(rows) + "\n}\n", encoding="utf-8")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        record_runs()
