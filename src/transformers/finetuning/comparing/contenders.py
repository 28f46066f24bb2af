"""Reads the runs to compare. Those that differ only in their seeds are one contender."""

import json
import os
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...pretraining.folder.record import RunRecord
from ...pretraining.objectives.catalog import NOISE_FLAGS
from ...pretraining.settings.digests import digest
from ...pretraining.settings.flags import without
from ..pretraining_facts import count_weights, pretraining_facts, read_json, recipe_of, tokenizer_digest


# A loss can be set against another only if these agree, and the text.
_DECIDE_THE_LOSS = ("objective", "max_seq_length", "max_eval_samples", *NOISE_FLAGS)


@dataclass(frozen=True)
class Run:
    """
    Attributes:
        question (`str`): The same for runs whose scores can be set against each other.
        pretraining (`dict`): Its `pretraining_facts`, which are empty if it had none or they are not known.
        tokenizer (`str`): The same for runs that split text alike.
    """

    folder: Path
    record: RunRecord
    metrics: dict[str, Any]
    question: str
    pretraining: dict[str, Any]
    tokenizer: str

    @classmethod
    def read(cls, name: str | os.PathLike) -> "Run":
        folder = Path(name).expanduser()
        record, metrics = RunRecord.load(folder), read_json(folder / "all_results.json")
        if record is None or record.stage != "finished" or not metrics:
            raise ValueError(f"{folder} holds no finished run of `pretrain` or `finetune`. Name one, or finish it.")
        tokenizer = tokenizer_digest(folder) or record.plan.get("tokenizer_name") or record.plan["model_name_or_path"]
        if record.kind == "finetuning":
            split = "test" if "test_score" in metrics else "validation"
            question = digest(
                split, record.contents[f"{split} rows"], record.contents.get("metric"), record.plan["metric"]
            )
            return cls(folder, record, metrics, question, record.plan["pretraining"], tokenizer)
        if "eval_loss" not in metrics:
            raise ValueError(
                f"The run in {folder} was not evaluated. Score it with --model_name_or_path and --do_eval."
            )
        facts = pretraining_facts(folder, record)
        question = digest(facts["scored_text"], *map(facts["recipe"].get, _DECIDE_THE_LOSS))
        return cls(folder, record, metrics, question, facts, tokenizer)

    @property
    def is_finetuned(self) -> bool:
        return self.record.kind == "finetuning"

    @property
    def split(self) -> str:
        return "test" if "test_score" in self.metrics else "validation"

    @property
    def weights(self) -> int | None:
        return self.metrics.get("parameters") or count_weights(self.folder)

    @property
    def identity(self) -> str:
        """All that makes it what it is, except its seeds."""
        parts = [self.question, self.tokenizer, self.weights, without(self.pretraining, ("seed", "tokens", "seconds"))]
        if self.is_finetuned:
            parts += [recipe_of(self.record), *map(self.record.contents.get, ("train rows", "validation rows"))]
            # Of a model that is no run's, only its name tells what it is.
            parts += [] if self.pretraining else [self.record.plan["model_name_or_path"]]
        return digest(json.dumps(parts, sort_keys=True))

    def scores(self, measure: str) -> dict[tuple[Any, Any], float]:
        """By the seed of pretraining and that of fine-tuning."""
        seed = self.pretraining.get("seed")
        if self.is_finetuned:
            return {
                (seed, own): score for own, score in zip(self.metrics["seeds"], self.metrics[f"{self.split}_scores"])
            }
        # A class of one's own may add terms to its loss.
        loss = self.metrics.get("eval_cross_entropy", self.metrics["eval_loss"])
        return {(seed, None): loss if measure == "loss" else self.metrics["eval_bits_per_byte"]}


@dataclass
class Contender:
    name: str
    runs: list[Run] = field(default_factory=list)

    @property
    def first(self) -> Run:
        return self.runs[0]

    def scores(self, measure: str) -> list[float]:
        """
        One for each seed, in the seeds' order. Fine-tunings of one pretrained model are not independent of each other,
        so where there are several such models, each gives its mean.
        """
        scores = dict(sorted((item for run in self.runs for item in run.scores(measure).items()), key=_by_seed))
        models = dict.fromkeys(model for model, _ in scores)
        if len(models) == 1:
            return list(scores.values())
        return [statistics.fmean(score for (own, _), score in scores.items() if own == model) for model in models]

    @property
    def part_scores(self) -> list[float]:
        parts = (run.metrics.get(f"{run.split}_part_scores", ()) for run in self.runs)
        return [statistics.fmean(part) for part in zip(*parts)]

    def mean_fact(self, name: str) -> float | None:
        values = [run.pretraining.get(name) for run in self.runs]
        return None if None in values else statistics.fmean(values)  # type: ignore[arg-type]


def _by_seed(item: tuple[tuple[Any, Any], float]) -> list[int]:
    return [seed or 0 for seed in item[0]]


def read_contenders(folders: Sequence[str | os.PathLike], names: Sequence[str] | None) -> list[Contender]:
    runs = [Run.read(folder) for folder in {Path(each).expanduser().resolve(): each for each in folders}.values()]
    if len({run.is_finetuned for run in runs}) != 1:
        raise ValueError(
            "Name either pretraining runs or fine-tuning runs: a loss cannot be set against a task's score."
        )
    contenders: list[Contender] = []
    for run in runs:
        # A run that repeats a seed is a contender of its own.
        alike = (each for each in contenders if each.first.identity == run.identity)
        seeds = run.scores("loss").keys()
        own = next(
            (each for each in alike if not any(seeds & other.scores("loss").keys() for other in each.runs)), None
        )
        if own is None:
            is_named_alike = sum(other.folder.resolve().name == run.folder.resolve().name for other in runs) > 1
            contenders.append(own := Contender(str(run.folder) if is_named_alike else run.folder.resolve().name))
        own.runs.append(run)
    if names is not None and len(names) != len(contenders):
        listed = ", ".join(each.name for each in contenders)
        raise ValueError(
            f"There are {len(names)} name(s) for {len(contenders)} row(s). Give one for each of {listed}."
        )
    return [Contender(str(name), each.runs) for name, each in zip(names, contenders)] if names else contenders
