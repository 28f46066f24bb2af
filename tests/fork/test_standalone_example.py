"""The standalone T5 example masks as the library does, refuses what it cannot honour, and avoids stock's traps."""

import json
import math
import random
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.fork import standalone_runs
from transformers import (
    ByT5Tokenizer,
    DataCollatorForT5MLM,
    PreTrainedTokenizerFast,
    T5Config,
    T5ForConditionalGeneration,
    compute_input_and_target_lengths,
)
from transformers.testing_utils import get_torch_dist_unique_port, slow


example = standalone_runs.load_example()
WORDS = [f"w{number}" for number in range(30)]
SIZE = {"d_model": 16, "d_kv": 4, "d_ff": 16, "num_heads": 2, "num_layers": 1, "dropout_rate": 0.0}
OVERRIDES = "--config_overrides " + ",".join(f"{name}={value}" for name, value in SIZE.items())
RESUME = "--output_dir {0}/old --resume_from_checkpoint latest"
SGD = "--line_by_line --optim sgd --learning_rate 0.1 --max_grad_norm 0 --max_steps 2"


def make_tokenizer(spellings=("<extra_id_{}>",), sentinels=100):
    """Its sentinels neither end the vocabulary nor count down."""
    names = [spelling.format(number) for spelling in spellings for number in range(sentinels)]
    vocab = {name: index for index, name in enumerate(["<pad>", "</s>", "<unk>", *names, *WORDS])}
    backend = Tokenizer(models.WordLevel(vocab, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="</s>", unk_token="<unk>")


@pytest.mark.parametrize("roll", [False, True])
@pytest.mark.parametrize(("density", "span"), [(0.15, 3.0), (0.5, 1.0), (0.3, 20.0), (0.9, 2.0)])
@pytest.mark.parametrize(
    "tokenizer",
    [make_tokenizer(), make_tokenizer(["<extra_id_{}>", "▁<extra_id_{}>"]), ByT5Tokenizer()],
    ids=["t5", "mt5", "byt5"],
)
def test_the_collator_equals_the_librarys(tokenizer, density, span, roll):
    ours = example.SpanCorruptionCollator(tokenizer, 64, density, span, roll)
    library = DataCollatorForT5MLM(tokenizer, density, span, roll, return_tensors="np")
    for seed, lengths in enumerate([[ours.raw_length] * 4, [0, 1, 2, 3, 17, ours.raw_length], [2], [40]]):
        rows = [np.random.default_rng(seed).integers(3, 100, length).tolist() for length in lengths]
        library.get_generator = lambda seed=seed: np.random.default_rng(seed)
        expected, batch = library(rows), ours(ours.corrupt(rows, np.random.default_rng(seed)))
        assert {name: batch[name].tolist() for name in expected} == {n: each.tolist() for n, each in expected.items()}
        assert batch["input_ids"].shape[1] <= 64


@pytest.mark.parametrize("length", [3, 32, 128, 512, 1024])
def test_rows_are_as_long_as_the_librarys(length):
    collator = example.SpanCorruptionCollator(make_tokenizer(), length)
    raw, labels = compute_input_and_target_lengths(length, 0.15, 3.0)
    assert (collator.raw_length, collator.lengths(raw)) == (raw, (length, labels))


def test_each_rank_worker_and_epoch_has_masks_of_its_own():
    rows, seen = [{"input_ids": list(range(103, 133)) * 4}] * 2, []
    for rank in range(2):
        torch.manual_seed(0)
        collator = example.SpanCorruptionCollator(make_tokenizer(), rank=rank)
        loader = torch.utils.data.DataLoader(rows, collate_fn=collator, num_workers=2)
        seen += [tuple(batch["labels"][0].tolist()) for _ in range(2) for batch in loader]
    assert len(set(seen)) == 8


def test_packing_loses_no_text_between_batches_and_lets_none_pass_for_a_sentinel():
    tokenizer = make_tokenizer()
    pack = example.SequenceMaker(tokenizer, 4, line_by_line=False)
    rows = pack({"text": ["w0 w1 <extra_id_0> w2 w3", " ", None]})["input_ids"] + pack({"text": ["w4"]})["input_ids"]
    expected = [["w0", "w1", "<unk>", "w2"], ["w3", "</s>", "w4", "</s>"]]
    assert [tokenizer.convert_ids_to_tokens(row) for row in rows] == expected


@pytest.mark.parametrize("streaming", [False, True])
def test_validation_texts_are_left_out_of_training(tmp_path, streaming):
    (tmp_path / "train.txt").write_text("a\nb\nc\nb \n")
    (tmp_path / "valid.txt").write_text("b\nd\n")
    files = {"train_file": f"{tmp_path}/train.txt", "validation_file": f"{tmp_path}/valid.txt"}
    args = example.DataTrainingArguments(**files, streaming=streaming)
    texts = example.load_texts(
        args, example.ModelArguments(model_type="t5", tokenizer_name="t5", cache_dir=f"{tmp_path}")
    )
    assert {split: [row["text"] for row in rows] for split, rows in texts.items()} == {
        "train": ["a", "c"],
        "validation": ["b", "d"],
    }


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("standalone"), random.Random(0)
    make_tokenizer().save_pretrained(folder / "tokenizer")
    make_tokenizer(sentinels=0).save_pretrained(folder / "no_sentinels")
    (folder / "text.txt").write_text(
        "".join(" ".join(rng.choices(WORDS, k=rng.randint(4, 30))) + "\n" for _ in range(60))
    )
    # As released v1.1 checkpoints have it. Its vocabulary is smaller than the tokenizer's.
    config = T5Config(vocab_size=120, feed_forward_proj="gated-gelu", tie_word_embeddings=False, **SIZE)
    T5ForConditionalGeneration(config).save_pretrained(folder / "v1_1")
    (folder / "bare").mkdir()
    (folder / "bare/config.json").write_text(json.dumps({"model_type": "t5", "vocab_size": 133, **SIZE}))
    (folder / "old/checkpoint-2").mkdir(parents=True)
    (folder / "old/checkpoint-2/trainer_state.json").write_text("{}")
    group = {"initial_lr": 0.005, "weight_decay": 0.0, "scale_parameter": True, "eps": (1e-30, 1e-3)}
    torch.save({"param_groups": [group]}, folder / "old/checkpoint-2/optimizer.pt")
    return folder


def command(folder, name, flags):
    text = f"--train_file {folder}/text.txt --validation_split_percentage 20 --cache_dir {folder}/cache"
    text += f" --tokenizer_name {folder}/tokenizer --output_dir {folder / name} --max_seq_length 32 --use_cpu"
    return f"{text} --disable_tqdm true {flags.format(folder)}"


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--do_train false", "--do_train"),
        ("--num_train_epochs -1", "--num_train_epochs"),
        ("--streaming", "--max_steps"),
        ("--optim sgd --adam_beta1 0.8", "--optim adamw_torch"),
        ("--do_predict", "--do_predict"),
        ("--eval_steps 5", "--eval_strategy"),
        ("--adam_beta2 0.98", "--optim adamw_torch"),
        ("--optim adamw_torch --optim_args eps=1", "--optim_args"),
        ("--optim_args scale=true", "scale_parameter"),
        ("--config_overrides d_modle=8", "d_modle"),
        ("--config_overrides tie_word_embeddings=false", "--model_type"),
        ("--model_type mt5", "mt5"),
        ("--tokenizer_name {0}/no_sentinels", "sentinels"),
        ("--max_seq_length 4096", "sentinels"),
        ("--max_seq_length 1024", "makes 0 sequences"),
        ("--max_seq_length 1024 --streaming --max_steps 1", "makes 0 sequences"),
        ("--dataloader_drop_last --per_device_train_batch_size 64", "needs 64"),
        ("--do_eval --validation_split_percentage 0", "--validation_file"),
        ("--text_column_name body", "--text_column_name"),
        ("--output_dir {0}/old", "--resume_from_checkpoint"),
        (f"{RESUME} --learning_rate 0.001", "initial_lr"),
        (f"{RESUME} --weight_decay 0.1", "weight_decay"),
        (f"{RESUME} --optim_args scale_parameter=false", "scale_parameter"),
        (f"{RESUME} --optim adamw_torch --learning_rate 0.005", "--optim"),
    ],
)
def test_what_cannot_be_honoured_is_refused(folder, monkeypatch, flags, named):
    flags = command(folder, "refused", f"--config_name {{0}}/bare --do_train --log_level warning {flags}")
    monkeypatch.setattr(sys, "argv", ["run_t5_mlm.py", *flags.split()])
    with pytest.raises(ValueError, match=named):
        example.main()


