"""A masked or a causal model gets the library's head for sequence classification, with a class for each target."""

from functools import cached_property
from typing import Any

from ...pretraining.model.positions import most_positions
from .base import Example, Task


class ClassifyingTask(Task):
    auto_class = "AutoModelForSequenceClassification"
    idle_flags = ("max_target_length", "generation_num_beams")
    classifies = True

    @cached_property
    def _classes(self) -> dict[str, int]:
        if len(names := sorted({*self.targets("train")})) < 2:
            raise ValueError(f"Every training row has the target {names[0][:60]!r}. Add rows of another class.")
        return {name: index for index, name in enumerate(names)}

    @property
    def input_limit(self) -> int:
        return self._limit("max_seq_length", most_positions(self.config))

    @cached_property
    def examples(self) -> dict[str, list[Example]]:
        examples: dict[str, list[Example]] = {
            split: [{"input_ids": ids} for ids in self._input_ids(split, self.input_limit)] for split in self.splits
        }
        for split in ("train", "validation"):
            for example, target in zip(examples[split], self.targets(split)):
                example["labels"] = self._classes.get(target, -100)
        return examples

    def model_settings(self) -> dict[str, Any]:
        names = dict(enumerate(self._classes))
        return {"id2label": names, "label2id": self._classes, "problem_type": "single_label_classification"}

    def fit(self, model: Any) -> None:
        # By that, a causal model finds the last token of a text.
        model.config.get_text_config().pad_token_id = self.tokenizer.pad_token_id

    def answers(self, predictions: Any) -> list[str]:
        names, logits = list(self._classes), predictions[0] if isinstance(predictions, tuple) else predictions
        return [names[index] for index in logits.argmax(1)]

    def usage(self, text: str) -> str:
        return f"""logits = model(**tokenizer({text!r}, truncation=True, max_length={self.input_limit}, return_tensors="pt")).logits
print(model.config.id2label[logits.argmax().item()])"""

    def _target_flaws(self, split: str) -> dict[str, int]:
        return {"new_class": sum(target not in self._classes for target in self.targets(split))}
