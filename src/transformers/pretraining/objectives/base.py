"""What a pretraining objective has to provide."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ...data.denoising.collator_t5 import raw_tokens
from ...tokenization_utils_base import PreTrainedTokenizerBase
from .blanks import generate_greedily


_SHOWN_TOKENS = 32


class Objective(ABC):
    """
    Turns rows of raw token ids into a task for [`pretrain`]. A subclass needs only `lengths` and `corrupt`.

    It must keep no random state. Each call is handed a generator, which is what makes a resume exact and the noise of
    the validation rows fixed.

    Args:
        tokenizer ([`PreTrainedTokenizerBase`]):
            The run's tokenizer.
    """

    # For context gain, whether the other row gets this row's noise, so that the inputs differ only in their text.
    pairs_noise = True

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer

    @property
    def name(self) -> str:
        """What the model card calls it."""
        return type(self).__name__

    @abstractmethod
    def lengths(self, input_length: int) -> tuple[int, int]:
        """The raw length whose inputs fit `input_length`, and its longest labels. Raises if it cannot be done."""

    @abstractmethod
    def corrupt(self, rows: np.ndarray, generator: np.random.Generator) -> dict[str, Any]:
        """
        From `rows` of shape (batch, raw length), arrays or tensors of `input_ids` and `labels`. If they are padded,
        the labels are so with -100, and there is an `attention_mask` too. For a masked or a causal model each label
        stands in its token's place, and a causal model shifts them itself.
        """

    def _corrupt_each(
        self, rows: list[np.ndarray], generators: list[np.random.Generator]
    ) -> list[dict[str, np.ndarray]]:
        """For training: each of `rows` as a batch of one, with the noise of its own generator."""
        return [make_arrays(self, np.array([row], np.int64), each) for row, each in zip(rows, generators)]

    def choose(self, generator: np.random.Generator) -> "Objective":
        """Training corrupts each row alone. What a group of rows should have in common, such as a task, is drawn here."""
        return self

    def is_text(self, labels: torch.Tensor) -> torch.Tensor:
        """Which labels stand for text that the input hides. Bits per byte are reported only if there are any."""
        return torch.zeros_like(labels, dtype=torch.bool)

    def count_blanks(self, labels: torch.Tensor, is_right: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """For each row, how many blanks are wholly right, given which labels are, and how many there are, if any."""
        return torch.zeros_like(labels[:, 0]), torch.zeros_like(labels[:, 0])

    def tasks(self) -> dict[str, tuple[float, "Objective"]]:
        """If it is a mixture, the share and the objective of each part, by the name that the results give it."""
        return {"": (1.0, self)}

    def summary(self, input_length: int) -> str:
        """What a run says at its start, after the length of its rows."""
        return f"Each becomes up to {input_length} input and {self.lengths(input_length)[1]} label tokens."

    def uses(self) -> dict[str, str]:
        """For the model card: what the model does with each of some inputs."""
        return {}

    def show(self, model: Any, rows: np.ndarray) -> str:
        """What `model` makes of a few `rows`, for a person to read."""
        batch = make_batch(self, rows[:1], np.random.default_rng(0))
        inputs, labels = batch["input_ids"][0], batch["labels"][0]
        if model.config.is_encoder_decoder:
            guess = generate_greedily(model, inputs.tolist(), min(len(labels), _SHOWN_TOKENS))
        else:
            guesses = model(input_ids=inputs[None].to(model.device)).logits[0].argmax(-1).cpu()
            guess = (guesses[:-1][labels[1:] >= 0] if model.can_generate() else guesses[labels >= 0]).tolist()
        parts = {"input": inputs.tolist(), "guess": guess, "label": labels[labels >= 0].tolist()}
        lines = [f"{name}: {self.tokenizer.decode(ids[:_SHOWN_TOKENS])}" for name, ids in parts.items()]
        return "\n  ".join(["The start of a held-out example:", *lines])

    def task_for(self, text: str) -> tuple["Objective", str]:
        """The task that the start of `text` asks for, and the text without that request."""
        return self, text

    def fill(self, model: Any, parts: Sequence[str], max_new_tokens: int | None) -> str:
        """A text whose `parts` have blanks between them, as `model` completes it."""
        raise ValueError(f"{self.name} has no `fill` method, so it does not say how a model fills blanks.")


def make_arrays(objective: Objective, rows: np.ndarray, generator: np.random.Generator) -> dict[str, np.ndarray]:
    """What `objective` makes of `rows`, checked."""
    batch = objective.corrupt(rows, generator)
    if not hasattr(batch, "keys") or set(batch.keys()) - {"attention_mask"} != {"input_ids", "labels"}:
        raise ValueError(
            f"The `corrupt` of {objective.name} must return a dict of `input_ids`, `labels` and, if it pads, "
            "`attention_mask`. The model makes its decoder's inputs from the labels."
        )
    arrays = {name: np.ascontiguousarray(np.asarray(ids), np.int64) for name, ids in batch.items()}
    if any(each.ndim != 2 or len(each) != len(rows) for each in arrays.values()):
        raise ValueError(f"The `corrupt` of {objective.name} must return one example for each row, as 2D arrays.")
    return arrays


def make_batch(
    objective: Objective, rows: Sequence[Any] | np.ndarray, generator: np.random.Generator
) -> dict[str, Any]:
    """The tensors that `objective` makes of `rows`, which may be those of a dataset."""
    arrays = make_arrays(objective, np.stack([raw_tokens(row) for row in rows], dtype=np.int64), generator)
    return {name: torch.from_numpy(each) for name, each in arrays.items()}
