"""UL2's mixture of denoisers (https://arxiv.org/abs/2205.05131)."""

import copy
import math
import re
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ...data.denoising.collator_t5 import DataCollatorForT5MLM, to_rows
from ...data.denoising.spans import compute_input_and_target_lengths, count_noise, hide_spans, random_runs
from ...tokenization_utils_base import PreTrainedTokenizerBase
from .base import Objective
from .blanks import fill_parts, generate_greedily, show_blanks
from .prefix_lm import prefix_lengths, show_continuation
from .span import SpanCorruption


# The paper's table, with the weights that TURNA gave it.
DENOISERS = (
    "[NLU],3,0.15,0.2",
    "[NLU],8,0.15,0.2",
    "[NLG],3,0.5,0.1",
    "[NLG],8,0.5,0.1",
    "[NLG],64,0.15,0.1",
    "[NLG],64,0.5,0.1",
    "[S2S],tail,0.25,0.2",
)
# The tails of one group come from one of so many equal bands of their range, so that they need little padding.
_BANDS = 16
_SHOWN_TOKENS = 24


@dataclass(frozen=True)
class Denoiser:
    """Hides `density` of a row in spans of mean length `span` or, if that is `None`, at the row's end."""

    prefix: str
    span: float | None
    density: float
    weight: float = 1.0

    @classmethod
    def parse(cls, text: str) -> "Denoiser":
        try:
            prefix, span, density, *weight = (part.strip() for part in text.split(","))
            [share] = weight or ["1"]
            own = cls(prefix, None if span == "tail" else float(span), float(density), float(share))
        except ValueError:
            raise ValueError(
                "Each of --denoisers is PREFIX,SPAN,DENSITY with an optional WEIGHT, such as '[NLU],3,0.15' or "
                f"'[S2S],tail,0.25,2', and not {text!r}."
            ) from None
        fits = 0 < own.density <= 0.5 if own.span is None else 0 < own.density < 1 and 1 <= own.span < math.inf
        if not fits or not 0 < own.weight < math.inf:
            raise ValueError(
                f"In --denoisers {text!r}, the span must be at least 1, the density between 0 and 1 (for a tail, at "
                "most 0.5), and the weight above 0."
            )
        return own

    @property
    def name(self) -> str:
        words = re.findall(r"[^\W_]+", self.prefix.lower())
        return "_".join([*words, "tail" if self.span is None else f"{self.span:g}", f"{self.density:g}"])

    def __str__(self) -> str:
        where = "at the end" if self.span is None else f"in spans of {self.span:g}"
        return f"{100 * self.density:g}% of the text {where}"