def weights(folder, name):
    return load_file(folder / name / "model.safetensors")


def evaluation(folder, name):
    return json.loads((folder / name / "eval_results.json").read_text())


def test_on_stock(folder, run_stock):
    """One test, because the runs share a process, and tests may be spread over several."""
    untied = "--config_name {0}/v1_1 --max_steps 6 --save_steps 4"
    stream = "--config_name {0}/bare --streaming --max_steps 6 --save_steps 4 --optim adamw_torch --learning_rate 0.01"
    runs = {
        "whole": f"--config_name {{0}}/bare {SGD} --per_device_train_batch_size 8",
        "parts": f"--config_name {{0}}/bare {SGD} --per_device_train_batch_size 2 --gradient_accumulation_steps 4",
        "untied": untied,
        "untied_resumed": f"{untied} --resume_from_checkpoint {{0}}/untied/checkpoint-4",
        "stream": stream,
        "stream_resumed": f"{stream} --resume_from_checkpoint {{0}}/stream/checkpoint-4",
        "grown": "--model_name_or_path {0}/v1_1 --max_steps 1",
        "mt5": f"--model_type mt5 {OVERRIDES} --max_steps 1",
        "umt5": f"--model_type umt5 {OVERRIDES},tie_word_embeddings=false --max_steps 1",
    }
    lines = [command(folder, name, f"{flags} --do_train --do_eval") for name, flags in runs.items()]
    lines.append(command(folder, "scored", "--model_name_or_path {0}/untied --do_eval --per_device_eval_batch_size 2"))
    run_stock(Path(standalone_runs.__file__), *lines)

    torch.testing.assert_close(weights(folder, "parts"), weights(folder, "whole"))
    train_loss = json.loads((folder / "parts/train_results.json").read_text())["train_loss"]
    assert train_loss == pytest.approx(evaluation(folder, "parts")["eval_loss"], rel=0.2)
    for name in ("untied", "stream"):
        torch.testing.assert_close(weights(folder, f"{name}_resumed"), weights(folder, name), rtol=0, atol=0)
    assert evaluation(folder, "scored")["eval_loss"] == pytest.approx(evaluation(folder, "untied")["eval_loss"])

    for name in ("untied", "mt5", "umt5", "grown"):
        assert evaluation(folder, name)["eval_loss"] < math.log(133) + 1, name
        assert not weights(folder, name)["lm_head.weight"].equal(weights(folder, name)["shared.weight"]), name
    head = weights(folder, "grown")["lm_head.weight"]
    assert len(head) == 133
    assert json.loads((folder / "grown/generation_config.json").read_text())["decoder_start_token_id"] == 0
    torch.testing.assert_close(head[:120], weights(folder, "v1_1")["lm_head.weight"], rtol=0, atol=0.02)

    default, adamw = (torch.load(folder / name / "checkpoint-4/optimizer.pt") for name in ("untied", "stream"))
    assert [(group["scale_parameter"], group["initial_lr"]) for group in default["param_groups"]] == [
        (True, 0.005)
    ] * 2
    assert "betas" in adamw["param_groups"][0]
    saved = [torch.load(folder / name / "training_args.bin", weights_only=False) for name in ("untied", "stream")]
    assert [args.max_grad_norm for args in saved] == [0, 1]


@slow
def test_two_processes_on_stock_equal_one(folder, run_stock):
    flags = f"--config_name {{0}}/v1_1 {SGD} --do_train --do_eval --per_device_train_batch_size"
    run_stock(Path(standalone_runs.__file__), command(folder, "one", f"{flags} 8"))
    launch = ["--nproc_per_node=2", f"--master_port={get_torch_dist_unique_port()}", standalone_runs.__file__]
    two = command(folder, "two", f"{flags} 2 --gradient_accumulation_steps 2")
    run_stock("from torch.distributed.run import main; main()", *launch, two)
    torch.testing.assert_close(weights(folder, "two"), weights(folder, "one"))
    assert evaluation(folder, "two")["eval_loss"] == pytest.approx(evaluation(folder, "one")["eval_loss"], abs=1e-5)
