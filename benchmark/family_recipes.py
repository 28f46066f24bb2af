"""
The default optimizer and rate of each masked and causal family, beside AdamW at its best rate.

    python benchmark/family_recipes.py path/to/data/wikipedia-en --output_dir runs

For AdamW it tries rates that double, until the best is neither the lowest nor the highest. Whatever --output_dir already
holds is not repeated.
"""

import argparse
import contextlib
import io
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from common import hardware
from datasets import Dataset

from transformers import pretrain
from transformers.pretraining.families import FAMILIES


ARTICLES, ADAMW = 150, "adamw_torch_fused"
_BERT = "intermediate_size={four},hidden_dropout_prob=0,attention_probs_dropout_prob=0"
SIZES = {
    "bert": _BERT,
    "roberta": _BERT,
    "modernbert": "intermediate_size={three}",
    # So that attention is sparse at 64 tokens.
    "big_bird": f"{_BERT},block_size=8,num_random_blocks=1",
    "gpt2": "resid_pdrop=0,embd_pdrop=0,attn_pdrop=0",
    "llama": "intermediate_size={three}",
}


def loss_of(args: argparse.Namespace, family: str, width: int, **flags: Any) -> float:
    sizes = f"vocab_size=2000,hidden_size={width},num_attention_heads={width // 32},num_hidden_layers=2,"
    name = "-".join(map(str, [family, width, args.steps, *flags.values()]))
    with contextlib.redirect_stdout(io.StringIO()):
        return pretrain(
            model_type=family,
            config_overrides=sizes + SIZES[family].format(three=3 * width, four=4 * width),
            train_dataset=Dataset.from_parquet(str(args.data / "train.parquet"))[:ARTICLES]["text"],
            validation_file=args.data / "validation.parquet",
            max_seq_length=64,
            per_device_train_batch_size=16,
            max_steps=args.steps,
            max_eval_samples=256,
            weight_decay=0.01,
            warmup_steps=0.05,
            save_strategy="no",
            disable_tqdm=True,
            output_dir=args.output_dir / name,
            **flags,
        ).metrics["eval_loss"]


def search(first: float, loss: Callable[..., float]) -> dict[float, float]:
    losses, best = {first: loss(learning_rate=first)}, first
    while new := [rate for rate in (best / 2, best * 2) if rate not in losses]:
        losses |= {rate: loss(learning_rate=rate) for rate in new}
        best = min(losses, key=losses.__getitem__)
    return dict(sorted(losses.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="A folder with train.parquet and validation.parquet.")
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--families", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--widths", nargs="+", type=int, default=[128, 256])
    parser.add_argument("--steps", type=int, default=300)
    args = parser.parse_args()

    print("| Family | Width | Muon at its default rate | AdamW, by rate | `--init stock` |\n|---|---|---|---|---|")
    for family in args.families:
        for width in args.widths:
            muon = loss_of(args, family, width, optim="muon")
            first = FAMILIES[family].rates[ADAMW] * 128 / width
            adamw = search(first, partial(loss_of, args, family, width, optim=ADAMW))
            cells = ", ".join(f"{rate:g}: {loss:.3f}" for rate, loss in adamw.items())
            is_asked = FAMILIES[family].has_tuned_init and width == args.widths[0]
            stock = is_asked and loss_of(args, family, width, optim="muon", init="stock")
            print(f"| `{family}` | {width} | {muon:.3f} | {cells} | {f'{stock:.3f}' if stock else ''} |", flush=True)
    print(hardware())


if __name__ == "__main__":
    main()
