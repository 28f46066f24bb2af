"""
Whether an encoder can use distant tokens: how soon each start learns to, and how far trained models look.

    python benchmark/encoder_reach.py
    python benchmark/encoder_reach.py --models runs/default google-t5/t5-small --text wikipedia-en/validation.parquet

To learn: a row starts with one of 16 keys, and the encoder must name it at the places 200 to 207. All else is noise.
"""

import argparse
import statistics
from typing import Any

import torch
from common import hardware
from datasets import Dataset

from transformers import AutoConfig, AutoModelForSeq2SeqLM, AutoTokenizer, Muon, set_seed
from transformers.pretraining.families import BART, T5
from transformers.pretraining.tuned_init import tune_initial_values


DISTANCE, PLACES, KEYS, VOCABULARY, MOST_STEPS = 200, 8, 16, 64, 200
GEMMA = {"vocab_size": VOCABULARY, "hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 2}
GEMMA |= {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 32, "query_pre_attn_scalar": 32}
# Each family's tiny config, and what `pretrain` gives Muon for it.
FAMILIES: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "t5": (T5.tiny, {"lr": 0.04, "scale_parameter": True}),
    "bart": (BART.tiny, {"lr": 0.003}),
    "t5gemma": ({"encoder": GEMMA, "decoder": GEMMA}, {"lr": 0.003}),
}


def steps_to_learn(model_type: str, is_tuned: bool, seed: int) -> int | None:
    """Until five batches in a row are 90% right, each before it is trained on."""
    set_seed(seed)
    sizes, recipe = FAMILIES[model_type]
    model = AutoModelForSeq2SeqLM.from_config(AutoConfig.for_model(model_type, **sizes | {"vocab_size": VOCABULARY}))
    head = torch.nn.Linear(128, KEYS)
    if is_tuned:
        tune_initial_values(model, seed)
    optimizer = Muon([*model.parameters(), *head.parameters()], Muon.hidden_matrices(model), halley=True, **recipe)
    rows, right = torch.Generator().manual_seed(seed), []
    for step in range(1, MOST_STEPS + 1):
        ids = torch.randint(4 + KEYS, VOCABULARY, (8, DISTANCE + PLACES), generator=rows)
        ids[:, 0] = 4 + (keys := torch.randint(KEYS, (8,), generator=rows))
        logits = head(model.get_encoder()(ids).last_hidden_state[:, DISTANCE:]).mT
        labels = keys[:, None].expand(-1, PLACES)
        torch.nn.functional.cross_entropy(logits, labels).backward()
        optimizer.step()
        optimizer.zero_grad()
        right.append((logits.argmax(1) == labels).float().mean().item())
        if step >= 5 and statistics.fmean(right[-5:]) >= 0.9:
            return step
    return None


@torch.no_grad()
def far_shares(name: str, texts: list[str], length: int) -> torch.Tensor:
    """For each layer and head, the share of its attention that goes beyond 8 tokens."""
    ids = AutoTokenizer.from_pretrained(name)(texts, truncation=True, max_length=length, return_tensors="pt").input_ids
    encoder = AutoModelForSeq2SeqLM.from_pretrained(name, attn_implementation="eager").get_encoder()
    attention = torch.stack(encoder(ids, output_attentions=True).attentions)
    is_far = (torch.arange(length)[:, None] - torch.arange(length)).abs() > 8
    return (attention * is_far).sum(-1).mean((1, 3))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--models", nargs="+", help="Measure how far these look, and train nothing.")
    parser.add_argument("--text", help="For --models, a Parquet file with long documents in its column `text`.")
    parser.add_argument("--length", type=int, default=64)
    args = parser.parse_args()
    if args.models:
        texts = list(Dataset.from_parquet(args.text)["text"])
        print("| Model | Attention beyond 8 tokens | In each layer's farthest head |\n|---|---|---|")
        for name in args.models:
            shares = far_shares(name, texts, args.length)
            print(f"| {name} | {shares.mean():.0%} | {', '.join(f'{each:.0%}' for each in shares.amax(1))} |")
        return
    print("| Family | Steps from --init stock, by seed | From the tuned start |\n|---|---|---|")
    for family in args.families:
        cells = [[steps_to_learn(family, is_tuned, seed) for seed in range(args.seeds)] for is_tuned in (False, True)]
        print(
            f"| {family} |", *(", ".join(str(each or f"over {MOST_STEPS}") for each in cell) + " |" for cell in cells)
        )
    print(hardware())


if __name__ == "__main__":
    main()
