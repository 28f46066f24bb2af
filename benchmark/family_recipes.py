"""
Which recipe and start suit the other families. It compares losses at equal steps, so runs may share a machine.

    python benchmark/family_recipes.py novels --output_dir recipes --model bart

The folder has `en-{train,valid}.parquet`. Runs that are already in the output folder are not repeated.
"""

import argparse
import contextlib
import itertools
import sys
from pathlib import Path
from typing import Any

from transformers import pretrain


def bart(width: int, layers: int) -> str:
    sizes = {"layers": layers, "attention_heads": width // 32, "ffn_dim": 4 * width}
    both = [f"{stack}_{name}={value}" for stack in ("encoder", "decoder") for name, value in sizes.items()]
    return ",".join([*both, f"d_model={width},vocab_size=1500,dropout=0.0"])


GEMMA = "vocab_size=1500,hidden_size=128,intermediate_size=384,num_hidden_layers=2,num_attention_heads=4"
MODELS: dict[str, dict[str, Any]] = {
    "bart": {"model_type": "bart", "config_overrides": bart(128, 2)},
    "deep_bart": {"model_type": "bart", "config_overrides": bart(128, 6)},
    "wide_bart": {"model_type": "bart", "config_overrides": bart(256, 2)},
    "mbart": {"model_type": "mbart", "config_overrides": bart(128, 2)},
    "t5gemma": {
        "model_type": "t5gemma",
        "config_overrides": f"{GEMMA},num_key_value_heads=4,head_dim=32,query_pre_attn_scalar=32",
    },
}
RECIPES: dict[str, dict[str, Any]] = {
    "t5": {"optim": "muon", "optim_args": "scale_parameter=True"},
    "muon": {"optim": "muon", "optim_args": "scale_parameter=False"},
    "adamw": {"optim": "adamw_torch_fused", "warmup_steps": 0.05, "weight_decay": 0.01},
}
CONTENDERS = ["t5:0.04", "muon:0.001", "muon:0.003", "adamw:0.001", "adamw:0.003"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("novels", type=Path)
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--model", choices=MODELS, default="bart")
    parser.add_argument("--contenders", nargs="+", default=CONTENDERS, help=f"Each RECIPE:RATE, of {list(RECIPES)}.")
    parser.add_argument("--init", nargs="+", choices=["stock", "tuned"], default=["stock"])
    parser.add_argument("--max_steps", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    for contender, init in itertools.product(args.contenders, args.init):
        recipe, rate = contender.split(":")
        with contextlib.redirect_stdout(sys.stderr):
            metrics = pretrain(
                **MODELS[args.model],
                **RECIPES[recipe],
                learning_rate=float(rate),
                init=init,
                train_file=args.novels / "en-train.parquet",
                validation_file=args.novels / "en-valid.parquet",
                max_seq_length=64,
                per_device_train_batch_size=16,
                max_steps=args.max_steps,
                max_eval_samples=512,
                logging_steps=100,
                seed=args.seed,
                disable_tqdm=True,
                output_dir=args.output_dir / f"{args.model}-{init}-{recipe}-{rate}-{args.max_steps}-{args.seed}",
            ).metrics
        figures = f"{metrics['eval_loss']:.3f} | {metrics['eval_context_gain']:.2f}"
        print(f"| {args.model} | {init} | {recipe} | {rate} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
