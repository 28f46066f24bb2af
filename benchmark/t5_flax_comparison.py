"""
Compares the loss of both run_t5_mlm.py scripts at the Flax script's flags with Flax and optax, and with Trainer's stock
Adafactor. The standalone script runs on stock transformers.

All four train the same tiny model on the same sequences, and are scored on the same masks. Finished runs are kept in
--output_dir and are not repeated.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from common import ROOT, stock_env

import transformers
from transformers.pretraining.objectives.span import SpanCorruption
from transformers.pretraining.training.evaluation import FixedNoiseDataset
from transformers.pretraining.training.t5_mlm_trainer import T5MLMTrainer


MODEL = {
    "vocab_size": 2100,
    "d_model": 128,
    "d_kv": 32,
    "d_ff": 512,
    "num_layers": 2,
    "num_heads": 4,
    "dropout_rate": 0,
}
LENGTH, BATCH, EVAL_ROWS = 64, 16, 1024
CONTENDERS = {
    "example": "run_t5_mlm.py --adafactor",
    "standalone": "language-modeling/run_t5_mlm.py, on stock",
    "flax": "Flax with optax",
    "stock": "Trainer's stock adafactor",
}
OPTIMIZER_FLAGS = {
    "example": "--adafactor",
    "stock": "--optim adafactor --optim_args scale_parameter=False --max_grad_norm 1",
}


def shared_flags(args: argparse.Namespace, seed: int) -> list[str]:
    warmup, interval = args.steps // 10, args.steps // 6
    return f"--learning_rate 0.005 --warmup_steps {warmup} --eval_steps {interval} --seed {seed}".split()


def load_corpus(args: argparse.Namespace) -> tuple[Any, Any]:
    arguments = transformers.CorpusArguments(
        train_file=[args.train_file], validation_file=[args.validation_file], max_eval_samples=EVAL_ROWS
    )
    return transformers.load_text_corpus(arguments), arguments


def load_sequences(args: argparse.Namespace) -> tuple[Any, Any]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.output_dir / "setup")
    corpus, arguments = load_corpus(args)
    raw_length, _ = transformers.compute_input_and_target_lengths(LENGTH, 0.15, 3.0)
    return tokenizer, transformers.pack_corpus(corpus, tokenizer, raw_length, arguments)


def run_script(
    script: str, flags: str, seed: int, args: argparse.Namespace, folder: Path, env: dict[str, str] | None = None
) -> list[dict[str, Any]]:
    """Trains into `folder`, and returns the log of each evaluation."""
    setup = args.output_dir / "setup"
    command = [sys.executable, ROOT / "examples/pytorch" / script, "--output_dir", folder]
    command += ["--config_name", setup, "--tokenizer_name", setup]
    command += ["--train_file", args.train_file, "--validation_file", args.validation_file]
    command += f"--max_seq_length {LENGTH} --per_device_train_batch_size {BATCH} --max_steps {args.steps}".split()
    command += f"--max_eval_samples {EVAL_ROWS} --per_device_eval_batch_size 128 --save_strategy no".split()
    command += f"{flags} --disable_tqdm true".split()
    subprocess.run([*map(str, command), *shared_flags(args, seed)], check=True, stdout=subprocess.DEVNULL, env=env)
    history = json.loads((folder / "trainer_state.json").read_text())["log_history"]
    return [entry for entry in history if "eval_loss" in entry]


def run_example(name: str, seed: int, args: argparse.Namespace, result: Path) -> None:
    flags = f"{OPTIMIZER_FLAGS[name]} --init stock --weight_decay 0.001 --overwrite_output_dir"
    scored = run_script("run_t5_mlm.py", flags, seed, args, result.with_suffix(""))
    curve = {entry["step"]: entry["eval_loss"] for entry in scored}
    result.write_text(json.dumps({"curve": curve, "context_gain": scored[-1]["eval_context_gain"]}))


def run_standalone(seed: int, args: argparse.Namespace, result: Path) -> None:
    folder, flags = result.with_suffix(""), "--do_train --eval_strategy steps --dataloader_drop_last"
    scored = run_script("language-modeling/run_t5_mlm.py", flags, seed, args, folder, stock_env())

    # The script reports no context gain. Scoring its model here gives that, and shows that its masks are the others'.
    tokenizer, data = load_sequences(args)
    metrics = T5MLMTrainer(
        transformers.AutoModelForSeq2SeqLM.from_pretrained(folder),
        transformers.TrainingArguments(str(folder), per_device_eval_batch_size=128, disable_tqdm=True),
        data_collator=transformers.DataCollatorForT5MLM(tokenizer),
    ).evaluate(data.validation)
    sequences = json.loads((folder / "train_results.json").read_text())["train_samples"]
    if abs(metrics["eval_loss"] - scored[-1]["eval_loss"]) > 1e-4 or sequences != len(data.train):
        raise SystemExit("The standalone script did not use the same sequences and masks as the other contenders.")
    curve = {entry["step"]: entry["eval_loss"] for entry in scored}
    result.write_text(json.dumps({"curve": curve, "context_gain": metrics["eval_context_gain"]}))


def run_flax(seed: int, args: argparse.Namespace, result: Path) -> None:
    tokenizer, data = load_sequences(args)
    collator = transformers.DataCollatorForT5MLM(tokenizer, seed=seed, return_tensors="np")

    rows, rng, order = data.train[:]["input_ids"], np.random.default_rng(seed), np.empty(0, dtype=int)
    while len(order) < args.steps * BATCH:
        order = np.append(order, rng.permutation(len(rows))[: len(rows) // BATCH * BATCH])
    batches = [collator(rows[each]) for each in order[: args.steps * BATCH].reshape(-1, BATCH)]
    fixed = FixedNoiseDataset(data.validation, SpanCorruption(collator))
    held_out = fixed.collate([fixed[index] for index in range(len(fixed))])
    np.savez(
        result.with_suffix(".npz"),
        inputs=[batch["input_ids"] for batch in batches],
        labels=[batch["labels"] for batch in batches],
        eval_inputs=held_out["input_ids"],
        eval_other_inputs=held_out["other_input_ids"],
        eval_labels=held_out["labels"],
    )
    command = [args.flax_python, ROOT / "benchmark/t5_flax_loop.py", result.with_suffix(".npz"), result]
    config = json.dumps({**MODEL, "vocab_size": len(tokenizer)})
    subprocess.run([*map(str, command), "--config", config, *shared_flags(args, seed)], check=True)


def report(results: dict[str, list[dict[str, Any]]], plot: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    print("| Contender | Final loss by seed | Mean | Context gain |\n|---|---|---|---|")
    for name, runs in results.items():
        steps = [int(step) for step in runs[0]["curve"]]
        losses = np.array([list(run["curve"].values()) for run in runs])
        axes.plot(steps, losses.mean(0), marker="o", label=CONTENDERS[name])
        axes.fill_between(steps, losses.min(0), losses.max(0), alpha=0.2)
        finals, gain = ", ".join(f"{loss:.3f}" for loss in losses[:, -1]), np.mean([r["context_gain"] for r in runs])
        print(f"| {CONTENDERS[name]} | {finals} | {losses[:, -1].mean():.3f} | {gain:.3f} |")
    axes.set(xlabel="step", ylabel="evaluation loss (mean and range of seeds)")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(plot, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train_file", required=True)
    parser.add_argument("--validation_file", required=True)
    parser.add_argument("--flax_python", help="The interpreter of an environment that has Flax's T5.")
    parser.add_argument("--output_dir", type=Path, default=Path("build/t5_flax_comparison"))
    parser.add_argument("--steps", type=int, default=1200)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--contenders", nargs="+", choices=list(CONTENDERS), default=list(CONTENDERS))
    args = parser.parse_args()
    if "flax" in args.contenders and not args.flax_python:
        parser.error("Pass --flax_python, or leave flax out of --contenders.")

    tokenizer = transformers.train_t5_tokenizer(load_corpus(args)[0].train, MODEL["vocab_size"])
    tokenizer.save_pretrained(args.output_dir / "setup")
    transformers.T5Config.from_dict(MODEL).save_pretrained(args.output_dir / "setup")
    results: dict[str, list[dict[str, Any]]] = {name: [] for name in args.contenders}
    runners: dict[str, Callable[..., None]] = {name: partial(run_example, name) for name in OPTIMIZER_FLAGS}
    runners |= {"standalone": run_standalone, "flax": run_flax}
    for name, runs in results.items():
        for seed in args.seeds:
            result = args.output_dir / f"{name}-{args.steps}-{seed}.json"
            if not result.exists():
                runners[name](seed, args, result)
            runs.append(json.loads(result.read_text()))
    report(results, args.output_dir / "t5_flax_comparison.png")


if __name__ == "__main__":
    main()
