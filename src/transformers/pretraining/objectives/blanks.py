"""Shows how a T5 fills blanks, for a person to read."""

import re
from collections.abc import Sequence
from typing import Any

import torch

from ...data.denoising.collator_t5 import BYT5_SENTINEL_IDS, DataCollatorForT5MLM


BLANK = "\0"


def _split(ids: list[int], collator: DataCollatorForT5MLM) -> list[str]:
    """The text before the first sentinel, and after each one. Only the sentinel that is due next counts."""
    parts: list[list[int]] = [[]]
    sentinels = list(collator.sentinel_ids or ())
    for token in ids:
        if [token] == sentinels[len(parts) - 1 : len(parts)]:
            parts.append([])
        elif token != collator.tokenizer.pad_token_id:
            parts[-1].append(token)
    eos = collator.tokenizer.eos_token
    return [str(collator.tokenizer.decode(part)).removesuffix(eos).replace(eos, " ").strip() for part in parts]


def _first_sentence(kept: list[str], blanks: list[str]) -> str:
    # Cut before filling, so that a full stop inside a blank does not end a sentence.
    sentences = re.split(r"(?<=[.!?])\s+", f" {BLANK} ".join(part.replace(BLANK, "") for part in kept))
    remaining = iter(blanks)
    filled = [re.sub(BLANK, lambda _: next(remaining), sentence) for sentence in sentences]
    # A packed row starts and ends in the middle of a sentence.
    whole = [after for before, after in zip(sentences[1:-1], filled[1:-1]) if BLANK in before]
    return " ".join((whole[0] if whole else " ".join(filled)).split())


def guess_blanks(model: Any, collator: DataCollatorForT5MLM, parts: Sequence[str], max_new_tokens: int) -> list[str]:
    """What `model` puts into each gap between `parts` of a text."""
    tokenizer, sentinels, blanks = collator.tokenizer, list(collator.sentinel_ids or ()), len(parts) - 1
    if blanks > len(sentinels):
        raise ValueError(f"The text has {blanks} blanks, and the tokenizer has sentinels for {len(sentinels)}.")
    ids: list[int] = []
    for part, end in zip(parts, [*sentinels[:blanks], tokenizer.eos_token_id]):
        ids += [
            *tokenizer.encode(
                part if collator.sentinel_ids == BYT5_SENTINEL_IDS else part.strip(), add_special_tokens=False
            ),
            end,
        ]
    inputs = torch.tensor([ids], device=model.device)
    generated = model.generate(input_ids=inputs, max_new_tokens=max_new_tokens, do_sample=False)
    return (_split(generated[0].tolist(), collator)[1:] + [""] * blanks)[:blanks]


def fill_blanks(model: Any, collator: DataCollatorForT5MLM, rows: Sequence[Any], count: int = 4) -> list[str]:
    """
    Corrupts `count` evenly spaced `rows` of raw token ids, and lets `model` fill the blanks.

    Returns:
        `list[str]`: For each row, its first whole sentence with a blank, or all of it if it has no such sentence. A
        blank reads `[the model's text | the hidden text]`.
    """
    shown = []
    for index in range(0, len(rows), max(len(rows) // count, 1))[:count]:
        batch = collator.torch_call([rows[index]])
        inputs, labels = batch["input_ids"], batch["labels"]
        generated = model.generate(input_ids=inputs.to(model.device), max_new_tokens=labels.shape[1], do_sample=False)
        answers, guesses = (_split(ids[0].tolist(), collator)[1:] for ids in (labels, generated))
        guesses += [""] * len(answers)
        blanks = [f"[{guess} | {answer}]" for guess, answer in zip(guesses, answers)]
        shown.append(_first_sentence(_split(inputs[0].tolist(), collator), blanks))
    return shown
