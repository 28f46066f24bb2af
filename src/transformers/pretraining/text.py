"""Takes the text of a run from its corpus to a tokenizer and rows of token ids."""

import shutil
from collections.abc import Iterable
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ..data.corpus.packing import PackedCorpus, PackingCounts, pack_split
from ..data.corpus.sampling import sample_documents
from ..data.corpus.splits import Split, TextCorpus, is_stream, load_text_corpus
from ..data.corpus.tokenizing import DocumentEncoder
from ..data.corpus.transforms import transform_documents, transform_split
from ..data.t5_tokenizer_training import MAX_CHARACTERS, train_t5_tokenizer
from ..data.tokenizer_fit import measure_tokenizer_fit
from ..models.auto.tokenization_auto import AutoTokenizer
from ..tokenization_utils_base import PreTrainedTokenizerBase
from ..trainer_utils import set_seed
from .outputs import WORK_NAME
from .own_code import digest
from .plan import Plan
from .record import RunRecord
from .report import say
from .request import Request, corpus_filter
from .run_folder import RunFolder
from .transformed_stream import TransformedStream


_FIT_CHARACTERS = 100_000
_TEXT_SOURCES = ("train_file", "validation_file", "dataset_name", "train_dataset", "eval_dataset", "transform")


class RunText:
    """Each stage is done when it is first needed, and what is slow to do again is kept in the run's folder."""

    def __init__(self, plan: Plan, request: Request, record: RunRecord, folder: RunFolder) -> None:
        self.plan, self.request, self.folder = plan, request, folder
        self.transform = request.code("transform", asdict(plan.run))
        self._transform_version = record.contents.get("transform", "")
        args = plan.training
        self.seed = args.seed if args.data_seed is None else args.data_seed
        if args.data_seed == 0:
            self.seed = record.plan.get("shuffle_seed", 0)
        sources = [(record.contents.get(name), record.objects.get(name)) for name in _TEXT_SOURCES]
        flags = [record.plan.get(name) for name in (*asdict(plan.corpus), "transform")]
        self._key = digest(sources, flags, self.seed)
        if (name := plan.corpus.dataset_name) and folder.path.is_relative_to(Path(name).resolve()):
            raise ValueError(
                f"--dataset_name {name} would take in what the run writes. Use an --output_dir outside it."
            )

    @cached_property
    def corpus(self) -> TextCorpus:
        model, request = self.plan.model, self.request
        skip = corpus_filter(model.cache_dir)
        return load_text_corpus(
            self.plan.corpus, model.cache_dir, model.token, request.train_dataset, request.eval_dataset, skip
        )

    def _transformed(self, texts: Split) -> Split:
        if self.transform is None:
            return texts
        # A transform may draw random numbers.
        set_seed(self.seed)
        return transform_split(texts, self.transform, self.plan.corpus, self._transform_version)

    @cached_property
    def _train_texts(self) -> Split:
        return self._transformed(self.corpus.train)

    def _sample(self, characters: int) -> Iterable[Any]:
        """Training text to learn from. A stream is sampled first, since that reads ahead, and in several threads."""
        if self.transform is None or not is_stream(self.corpus.train):
            return self._train_texts
        documents = sample_documents(self.corpus.train, characters)
        set_seed(self.seed)
        return transform_documents(documents, self.transform)

    def train_tokenizer(self, vocab_size: int) -> PreTrainedTokenizerBase:
        def write(folder: Path) -> None:
            say(f"Training a tokenizer of {vocab_size:,} pieces on {self.corpus.name}.")
            train_t5_tokenizer(self._sample(MAX_CHARACTERS), vocab_size).save_pretrained(folder)

        return AutoTokenizer.from_pretrained(self.folder.prepared(f"tokenizer-{digest(self._key, vocab_size)}", write))

    def report_fit(self, tokenizer: PreTrainedTokenizerBase, model_vocab_size: int | None, trains: bool) -> None:
        texts = self._sample(_FIT_CHARACTERS) if trains else self._transformed(self.corpus.validation)
        say(measure_tokenizer_fit(tokenizer, texts, model_vocab_size).summary())

    def pack(self, tokenizer: PreTrainedTokenizerBase, length: int, trains: bool) -> PackedCorpus:
        """The splits that are needed. The others are `None`."""
        corpus, args, encoder = self.corpus, self.plan.corpus, DocumentEncoder(tokenizer)
        counts: dict[str, PackingCounts] = {}

        def pack(texts: Split, split: str) -> Any:
            rows, counted = pack_split(texts, split, encoder, length, args, self.seed, corpus.name)
            counts.update({split: counted} if counted else {})
            return rows

        def write_validation(folder: Path) -> None:
            # A run that branches off another has the same rows.
            other = Path(self.plan.training.resume_from_checkpoint or folder).with_name(WORK_NAME) / folder.name
            if other.exists():
                shutil.copy(other / "rows.npy", folder)
                return
            rows = pack(self._transformed(corpus.validation), "validation")
            np.save(folder / "rows.npy", np.stack([row["input_ids"] for row in rows]))

        train = test = None
        if trains and self.transform is not None and is_stream(corpus.train):
            train = TransformedStream(corpus.train, self.transform, encoder, length, args, self.seed)
        elif trains:
            train = pack(self._train_texts, "train")
        if self.plan.training.do_train and is_stream(corpus.validation):
            key = digest(self._key, length, sorted(tokenizer.get_vocab().items()))
            validation = list(
                np.load(self.folder.prepared(f"validation-{key}", write_validation, lasts=True) / "rows.npy")
            )
        else:
            validation = pack(self._transformed(corpus.validation), "validation")
        if self.plan.training.do_predict and corpus.test is not None:
            test = pack(self._transformed(corpus.test), "test")
        return PackedCorpus(train, validation, test, length, counts)
