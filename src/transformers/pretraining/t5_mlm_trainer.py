"""A Trainer whose evaluation suits span corruption."""

import copy
import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset

from ..data.denoising.collator_t5 import DataCollatorForT5MLM
from ..trainer import Trainer
from ..trainer_utils import EvalPrediction, TrainOutput, has_length
from ..utils import logging


logger = logging.get_logger(__name__)

# In nats per label token. Models that had learned to ignore their input measured 0.002 to 0.007.
MIN_CONTEXT_GAIN = 0.01


class FixedMaskDataset(Dataset):
    """
    Corrupts each raw row with a mask that depends on the row's index alone, not on the batch size, rank or seed.

    Each example also holds `other_input_ids`, the input of a row half the dataset away. A neighbour would not do,
    because it is often on the same subject.
    """

    def __init__(self, rows: Any, collator: DataCollatorForT5MLM) -> None:
        if not has_length(rows) or len(rows) == 0:
            raise ValueError("Evaluation needs a dataset that has a length and at least one row, not a stream.")
        self.rows: Any = rows
        self.collator = copy.copy(collator)

    def __len__(self) -> int:
        return len(self.rows)

    def corrupt(self, index: int) -> dict[str, torch.Tensor]:
        self.collator.generator = np.random.default_rng(index)
        return {name: batch[0] for name, batch in self.collator.torch_call([self.rows[index]]).items()}

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        other = self.corrupt((index + len(self) // 2) % len(self))
        return {**self.corrupt(index), "other_input_ids": other["input_ids"]}

    def collate(self, examples: list[dict[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
        batch = {"labels": pad_sequence([each["labels"] for each in examples], True, -100)}
        for prefix in ("", "other_"):
            rows = [each[f"{prefix}input_ids"] for each in examples]
            batch[f"{prefix}input_ids"] = pad_sequence(rows, True, self.collator.tokenizer.pad_token_id)
            batch[f"{prefix}attention_mask"] = pad_sequence([torch.ones_like(row) for row in rows], True)
        return batch


class T5MLMTrainer(Trainer):
    """
    A [`Trainer`] for [`DataCollatorForT5MLM`], with datasets of raw `input_ids`.

    Evaluation uses the same masks every time, and keeps a few sums per row instead of logits. It reports, per label
    token, `loss`, `accuracy` and `context_gain`: how much the loss rises when each row gets another row's input. A gain
    near zero means that the model ignores its input. Training also reports `train_tokens_per_second`, which counts
    the encoder's input tokens on all ranks.

    Args:
        token_bytes (`np.ndarray`, *optional*):
            How many bytes of text each token id stands for. If given, `bits_per_byte` of masked text is reported too.

    All other arguments are [`Trainer`]'s, except that the metrics are fixed.
    """

    data_collator: Any
    compute_metrics: Callable[[EvalPrediction], dict] | None

    def __init__(self, *args: Any, token_bytes: np.ndarray | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not isinstance(self.data_collator, DataCollatorForT5MLM):
            raise ValueError("T5MLMTrainer needs `data_collator=DataCollatorForT5MLM(...)`.")
        given = ["compute_metrics"] * bool(self.compute_metrics)
        given += ["preprocess_logits_for_metrics"] * bool(self.preprocess_logits_for_metrics)
        given += [name for name in ("batch_eval_metrics", "prediction_loss_only") if getattr(self.args, name)]
        if given:
            raise ValueError(f"T5MLMTrainer computes its own metrics and keeps no logits. Leave out `{given[0]}`.")
        self.compute_metrics = self._metrics_from_sums
        self.token_bytes = None if token_bytes is None else torch.as_tensor(token_bytes)
        self._tokens_trained = 0

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader:
        if eval_dataset is None or isinstance(eval_dataset, str):
            own: Any = self.eval_dataset
            eval_dataset = own if eval_dataset is None else own[eval_dataset]
        return self.get_test_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> DataLoader:
        rows = FixedMaskDataset(test_dataset, self.data_collator)
        # A generator of its own, so that how often one evaluates does not change the training's dropout.
        loader = DataLoader(rows, self.args.eval_batch_size, collate_fn=rows.collate, generator=torch.Generator())
        return self.accelerator.prepare(loader)

    def _score(self, model: nn.Module, inputs: dict[str, Any], prefix: str = "") -> tuple[torch.Tensor, torch.Tensor]:
        """Each label token's loss in nats, and the model's best guess for it."""
        labels = inputs["labels"]
        unwrapped: Any = self.model
        logits = model(
            input_ids=inputs[f"{prefix}input_ids"],
            attention_mask=inputs[f"{prefix}attention_mask"],
            decoder_input_ids=unwrapped.prepare_decoder_input_ids_from_labels(labels),
            use_cache=False,
        ).logits
        nats = nn.functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="none")
        return nats.view_as(labels), logits.argmax(-1)

    def _label_bytes(self, labels: torch.Tensor) -> torch.Tensor:
        if self.token_bytes is None:
            return torch.zeros_like(labels)
        # ByT5's sentinels are bytes too, so only the one that is due next in its row is taken for a sentinel.
        sentinels = labels.new_tensor([*self.data_collator.sentinel_ids, -1])
        sizes = self.token_bytes.to(labels.device)[labels.clamp(min=0)] * (labels >= 0)
        seen = torch.zeros_like(labels[:, 0])
        for tokens, size in zip(labels.T, sizes.T):
            is_sentinel = tokens == sentinels[seen]
            size.masked_fill_(is_sentinel, 0)
            seen += is_sentinel
        return sizes

    def prediction_step(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        prediction_loss_only: bool,
        ignore_keys: list[str] | None = None,
    ) -> tuple[None, torch.Tensor, torch.Tensor]:
        inputs = self._prepare_inputs(inputs)
        labels = inputs["labels"]
        with torch.no_grad(), self.compute_loss_context_manager():
            nats, guesses = self._score(model, inputs)
            other_nats, _ = self._score(model, inputs, "other_")
        sizes = self._label_bytes(labels)
        per_token = (nats, other_nats, guesses == labels, nats * (sizes > 0), sizes)
        return None, torch.stack([each.float().sum(1) for each in per_token], 1), (labels != -100).sum(1)

    def _metrics_from_sums(self, prediction: EvalPrediction) -> dict[str, float]:
        sums, counts = np.vstack(list(prediction.predictions)), np.hstack(list(prediction.label_ids))
        nats, other_nats, correct, text_nats, text_bytes = sums.sum(0, dtype=np.float64) / counts.sum()
        metrics = {"loss": nats, "accuracy": correct}
        if len(sums) > 1:
            metrics["context_gain"] = other_nats - nats
        if text_bytes:
            metrics["bits_per_byte"] = text_nats / text_bytes / math.log(2)
        return metrics

    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        metrics = super().evaluate(*args, **kwargs)
        gains = [value for name, value in metrics.items() if name.endswith("_context_gain")]
        # Every model starts out ignoring its input, so say nothing in the first half of a run.
        is_early = self.is_in_train and 2 * self.state.global_step < self.state.max_steps
        if gains and min(gains) < MIN_CONTEXT_GAIN and not is_early and self.is_world_process_zero():
            logger.warning(
                f"The model ignores its input: given another example's input, its loss rises by only {min(gains):.4f}. "
                "It has learned no more than which labels are common. Train for longer, or check that the optimizer "
                "scales its steps to each tensor (`--optim adafactor --optim_args scale_parameter=True` does)."
            )
        return metrics

    def training_step(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> torch.Tensor:
        self._tokens_trained += inputs["input_ids"].numel() * self.args.world_size
        return super().training_step(model, inputs, *args, **kwargs)

    def train(self, *args: Any, **kwargs: Any) -> TrainOutput:
        self._tokens_trained, start = 0, time.perf_counter()
        output = super().train(*args, **kwargs)
        output.metrics["train_tokens_per_second"] = round(self._tokens_trained / (time.perf_counter() - start), 1)
        return output
