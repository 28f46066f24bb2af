"""A run's corpus, as its transform leaves it."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ...data.corpus.loading import load_text_corpus
from ...data.corpus.packing import CorpusPacker
from ...data.corpus.rows import PackingCounts
from ...data.corpus.sampling import sample_documents
from ...data.corpus.sources import Split, is_stream
from ...data.corpus.text_corpus import TextCorpus
from ...data.corpus.tokenizing import DocumentEncoder
from ...data.corpus.transforms import transform_documents, transform_split
from ...tokenization_utils_base import PreTrainedTokenizerBase
from ...trainer_utils import set_seed
from ..console import say
from ..folder.migrations import shuffle_seed
from ..folder.names import corpus_filter
from ..folder.record import RunRecord
from ..folder.start import TRAINING_TEXT, EarlierRun
from ..job import Job
from ..settings.digests import digest
from ..settings.plan import Settings
from .trained_text import TrainedText


_TEXT_INPUTS = ("train_file", "validation_file", "dataset_name", "train_dataset", "eval_dataset", "transform")
_CHOICE_OF_TEXT = ("dataset_config_name", "text_column_name", "encoding", "document", "file_format", "max_lost_share")


def _has_other_text(record: RunRecord, origin: EarlierRun | None) -> bool:
    if origin is None or not origin.is_resumed:
        return False
    now, before = (
        [each.contents.get(name) or each.plan.get(name) for name in (*TRAINING_TEXT, "transform", *_CHOICE_OF_TEXT)]
        for each in (record, origin.record)
    )
    return now != before


class RunCorpus:
    """
    The corpus is read when it is first needed.

    Attributes:
        key (`str`): Changes with all that the documents depend on, to name what is made from them.
        is_new (`bool`): Whether this is not the text that a resumed run has trained on so far.
    """

    def __init__(self, job: Job, settings: Settings, tokenizer: PreTrainedTokenizerBase | None) -> None:
        self.job, self.settings, record = job, settings, job.start.record
        self.transform, self.seed = job.code("transform"), shuffle_seed(settings.values, settings.training)
        self.trained = TrainedText(record, job.start.origin, job.folder, settings.model.cache_dir)
        self._transform_version = digest(record.contents.get("transform"), record.exact_contents.get("transform"))
        self._transformed_tables: dict[Split, Split] = {}
        known = (record.contents, record.exact_contents, record.objects)
        texts = [each.get(name) for name in _TEXT_INPUTS for each in known]
        self.key = digest(
            texts, [record.plan.get(name) for name in (*asdict(settings.corpus), "transform")], self.seed
        )
        self.is_new = not job.start.saved or _has_other_text(record, job.start.origin)
        flags, is_marked = settings.model, tokenizer is not None and tokenizer.init_kwargs.get("lossless", False)
        is_lossless = flags.lossless_tokenizer or (is_marked and not flags.replace_tokenizer)
        self._keeps_indentation = is_lossless and not record.plan.get("strips_lines")
        if (name := settings.corpus.dataset_name) and job.folder.path.is_relative_to(Path(name).resolve()):
            raise ValueError(
                f"--dataset_name {name} would take in what the run writes. Use an --output_dir outside it."
            )

    @cached_property
    def splits(self) -> TextCorpus:
        """Before the transform."""
        args, hub, record = self.settings.corpus, self.settings.model.hub, self.job.start.record
        given = {"train_dataset": self.job.inputs.train_dataset, "eval_dataset": self.job.inputs.eval_dataset}
        indents = args.keep_indentation or (self._keeps_indentation and args.can_keep_indentation)
        # A run goes on with the text that it began with.
        changes: dict[str, Any] = {"keep_indentation": indents, "text_as_is": args.text_as_is or not self.is_new}
        args = replace(args, **changes, has_dataset="train_dataset" in self.settings.objects)
        keep_repeats = not record.trains or bool(record.plan.get("trains_on_repeats"))
        corpus = load_text_corpus(
            args, **hub, **given, skip=corpus_filter(hub["cache_dir"]), keep_repeats=keep_repeats
        )
        say(corpus.summary())
        return self.trained.leave_out(corpus)

    def transformed(self, texts: Split) -> Split:
        if self.transform is None:
            return texts
        if is_stream(texts) or texts not in self._transformed_tables:
            # A transform may draw random numbers.
            set_seed(self.seed)
            self._transformed_tables[texts] = transform_split(
                texts, self.transform, self.settings.corpus, self._transform_version
            )
        return self._transformed_tables[texts]

    def transformed_sample(self, documents: list[str]) -> list[str]:
        if self.transform is None:
            return documents
        set_seed(self.seed)
        return transform_documents(documents, self.transform)

    def sample(self, texts: Split, characters: int) -> Iterable[Any]:
        """Text to learn from. A stream is sampled first, since that reads ahead, and in several threads."""
        if self.transform is None or (texts is self.splits.train and not is_stream(texts)):
            return self.transformed(texts)
        return self.transformed_sample(sample_documents(texts, characters))


def _after_code(rows: np.ndarray, code: int) -> dict[str, np.ndarray]:
    return {"input_ids": np.insert(rows, 0, code, axis=1)}


class TransformingPacker(CorpusPacker):
    """
    Packs the text as the run's transform leaves it. A subclass says how the training text is streamed.

    If the sources have language `codes` of their own, each row gets that id before its `length` tokens.
    """

    def __init__(self, run: RunCorpus, encoder: DocumentEncoder, length: int, codes: Sequence[int] = ()) -> None:
        super().__init__(run.splits, encoder, length, run.settings.corpus, run.seed)
        self.run, self.codes = run, codes

    def code_of(self, texts: Split, split: str) -> list[int]:
        if not self.codes:
            return []
        sources = self.corpus.sources(split)
        found = [code for source, code in zip(sources, self.codes) if source.texts is texts]
        if not found or len(sources) != len(self.codes):
            raise ValueError(f"With a --src_lang for each source, each needs enough {split} text of its own.")
        return found[:1]

    def pack(self, texts: Split, split: str, limit: int | None) -> tuple[Any, PackingCounts]:
        code, (rows, counts) = self.code_of(texts, split), super().pack(texts, split, limit)
        if code and rows is not None:
            rows = rows.map(_after_code, fn_kwargs={"code": code[0]}, input_columns="input_ids", batched=True)
        return rows, counts

    def prepare(self, texts: Split) -> Split:
        return self.run.transformed(texts)

    def count_tokens(self, documents: list[str]) -> int:
        return super().count_tokens(self.run.transformed_sample(documents))
