"""A run's corpus, as its transform leaves it."""

from collections.abc import Iterable
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

from ...data.corpus.loading import load_text_corpus
from ...data.corpus.packing import CorpusPacker
from ...data.corpus.sampling import sample_documents
from ...data.corpus.sources import Split, is_stream
from ...data.corpus.text_corpus import TextCorpus
from ...data.corpus.tokenizing import DocumentEncoder
from ...data.corpus.transforms import transform_documents, transform_split
from ...trainer_utils import set_seed
from ..console import say
from ..folder.migrations import shuffle_seed
from ..folder.names import corpus_filter
from ..job import Job
from ..settings.digests import digest
from ..settings.plan import Settings
from .trained_text import TrainedText


_TEXT_INPUTS = ("train_file", "validation_file", "dataset_name", "train_dataset", "eval_dataset", "transform")


class RunCorpus:
    """
    The corpus is read when it is first needed.

    Attributes:
        key (`str`): Changes with all that the documents depend on, to name what is made from them.
    """

    def __init__(self, job: Job, settings: Settings) -> None:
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
        if (name := settings.corpus.dataset_name) and job.folder.path.is_relative_to(Path(name).resolve()):
            raise ValueError(
                f"--dataset_name {name} would take in what the run writes. Use an --output_dir outside it."
            )

    @cached_property
    def splits(self) -> TextCorpus:
        """Before the transform."""
        args, hub, record = self.settings.corpus, self.settings.model.hub, self.job.start.record
        given = {"train_dataset": self.job.inputs.train_dataset, "eval_dataset": self.job.inputs.eval_dataset}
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


class TransformingPacker(CorpusPacker):
    """Packs the text as the run's transform leaves it. A subclass says how the training text is streamed."""

    def __init__(self, run: RunCorpus, encoder: DocumentEncoder, length: int) -> None:
        super().__init__(run.splits, encoder, length, run.settings.corpus, run.seed)
        self.run = run

    def prepare(self, texts: Split) -> Split:
        return self.run.transformed(texts)

    def count_tokens(self, documents: list[str]) -> int:
        return super().count_tokens(self.run.transformed_sample(documents))
