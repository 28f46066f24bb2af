"""An encoder-decoder reads the input and writes the target."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch

from ...data.data_collator import DataCollatorForSeq2Seq
from ...generation import GenerationConfig
from ...pretraining.model.positions import most_positions
from ...pretraining.model.token_ids import fit_generation
from .base import Example, Task, has_classes


_MOST_UNWRITABLE = 0.1


class WritingTask(Task):
    auto_class = "AutoModelForSeq2SeqLM"

    @property
    def input_limit(self) -> int:
        return self._limit("max_seq_length", most_positions(self.config, "encoder"))

    @property
    def target_limit(self) -> int:
        return self._limit("max_target_length", most_positions(self.config, "decoder"))

    @cached_property
    def _frame(self) -> list[int]:
        return self.tokenizer(text_target="")["input_ids"]

    def _target_ids(self, split: str, limit: int | None = None) -> list[list[int]]:
        # Not every tokenizer ends a text, and a model has to learn where to stop.
        end = [] if self.tokenizer.eos_token_id in self._frame else [self.tokenizer.eos_token_id]
        cut = {"truncation": True, "max_length": limit - len(end)} if limit else {"verbose": False}
        return [ids + end for ids in self.tokenizer(text_target=self.targets(split), **cut)["input_ids"]]

    @cached_property
    def _labels(self) -> dict[str, list[list[int]]]:
        return {split: self._target_ids(split, self.target_limit) for split in ("train", "validation")}

    def _example(self, inputs: list[int], labels: list[int]) -> Example:
        return {"input_ids": inputs, "labels": labels}

    @cached_property
    def examples(self) -> dict[str, list[Example]]:
        inputs = {split: self._input_ids(split, self.input_limit) for split in self.splits}
        examples = {split: [{"input_ids": ids} for ids in rows] for split, rows in inputs.items()}
        return examples | {split: list(map(self._example, inputs[split], ids)) for split, ids in self._labels.items()}

    @cached_property
    def answer_limit(self) -> int:
        """The most tokens to generate: twice the longest target, for a model that never stops."""
        return min(2 * max(len(ids) for rows in self._labels.values() for ids in rows), self.target_limit)

    def _generation(self, **length: int) -> GenerationConfig:
        """Settings from another task, such as a least length or a ban on repeats, would keep it from the targets."""
        ids = {name: getattr(self.tokenizer, name) for name in ("bos_token_id", "pad_token_id", "eos_token_id")}
        return GenerationConfig(num_beams=self.flags.get("generation_num_beams", 1), use_cache=True, **ids, **length)

    def fit(self, model: Any) -> None:
        model.generation_config = self._generation(max_length=self.answer_limit + 1)
        fit_generation(model, torch.tensor(self._labels["train"][:1]))

    def collator(self, model: Any) -> Any:
        return DataCollatorForSeq2Seq(self.tokenizer, model)

    def answers(self, predictions: Any) -> list[str]:
        return self._decode(predictions[:, 1:].tolist())

    def usage(self, text: str) -> str:
        return f"""ids = model.generate(**tokenizer({text!r}, return_tensors="pt"))
print(tokenizer.decode(ids[0], skip_special_tokens=True))"""

    @cached_property
    def _hidden(self) -> set[int]:
        """The special tokens, except those that the targets use as text."""
        tokenizer = self.tokenizer
        special = {each for each, token in tokenizer.added_tokens_decoder.items() if token.special}
        used = {each for ids in self._labels["train"] for each in ids}
        always = {*self._frame, tokenizer.pad_token_id, tokenizer.eos_token_id, tokenizer.unk_token_id, -100}
        return (special | {*tokenizer.all_special_ids}) - used | always

    def _decode(self, rows: Sequence[Sequence[int]]) -> list[str]:
        # A model may have more embeddings than its tokenizer has tokens.
        size = len(self.tokenizer)
        kept = [[each for each in ids if each not in self._hidden and each < size] for ids in rows]
        return [self.tokenizer.decode(ids, clean_up_tokenization_spaces=False).strip() for ids in kept]

    def _target_flaws(self, split: str) -> dict[str, int]:
        labels, seen = self._target_ids(split), self.metric.seen
        lost = [
            (target, text)
            for target, text, ids in zip(self.targets(split), self._decode(labels), labels)
            if seen(target) != seen(text) or (self.tokenizer.unk_token_id in ids[:-1] and not seen(text))
        ]
        cut = sum(len(ids) > self.answer_limit for ids in labels)
        if split == "train":
            self._require_writable(lost, cut)
        return {"cut_target": cut, "unspellable_target": len(lost)}

    def _require_writable(self, lost: list[tuple[str, str]], cut: int) -> None:
        rows = self.splits["train"]
        most = 0 if has_classes(rows, self.metric) else _MOST_UNWRITABLE * len(rows)
        if len(lost) > most:
            shown = ", ".join(f"{target[:60]!r} as {text[:60]!r}" for target, text in list(dict(lost).items())[:5])
            raise ValueError(
                f"The model could never write {len(lost):,} of the {len(rows):,} training targets. Its tokenizer gives "
                f"back {shown}. Reword them, change them with --transform (builtins:str.lower makes all text lower "
                "case), or use a model whose tokenizer has these characters, as --lossless_tokenizer pretrains one."
            )
        # An overlap still scores the start of a long text.
        if cut > most and (not most or self.metric.name == "exact_match"):
            raise ValueError(
                f"The model could never write {cut:,} of the {len(rows):,} training targets, which have more than "
                f"{self.target_limit:,} tokens. Raise --max_target_length, or shorten them."
            )
