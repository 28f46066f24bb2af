"""Shows how a T5 fills blanks, for a person to read."""

import re
from collections.abc import Sequence
from typing import Any

import torch

from ...data.denoising.collator_t5 import DataCollatorForT5MLM
from ...models.byt5.tokenization_byt5 import ByT5Tokenizer


BLANK = "\0"
_SHOWN_LINES = 6


def _keeps_layout(tokenizer: Any) -> bool:
    """Whether line breaks and runs of spaces come back from the ids."""
    text = "a\n\tb  c"
    return tokenizer.decode(tokenizer.encode(text, add_special_tokens=False)) == text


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
    texts = [str(collator.tokenizer.decode(part)).removesuffix(eos).replace(eos, " ") for part in parts]
    return texts if _keeps_layout(collator.tokenizer) else [text.strip() for text in texts]


def _first_lines(kept: list[str], blanks: list[str]) -> str:
    """For text with a layout. A line break inside a blank is spelled out, so that the blank stays on its line."""
    spelled = [blank.replace("\n", "\\n") for blank in blanks]
    lines = "".join(part + blank for part, blank in zip(kept, [*spelled, ""])).split("\n")
    first = max(kept[0].count("\n") - 1, 0)
    return "\n  ".join([*lines[first : first + _SHOWN_LINES], ""])


def _first_sentence(kept: list[str], blanks: list[str]) -> str:
    # Cut before filling, so that a full stop inside a blank does not end a sentence.
    sentences = re.split(r"(?<=[.!?])\s+", f" {BLANK} ".join(part.replace(BLANK, "") for part in kept))
    remaining = iter(blanks)
    filled = [re.sub(BLANK, lambda _: next(remaining), sentence) for sentence in sentences]
    # A packed row starts and ends in the middle of a sentence.
    whole = [after for before, after in zip(sentences[1:-1], filled[1:-1]) if BLANK in before]
    return " ".join((whole[0] if whole else " ".join(filled)).split())


def generate_greedily(model: Any, input_ids: Sequence[int], max_new_tokens: int) -> list[int]:
    """The likeliest new token each time, whatever search the model was saved with."""
    inputs = torch.tensor([input_ids], device=model.device)
    plain = {"do_sample": False, "num_beams": 1, "no_repeat_ngram_size": 0, "forced_eos_token_id": None}
    unset = {"max_length": None, "min_length": 0, "early_stopping": False, "length_penalty": 1.0}
    # A model with learned positions has none beyond these. A decoder alone shares them with its input.
    room = getattr(model.config, "max_position_embeddings", None) or len(input_ids) + max_new_tokens
    taken = 0 if model.config.is_encoder_decoder else len(input_ids)
    if len(input_ids) > (most := room - bool(taken)):
        raise ValueError(f"The text has {len(input_ids):,} tokens, and the model takes {most:,}. Shorten it.")
    mask, count = torch.ones_like(inputs), min(max_new_tokens, room - taken)
    generated = model.generate(input_ids=inputs, attention_mask=mask, max_new_tokens=count, **plain, **unset)
    return generated[0, taken or 1 :].tolist()


def fill_parts(
    model: Any,
    collator: DataCollatorForT5MLM,
    parts: Sequence[str],
    max_new_tokens: int | None,
    prefix: Sequence[int] = (),
) -> str:
    """A text, with what `model` puts into each gap between its `parts` in brackets. `prefix` starts the input."""
    tokenizer, sentinels, blanks = collator.tokenizer, list(collator.sentinel_ids or ()), len(parts) - 1
    if not blanks:
        raise ValueError('The text has no blank. Mark each with a sentinel, as in "The <extra_id_0> sat on the mat."')
    if blanks > len(sentinels):
        raise ValueError(f"The text has {blanks} blanks, and the tokenizer has sentinels for {len(sentinels)}.")
    is_exact = _keeps_layout(tokenizer)
    # A word's token starts with the space before it, so that space is part of what a blank hides.
    hides_space = [is_exact and not isinstance(tokenizer, ByT5Tokenizer) and part.endswith(" ") for part in parts[:-1]]
    ids = list(prefix)
    for part, end, is_cut in zip(parts, [*sentinels[:blanks], tokenizer.eos_token_id], [*hides_space, False]):
        text = part[:-1] if is_cut else part if is_exact else part.strip()
        ids += [*tokenizer.encode(text, add_special_tokens=False), end]
    guesses = _split(generate_greedily(model, ids, max_new_tokens or 20 * blanks), collator)[1:] + [""] * blanks
    guesses = [guess.removeprefix(" ") if is_cut else guess for guess, is_cut in zip(guesses, hides_space)]
    return parts[0] + "".join(f"[{guess}]{part}" for guess, part in zip(guesses, parts[1:]))


def show_blanks(collator: DataCollatorForT5MLM, inputs: list[int], generated: list[int], labels: list[int]) -> str:
    """One example, as `fill_blanks` describes it."""
    answers, guesses = (_split(ids, collator)[1:] for ids in (labels, generated))
    pairs, kept = list(zip(guesses + [""] * len(answers), answers)), _split(inputs, collator)
    if any("\n" in part for part in kept):
        return _first_lines(kept, [f"[{guess} | {answer}]" for guess, answer in pairs])
    blanks = [f"[{guess.strip()} | {answer.strip()}]" for guess, answer in pairs]
    return _first_sentence([part.strip() for part in kept], blanks)


def fill_blanks(model: Any, collator: DataCollatorForT5MLM, rows: Sequence[Any], count: int = 4) -> list[str]:
    """
    Corrupts `count` evenly spaced `rows` of raw token ids, and lets `model` fill the blanks.

    Returns:
        `list[str]`: For each row, its first whole sentence with a blank, or all of it if it has no such sentence, or a
        few lines if it has line breaks. A blank reads `[the model's text | the hidden text]`.
    """
    shown = []
    for index in range(0, len(rows), max(len(rows) // count, 1))[:count]:
        batch = collator.numpy_call([rows[index]])
        inputs, labels = batch["input_ids"][0].tolist(), batch["labels"][0].tolist()
        shown.append(show_blanks(collator, inputs, generate_greedily(model, inputs, len(labels)), labels))
    return shown