class _Task(SpanCorruption):
    """One denoiser, behind its prefix."""

    pairs_noise = True
    band: int | None = None

    def __init__(self, denoiser: Denoiser, collator: DataCollatorForT5MLM) -> None:
        super().__init__(collator)
        self.denoiser = denoiser
        self.prefix = self.tokenizer.encode(denoiser.prefix, add_special_tokens=False)
        self.sentinels = np.array(collator.sentinel_ids)

    def count(self, length: int) -> tuple[int, int]:
        """The tokens and the spans to hide in a row. With too few sentinels, the spans get longer."""
        masked, spans = count_noise(length, self.denoiser.density, self.denoiser.span or length)
        return int(masked), min(int(spans), len(self.sentinels))

    def longest(self, length: int) -> tuple[int, int]:
        """The longest input and the longest labels that a row of `length` gives."""
        if self.denoiser.span is None:
            return len(self.prefix) + length + 1, length - prefix_lengths(length, self.denoiser.density).start + 2
        masked, spans = self.count(length)
        return len(self.prefix) + length - masked + spans + 1, masked + spans + 1

    def lengths(self, input_length: int) -> tuple[int, int]:
        candidates = range(2, math.ceil((input_length + 1) / (1 - self.denoiser.density)))
        fitting = bisect_right(candidates, input_length, key=lambda length: self.longest(length)[0])
        if not fitting:
            raise ValueError(
                f"With the prefix {self.denoiser.prefix}, --max_seq_length must be at least {self.longest(2)[0]}."
            )
        return candidates[fitting - 1], self.longest(candidates[fitting - 1])[1]

    def describe(self, raw: int, input_length: int, share: float) -> str:
        denoiser, (inputs, labels), (masked, spans) = self.denoiser, self.longest(raw), self.count(raw)
        line = f"{denoiser.prefix} {denoiser}: {share:.0%} of the batches, up to {inputs} input and {labels} label"
        line += f" tokens, {spans} of the {len(self.sentinels)} sentinels"
        if denoiser.span:
            noise = denoiser.density, denoiser.span
            full, _ = compute_input_and_target_lengths(input_length, *noise)
            wanted, to_fill = count_noise([raw, full], *noise)[1]
            if wanted > spans:
                line += f". It would need {wanted}, so its spans are {masked / spans:.1f} tokens long instead"
            elif to_fill > len(self.sentinels):
                line += f", where a full input would need {to_fill}"
        return line.lstrip()

    def _draw(self, count: int, length: int, generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Where each row's spans start and stop."""
        if self.denoiser.span is None:
            kept = prefix_lengths(length, self.denoiser.density)
            band = generator.integers(_BANDS) if self.band is None else self.band
            places = (band + generator.random((count, 1))) / _BANDS
            return kept.start + (places * len(kept)).astype(np.int64), np.full((count, 1), length)
        masked, spans = self.count(length)
        hidden = random_runs(np.full(count, masked), np.full(count, spans), generator).reshape(count, -1)
        # A token is lent to the runs at both ends, since those may be empty. So every placement is equally likely.
        gaps = random_runs(np.full(count, length - masked + 2), np.full(count, spans + 1), generator)
        stops = np.cumsum(gaps.reshape(count, -1)[:, :-1] + hidden, axis=1) - 1
        return stops - hidden, stops

    def corrupt(self, rows: np.ndarray, generator: np.random.Generator) -> dict[str, Any]:
        count, length = rows.shape
        origins = np.arange(count)[:, None] * (length + 1)
        starts, stops = ((origins + each).ravel() for each in self._draw(count, length, generator))
        tokens = np.hstack([rows, np.full((count, 1), self.tokenizer.eos_token_id)]).ravel()
        (inputs, sizes), labels = hide_spans(tokens, starts, stops, np.full(count, length), self.sentinels)
        prefixes = np.tile(np.array(self.prefix, dtype=np.int64), (count, 1))
        input_ids = np.hstack([prefixes, to_rows(inputs, sizes, self.tokenizer.pad_token_id)])
        batch = {"input_ids": input_ids, "labels": to_rows(*labels, -100)}
        if self.denoiser.span is None:
            batch["attention_mask"] = (np.arange(input_ids.shape[1]) < len(self.prefix) + sizes[:, None]).astype(int)
        return batch

    def example(self, model: Any, row: np.ndarray) -> str:
        batch = self.corrupt(row[None], np.random.default_rng(0))
        inputs, labels = batch["input_ids"][0].tolist(), batch["labels"][0].tolist()
        text = inputs[len(self.prefix) :]
        if self.denoiser.span is None:
            guess = generate_greedily(model, inputs, min(_SHOWN_TOKENS, len(labels)))
            return show_continuation(self.tokenizer, text[:-2], guess[1:], labels[1:])
        return show_blanks(self.collator, text, generate_greedily(model, inputs, len(labels)), labels)

    def fill(self, model: Any, parts: Sequence[str], max_new_tokens: int | None) -> str:
        if self.denoiser.span is None and len(parts) == 1:
            parts = [parts[0].rstrip(" ") + " ", ""]
        return fill_parts(model, self.collator, parts, max_new_tokens, self.prefix)


class UL2(Objective):
    """
    Draws one of the `denoisers` for a group of rows, so that they have one shape. All take rows of the same length, the
    longest that fits each of them, so none has to cut a row.
    """

    name = "UL2"

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        denoisers: Sequence[str] = DENOISERS,
        sentinel_ids: Sequence[int] | None = None,
    ) -> None:
        super().__init__(tokenizer)
        collator = DataCollatorForT5MLM(tokenizer, sentinel_ids=sentinel_ids)
        self._tasks = [_Task(Denoiser.parse(text), collator) for text in denoisers]
        if not self._tasks or len({task.denoiser.name for task in self._tasks}) < len(self._tasks):
            raise ValueError(
                "--denoisers needs at least one denoiser, and each only once. Use a weight to favour one."
            )
        # The first for each prefix.
        self._modes = {task.denoiser.prefix: task for task in self._tasks}
        self._modes |= {task.denoiser.prefix: task for task in reversed(self._tasks)}
        if len({tuple(task.prefix) for task in self._tasks}) < len(self._modes):
            raise ValueError(
                f"The tokenizer cannot tell the prefixes {', '.join(self._modes)} apart. Give --denoisers others, "
                "made of characters that it knows."
            )
        weights = np.array([task.denoiser.weight for task in self._tasks])
        self._shares = weights / weights.sum()

    def tasks(self) -> dict[str, tuple[float, Objective]]:
        return {task.denoiser.name: (float(share), task) for share, task in zip(self._shares, self._tasks)}

    def lengths(self, input_length: int) -> tuple[int, int]:
        raw = min(task.lengths(input_length)[0] for task in self._tasks)
        return raw, max(task.longest(raw)[1] for task in self._tasks)

    def corrupt(self, rows: np.ndarray, generator: np.random.Generator) -> dict[str, Any]:
        return self._tasks[generator.choice(len(self._tasks), p=self._shares)].corrupt(rows, generator)

    def choose(self, generator: np.random.Generator) -> Objective:
        task = copy.copy(self._tasks[generator.choice(len(self._tasks), p=self._shares)])
        task.band = int(generator.integers(_BANDS))
        return task

    def is_text(self, labels: torch.Tensor) -> torch.Tensor:
        return self._tasks[0].is_text(labels)

    def summary(self, input_length: int) -> str:
        raw, _ = self.lengths(input_length)
        lines = [f"Each batch gets one denoiser. All take whole rows, so some inputs are shorter than {input_length}:"]
        lines += [task.describe(raw, input_length, share) for share, task in zip(self._shares, self._tasks)]
        return "\n  ".join(lines)

    def uses(self) -> dict[str, str]:
        uses = {}
        for prefix, first in self._modes.items():
            if first.denoiser.span is None:
                text, use = "The cat sat on <extra_id_0>", "Continuing a text, and tasks that write an answer to one."
            elif first.denoiser.span < 12 and first.denoiser.density < 0.3:
                text, use = (
                    "The <extra_id_0> sat on the mat.",
                    "Short blanks, and tasks of understanding such as classification.",
                )
            else:
                text, use = "The <extra_id_0> the mat.", "Long or many blanks, and tasks that write much from little."
            own = "; ".join(str(task.denoiser) for task in self._tasks if task.denoiser.prefix == prefix)
            uses[f"{prefix} {text}".lstrip()] = f"{use} It was trained to restore {own}."
        return uses

    def show(self, model: Any, rows: np.ndarray) -> str:
        lines = [
            f"{prefix} {task.example(model, rows[index % len(rows)])}".lstrip()
            for index, (prefix, task) in enumerate(self._modes.items())
        ]
        return "\n  ".join(["Held-out text, with [the model's guess | the hidden text]:", *lines])

    def task_for(self, text: str) -> tuple[Objective, str]:
        prefix = max((each for each in self._modes if text.startswith(each)), key=len, default=None)
        return (self._tasks[0], text) if prefix is None else (self._modes[prefix], text[len(prefix) :].lstrip(" "))
