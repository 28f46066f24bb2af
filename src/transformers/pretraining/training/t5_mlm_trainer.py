"""The evaluation of [`pretrain`], for a script that sets up its own Trainer."""

from typing import Any

import numpy as np

from ...data.denoising.collator_t5 import DataCollatorForT5MLM
from ..objectives.span import SpanCorruption
from .evaluation import DenoisingTrainer


class T5MLMTrainer(DenoisingTrainer):
    """
    A [`Trainer`] for [`DataCollatorForT5MLM`], with datasets of raw `input_ids`.

    Evaluation uses the same masks every time, and keeps a few sums per row instead of logits. It reports, per label
    token, `loss`, `accuracy` and `context_gain`: how much the loss rises when each row gets another row's input. A gain
    near zero means that the model ignores its input. For a model with a `forward` of its own, `loss` is the one that it
    returns, and `cross_entropy` is reported beside it. Training also reports `train_tokens_per_second`, which counts
    the encoder's input tokens on all ranks.

    Args:
        token_bytes (`np.ndarray`, *optional*):
            How many bytes of text each token id stands for. If given, `bits_per_byte` of masked text is reported too.
        eval_sources (`dict[str, int]`, *optional*):
            [`PackedCorpus`]' `validation_rows`. If given, each source's loss and bits per byte are reported too.

    All other arguments are [`Trainer`]'s, except that the metrics are fixed.
    """

    data_collator: Any

    def __init__(self, *args: Any, token_bytes: np.ndarray | None = None, **kwargs: Any) -> None:
        super().__init__(*args, token_bytes=token_bytes, **kwargs)
        if not isinstance(self.data_collator, DataCollatorForT5MLM):
            raise ValueError("T5MLMTrainer needs `data_collator=DataCollatorForT5MLM(...)`.")

    @property
    def objective(self) -> SpanCorruption:  # type: ignore[override]
        return SpanCorruption(self.data_collator)
