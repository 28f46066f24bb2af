"""
How soon each recipe of `pretrain` reaches the final loss of the first, in steps and in seconds, and a plot of it.

    python benchmark/t5_time_to_loss.py path/to/novels --output_dir runs

The contenders take turns, one at a time, with the same model, tokenizer, rows and fast step. Each has a whole schedule
of its own length, and the clock stops for evaluation. Runs that --output_dir already holds are not repeated.
"""

import argparse
import contextlib
import json
import statistics
import sys
import sysconfig
import time
from pathlib import Path
from typing import Any

from common import hardware

from transformers import CONFIG_MAPPING, MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING, TrainerCallback, pretrain


V1_1 = "feed_forward_proj=gated-gelu,tie_word_embeddings=false"
SIZES = {
    "tiny": "vocab_size=2100",
    "mini": f"vocab_size=2100,d_model=256,d_kv=64,{V1_1}",
    "deep": "vocab_size=2100,d_ff=256,num_layers=6,num_decoder_layers=6",
}
UNTUNED: dict[str, Any] = {"init": "stock", "optim_args": "halley=False"}
# What a table calls each, and its flags.
RECIPES: dict[str, tuple[str, dict[str, Any]]] = {
    "untuned": ("--init stock --optim_args halley=False", UNTUNED),
    "default": ("The default", {}),
    "flax": ("The Flax recipe", {"adafactor": True, "learning_rate": 0.005}),
    "nanot5": (
        "nanoT5's recipe",
        {"init": "stock", "optim": "adamw_rms", "lr_scheduler_type": "cosine", "warmup_steps": 0.15},
    ),
    "stock": ("--init stock", {"init": "stock"}),
    "muon": ("--optim muon", {"optim": "muon"}),
    "newton": ("--optim_args halley=False", {"optim_args": "halley=False"}),
    "adamw_rms": ("--optim adamw_rms", {"optim": "adamw_rms"}),
}
Curve = list[dict[str, float]]


class Clock(TrainerCallback):
    """Notes each evaluation, with the seconds of training before it."""

    def __init__(self) -> None:
        self.curve: Curve = []
        self.seconds = self.since = 0.0

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.since = time.perf_counter()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.seconds += time.perf_counter() - self.since
        self.since = time.perf_counter()

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        loss, gain = (kwargs["metrics"][f"eval_{name}"] for name in ("loss", "context_gain"))
        if not self.curve or self.curve[-1]["step"] < state.global_step:
            self.curve.append({"step": state.global_step, "seconds": self.seconds, "loss": loss, "gain": gain})
        self.since = time.perf_counter()


def text_flags(args: argparse.Namespace) -> dict[str, Any]:
    if args.text == "code":
        files = f"{sysconfig.get_path('stdlib')}/*.py"
        return {"train_file": files, "document": "file"}
    train, valid = (args.novels / f"{args.text}-{split}.parquet" for split in ("train", "valid"))
    return {"train_file": train, "validation_file": valid}


def run_folder(args: argparse.Namespace, recipe: str, steps: int, seed: int) -> Path:
    setting = f"{args.model_type}-{args.size}-{args.text}-{args.rows}x{args.length}{'-bf16' * args.bf16}"
    return args.output_dir / f"{setting}-{recipe}-{steps}-{seed}"


