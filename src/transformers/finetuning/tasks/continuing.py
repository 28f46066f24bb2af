"""A causal model reads the input and an arrow, and continues with the target."""

from functools import cached_property
from typing import Any

import torch

from ...pretraining.model.positions import most_positions
from ...pretraining.objectives.frame import Frame
from ...trainer_seq2seq import Seq2SeqTrainer
from .base import Example
from .writing import WritingTask


# A line break would not do: some tokenizers drop it.
_ARROW = " =>"


class ContinuingTrainer(Seq2SeqTrainer):
    """It predicts what the model writes after each row's tokens that have no label."""

    model: Any

    def prediction_step(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        inputs, loss = self._prepare_inputs(inputs), None
        is_prompt = inputs["attention_mask"] > 0
        if "labels" in inputs:
            is_prompt &= inputs["labels"] == -100
            with torch.no_grad(), self.compute_loss_context_manager():
                loss = model(**inputs).loss.mean()
        # A prompt must end where the new tokens begin.
        places = is_prompt.long().argsort(dim=1, stable=True)[:, -int(is_prompt.sum(1).max()) :]
        mask = is_prompt.gather(1, places)
        ids = inputs["input_ids"].gather(1, places).where(mask, self.model.generation_config.pad_token_id)
        return loss, self.model.generate(input_ids=ids, attention_mask=mask.long())[:, ids.shape[1] :], None


class ContinuingTask(WritingTask):
    auto_class = "AutoModelForCausalLM"
    trainer_class = ContinuingTrainer
    # Trainer goes by a class's name to tell whether it has to shift the labels then.
    idle_flags = ("label_smoothing_factor",)

    @property
    def target_limit(self) -> int:
        """The input and the target share the model's positions."""
        most = most_positions(self.config)
        rest = most - self.flags["max_seq_length"] if "max_seq_length" in self.flags else most / 2
        return self._limit("max_target_length", most - 3 if "max_target_length" in self.flags else max(rest, 3))

    @property
    def input_limit(self) -> int:
        return self._limit("max_seq_length", most_positions(self.config) - self.answer_limit)

    @cached_property
    def _frame(self) -> list[int]:
        return Frame.of(self.tokenizer).head

    def _encode(self, texts: list[str]) -> list[list[int]]:
        return self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]

    def _input_ids(self, split: str, limit: int | None = None) -> list[list[int]]:
        rows = [self._frame + ids for ids in self._encode([text + _ARROW for text in self._inputs(split)])]
        arrow = self._encode([_ARROW])[0]
        if limit and limit <= len(arrow):
            raise ValueError("There is no room for an input. Raise --max_seq_length, or lower --max_target_length.")
        return [ids[: limit - len(arrow)] + arrow if limit and len(ids) > limit else ids for ids in rows]

    def _target_ids(self, split: str, limit: int | None = None) -> list[list[int]]:
        rows = self._encode([f" {text}" for text in self.targets(split)])
        return [[*ids[: limit and limit - 1], self.tokenizer.eos_token_id] for ids in rows]

    def _example(self, inputs: list[int], labels: list[int]) -> Example:
        return {"input_ids": inputs + labels, "labels": [-100] * len(inputs) + labels}

    def fit(self, model: Any) -> None:
        model.generation_config = self._generation(max_new_tokens=self.answer_limit)

    def answers(self, predictions: Any) -> list[str]:
        return self._decode(predictions.tolist())

    def usage(self, text: str) -> str:
        text, options = text + _ARROW, ""
        if Frame.of(self.tokenizer).tail:
            text, options = self.tokenizer.decode(self._frame) + text, ", add_special_tokens=False"
        return f"""inputs = tokenizer({text!r}{options}, return_tensors="pt")
print(tokenizer.decode(model.generate(**inputs)[0, inputs.input_ids.shape[1] :], skip_special_tokens=True).strip())"""
