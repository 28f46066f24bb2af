"""A Trainer whose evaluation suits a denoising objective."""

import math
import time
from collections.abc import Callable, Iterable
from typing import Any, Literal

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset

from ...trainer import Trainer
from ...trainer_utils import EvalPrediction, TrainOutput, has_length
from ...training_args import OptimizerNames
from ...utils import logging
from ..objectives.base import Objective, make_batch


logger = logging.get_logger(__name__)

# In nats per label token. Models that had learned to ignore their input measured 0.002 to 0.007.
MIN_CONTEXT_GAIN = 0.01
# What a model predicts: a target of its own, the masked tokens of its input, or each next one.
Predicts = Literal["target", "masked", "next"]


class FixedNoiseDataset(Dataset):
    """
    Corrupts each raw row with noise that depends on the row's index alone, not on the batch size, rank or seed.

    Each example also holds `other_input_ids`, the input of a row half the dataset away. A neighbour would not do,
    because it is often on the same subject. A model that `predicts` masked tokens keeps its own input in their places.
    If the rows come from sources of these `sizes`, each is treated as if it were alone. The tasks of a mixture take the
    rows in turn, and use some again if there are not enough for all. With a `stride`, only one in so many is taken.

    Attributes:
        sources, tasks (`np.ndarray`): The index of each example's source, and of its task.
    """

    def __init__(
        self,
        rows: Any,
        objective: Objective,
        sizes: Iterable[int] = (),
        predicts: Predicts = "target",
        stride: int = 1,
    ) -> None:
        if not has_length(rows) or len(rows) == 0:
            raise ValueError("Evaluation needs a dataset that has a length and at least one row, not a stream.")
        self.rows: Any = rows
        self.objective, self.predicts = objective, predicts
        self._objectives = [task for _, task in objective.tasks().values()]
        self._bounds = np.cumsum([0, *(list(sizes) or [len(rows)])]).tolist()
        count = len(self._objectives)
        # Task by task, so that a batch needs little padding.
        examples = [
            (source, task, place % size)
            for task in range(count)
            for source, size in enumerate(np.diff(self._bounds))
            for place in range(task, max(size, count), count * stride)
        ]
        self.sources, self.tasks, self._places = np.array(examples).T

    def __len__(self) -> int:
        return len(self._places)

    def _corrupt(self, index: int, place: int, seed: int) -> dict[str, torch.Tensor]:
        row = self.rows[self._bounds[self.sources[index]] + place]
        batch = make_batch(self._objectives[self.tasks[index]], [row], np.random.default_rng(seed))
        example = {name: rows[0] for name, rows in batch.items()}
        if "attention_mask" in example:
            is_kept = example.pop("attention_mask") > 0
            example |= {
                name: example[name][is_kept] for name in example if name != "labels" or self.predicts != "target"
            }
        return example

    def corrupt(self, index: int) -> dict[str, torch.Tensor]:
        place = int(self._places[index])
        return self._corrupt(index, place, place)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        source, place = self.sources[index], int(self._places[index])
        size = self._bounds[source + 1] - self._bounds[source]
        far = (place + size // 2) % size
        other = self._corrupt(index, far, place if self.objective.pairs_noise else far)
        example, inputs = self.corrupt(index), other["input_ids"]
        if self.predicts == "masked":
            places = torch.arange(len(example["labels"])) % len(inputs)
            inputs = torch.where(example["labels"] == -100, inputs[places], example["input_ids"])
        return {**example, "other_input_ids": inputs}

    def collate(self, examples: list[dict[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
        batch = {"labels": pad_sequence([each["labels"] for each in examples], True, -100)}
        for prefix in ("", "other_"):
            rows = [each[f"{prefix}input_ids"] for each in examples]
            batch[f"{prefix}input_ids"] = pad_sequence(rows, True, self.objective.tokenizer.pad_token_id or 0)
            batch[f"{prefix}attention_mask"] = pad_sequence([torch.ones_like(row) for row in rows], True)
        return batch


class DenoisingTrainer(Trainer):
    """
    A [`Trainer`] for datasets of raw `input_ids`, whose subclasses supply the `objective`. [`T5MLMTrainer`] describes
    its metrics.
    """

    objective: Objective
    predicts: Predicts = "target"
    compute_metrics: Callable[[EvalPrediction], dict] | None

    def __init__(
        self,
        *args: Any,
        token_bytes: np.ndarray | None = None,
        eval_sources: dict[str, int] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        given = [name for name in ("compute_metrics", "preprocess_logits_for_metrics") if getattr(self, name)]
        given += [name for name in ("batch_eval_metrics", "prediction_loss_only") if getattr(self.args, name)]
        if given:
            raise ValueError(f"This Trainer computes its own metrics and keeps no logits. Leave out `{given[0]}`.")
        self.compute_metrics = self._metrics_from_sums
        self.token_bytes = None if token_bytes is None else torch.as_tensor(token_bytes)
        self._tokens: Any = 0
        self._with_sources = (self.eval_dataset, eval_sources or {})
        self._scored_sources: dict[str, int] = {}

    @property
    def tokens_trained(self) -> int:
        """The encoder's input tokens since `train` was called. Other processes count as having had as many."""
        return int(self._tokens)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader:
        if eval_dataset is None or isinstance(eval_dataset, str):
            own: Any = self.eval_dataset
            eval_dataset = own if eval_dataset is None else own[eval_dataset]
        return self.get_test_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> DataLoader:
        self._scored_sources = self._with_sources[1] if test_dataset is self._with_sources[0] else {}
        sizes = self._scored_sources.values()
        self._scored = rows = FixedNoiseDataset(
            test_dataset, self.objective, sizes, self.predicts, self._stride(test_dataset)
        )
        # A generator of its own, so that how often one evaluates does not change the training's dropout.
        loader = DataLoader(rows, self.args.eval_batch_size, collate_fn=rows.collate, generator=torch.Generator())
        return self.accelerator.prepare(loader)

    def _stride(self, rows: Any) -> int:
        return 1

    def _targets(self, labels: torch.Tensor) -> torch.Tensor:
        """The label that each place predicts."""
        return nn.functional.pad(labels[:, 1:], (0, 1), value=-100) if self.predicts == "next" else labels

    def _score(self, model: nn.Module, inputs: dict[str, Any], prefix: str = "") -> tuple[Any, ...]:
        """Each label token's cross-entropy in nats, the model's best guess for it, and the model's own loss."""
        labels = inputs["labels"]
        output = model(
            input_ids=inputs[f"{prefix}input_ids"], attention_mask=inputs[f"{prefix}attention_mask"], labels=labels
        )
        loss, logits = (output.get("loss"), output.get("logits")) if isinstance(output, dict) else output[:2]
        if loss is None or logits is None:
            raise ValueError(f"To be evaluated, {type(self.model).__name__} must return its `loss` and `logits`.")
        targets = self._targets(labels).flatten()
        nats = nn.functional.cross_entropy(logits.flatten(0, 1).float(), targets, reduction="none")
        return nats.view_as(labels), logits.argmax(-1), loss.float().mean()

    def _label_bytes(self, labels: torch.Tensor) -> torch.Tensor:
        if self.token_bytes is None:
            return torch.zeros_like(labels)
        return self.token_bytes.to(labels.device)[labels.clamp(min=0)] * self.objective.is_text(labels)

    def prediction_step(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        prediction_loss_only: bool,
        ignore_keys: list[str] | None = None,
    ) -> tuple[None, torch.Tensor, torch.Tensor]:
        inputs = self._prepare_inputs(inputs)
        labels = self._targets(inputs["labels"])
        with torch.no_grad(), self.compute_loss_context_manager():
            nats, guesses, loss = self._score(model, inputs)
            # A causal model has no input but its labels.
            other_nats = nats if self.predicts == "next" else self._score(model, inputs, "other_")[0]
        sizes, counted = self._label_bytes(labels), labels != -100
        per_token = [nats, other_nats, guesses == labels, nats * (sizes > 0), sizes]
        per_token += [count[:, None] for count in self.objective.count_blanks(labels, guesses == labels)]
        own_class: Any = type(self.model)
        if not own_class.forward.__module__.startswith("transformers.models."):
            # What the model adds to the batch's cross-entropy is shared among its labels.
            per_token.append(nats + (loss - nats.sum() / counted.sum()) * counted)
        return None, torch.stack([each.float().sum(1) for each in per_token], 1), counted.sum(1)

    def _metrics_from_sums(self, prediction: EvalPrediction) -> dict[str, float]:
        sums, counts = np.vstack(list(prediction.predictions)), np.hstack(list(prediction.label_ids))
        rows, tasks = self._scored, self.objective.tasks()

        def by_task(chosen: np.ndarray) -> list[dict[str, float]]:
            masks = (chosen & (rows.tasks == task) for task in range(len(tasks)))
            return [self._metrics_of(sums[mask], counts[mask]) for mask in masks]

        def mixed(parts: list[dict[str, float]]) -> dict[str, float]:
            """Each task counts as much as in training."""
            names = [name for name in parts[0] if all(name in part for part in parts)]
            shares = [share for share, _ in tasks.values()]
            return {name: sum(share * part[name] for share, part in zip(shares, parts)) for name in names}

        parts = by_task(rows.sources >= 0)
        metrics = mixed(parts)
        if len(rows.rows) < 2 or self.predicts == "next":
            del metrics["context_gain"]
        if self.predicts == "next":
            metrics["perplexity"] = float(np.exp(metrics.get("cross_entropy", metrics["loss"])))
        named = {name: part for name, part in zip(tasks, parts) if name}
        named |= {name: mixed(by_task(rows.sources == index)) for index, name in enumerate(self._scored_sources)}
        for part, own in named.items():
            metrics |= {f"{part}_{name}": own[name] for name in ("loss", "bits_per_byte") if name in own}
        return metrics

    @staticmethod
    def _metrics_of(sums: np.ndarray, counts: np.ndarray) -> dict[str, float]:
        nats, other_nats, correct, text_nats, text_bytes, filled, blanks, *own = (
            sums.sum(0, dtype=np.float64) / counts.sum()
        )
        metrics = {"loss": own[0], "cross_entropy": nats} if own else {"loss": nats}
        metrics |= {"accuracy": correct, "context_gain": other_nats - nats}
        if blanks:
            metrics["blank_accuracy"] = filled / blanks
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
                f"It has learned no more than which labels are common. {self._advice()}"
            )
        return metrics

    def _advice(self) -> str:
        groups = self.optimizer.param_groups if self.optimizer is not None else []
        is_t5 = hasattr(getattr(self.model, "config", None), "initializer_factor")
        # The embeddings may have an absolute rate of their own.
        if not is_t5 or not groups or any(group.get("scale_parameter") for group in groups):
            return "A new model needs hundreds or thousands of steps to start using its input: train it for longer."
        has_switch = self.args.optim in (OptimizerNames.ADAFACTOR, "muon")
        fix = "`--optim_args scale_parameter=True`" if has_switch else "`--optim adamw_rms` or `--adafactor`"
        return (
            f"This optimizer does not scale its steps to each tensor, which T5 needs. Use {fix}, or train for longer."
        )

    def training_step(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> torch.Tensor:
        # A tensor, so that the step does not wait for the device.
        count = inputs["attention_mask"].sum() if "attention_mask" in inputs else inputs["input_ids"].numel()
        self._tokens = self._tokens + count * self.args.world_size
        return super().training_step(model, inputs, *args, **kwargs)

    def train(self, *args: Any, **kwargs: Any) -> TrainOutput:
        self._tokens, start = 0, time.perf_counter()
        output = super().train(*args, **kwargs)
        output.metrics["train_tokens_per_second"] = round(self.tokens_trained / (time.perf_counter() - start), 1)
        return output