def measure(args: argparse.Namespace, recipe: str, steps: int, seed: int) -> Curve:
    folder = run_folder(args, recipe, steps, seed)
    if not (result := folder / "curve.json").exists():
        flags = text_flags(args) | {"max_seq_length": args.length, "max_eval_samples": 2**15 // args.length}
        flags |= {"disable_tqdm": True, "save_strategy": "no", "overwrite_output_dir": True}
        with contextlib.redirect_stdout(sys.stderr):
            if not (tokenizer := args.output_dir / f"tokenizer-{args.text}").exists():
                prepared = pretrain(
                    **flags,
                    config_overrides=SIZES["tiny"],
                    lossless_tokenizer=args.text == "code",
                    prepare_only=True,
                    output_dir=folder,
                )
                prepared.tokenizer.save_pretrained(tokenizer)
            pretrain(
                MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING[CONFIG_MAPPING[args.model_type]],
                **flags | RECIPES[recipe][1],
                config_overrides=SIZES[args.size],
                tokenizer_name=tokenizer,
                per_device_train_batch_size=args.rows,
                per_device_eval_batch_size=32,
                bf16=args.bf16,
                max_steps=steps,
                eval_steps=-(-steps // args.evaluations),
                seed=seed,
                callbacks=[clock := Clock()],
                output_dir=folder,
            )
        result.write_text(json.dumps(clock.curve))
    return json.loads(result.read_bytes())


def mean_curve(curves: list[Curve]) -> Curve:
    return [{key: statistics.fmean(point[key] for point in points) for key in points[0]} for points in zip(*curves)]


def report(runs: dict[str, list[Curve]]) -> None:
    target = mean_curve(next(iter(runs.values())))[-1]
    print("| Recipe | Steps | Seconds | Final loss, by seed | Context gain | Passes the first's final loss |")
    print("|---" * 6 + "|")
    for contender, curves in runs.items():
        last, losses = mean_curve(curves)[-1], ", ".join(f"{curve[-1]['loss']:.3f}" for curve in curves)
        cells = [RECIPES[contender.split(":")[0]][0], f"{last['step']:,.0f}", f"{last['seconds']:.0f}", losses]
        reached = next((point for point in mean_curve(curves) if point["loss"] < target["loss"]), None)
        when = (
            reached and f"At step {reached['step']:,.0f}, in {reached['seconds'] / target['seconds']:.0%} of the time"
        )
        print("|", " | ".join([*cells, f"{last['gain']:.2f}", when or ""]), "|")


def plot(runs: dict[str, list[Curve]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes: Any = figure.subplots()
    for contender, curves in runs.items():
        recipe, steps = contender.split(":")[:2]
        seconds, losses = ([point[key] for point in mean_curve(curves)] for key in ("seconds", "loss"))
        axes.plot(seconds, losses, marker=".", label=f"{RECIPES[recipe][0]}, {int(steps):,} steps")
    axes.axhline(mean_curve(next(iter(runs.values())))[-1]["loss"], color="grey", linestyle=":")
    axes.set(xlabel="Seconds of training", ylabel="Validation loss", xlim=(0, None))
    axes.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def make_parser(description: str, contenders: list[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("novels", type=Path, help="The folder of en-train.parquet and the like.")
    add("--output_dir", type=Path, required=True)
    add("--model_type", choices=["t5", "umt5", "longt5", "switch_transformers"], default="t5")
    add("--size", choices=SIZES, default="tiny")
    add("--text", choices=["en", "de", "hu", "code"], default="en", help="code is Python's standard library.")
    add("--rows", type=int, default=8, help="In a step.")
    add("--length", type=int, default=128, help="Of an input.")
    add("--bf16", action="store_true")
    add("--evaluations", type=int, default=5, help="In a run.")
    add("--contenders", nargs="+", default=contenders, help=f"Each RECIPE:STEPS:SEEDS, of {', '.join(RECIPES)}.")
    return parser


def main() -> None:
    parser = make_parser(__doc__, ["untuned:3000:3", "default:550:3", "flax:3000:1", "nanot5:3000:1"])
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    settings = {contender: contender.split(":") for contender in args.contenders}
    runs: dict[str, list[Curve]] = {contender: [] for contender in settings}
    for seed in range(max(int(seeds) for *_, seeds in settings.values())):
        for contender, (recipe, steps, seeds) in settings.items():
            if seed < int(seeds):
                runs[contender].append(measure(args, recipe, int(steps), seed))
    print(hardware())
    report(runs)
    if args.plot:
        plot(runs, args.plot)


if __name__ == "__main__":
    main()
