"""Takes the text of a run from its corpus to a tokenizer and rows of token ids."""

import json
import shutil
from collections.abc import Iterable
from dataclasses import asdict
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from ..data.bart_tokenizer_training import train_bart_tokenizer
from ..data.corpus.arguments import DEFAULT_SHUFFLE_BUFFER_SIZE
from ..data.corpus.hold_out import HoldOut
from ..data.corpus.loading import load_text_corpus
from ..data.corpus.mixing import SourceShare, sample_corpus
from ..data.corpus.packing import CorpusPacker, PackedCorpus
from ..data.corpus.rows import probe_stream
from ..data.corpus.sampling import sample_documents
from ..data.corpus.sources import Source, Split, is_stream
from ..data.corpus.text_corpus import TextCorpus
from ..data.corpus.tokenizing import DocumentEncoder
from ..data.corpus.transforms import Transform, transform_documents, transform_split
from ..data.t5_tokenizer_training import CHARACTERS_PER_ID, MAX_CHARACTERS, train_t5_tokenizer
from ..data.tokenizer_fit import measure_tokenizer_fit
from ..models.auto.tokenization_auto import AutoTokenizer
from ..tokenization_utils_base import PreTrainedTokenizerBase
from ..trainer_utils import set_seed
from .objectives.catalog import prefix_tokens
from .order.batch_size import lanes_for
from .order.lanes import LaneRows, LaneSource
from .order.shards import FileShards, StreamShards
from .outputs import WORK_NAME
from .own_code import digest
from .plan import Plan
from .record import RunRecord
from .report import say
from .request import Request, corpus_filter
from .resolving import Origin
from .run_folder import RunFolder
from .trained_text import TrainedText
from .transformed_stream import TransformedStream, mixed_passages, shuffled_passages


_FIT_CHARACTERS = 100_000
_TEXT_SOURCES = ("train_file", "validation_file", "dataset_name", "train_dataset", "eval_dataset", "transform")


class RunText:
    """Each stage is done when it is first needed, and what is slow to do again is kept in the run's folder."""

    def __init__(
        self, plan: Plan, request: Request, record: RunRecord, folder: RunFolder, origin: Origin | None
    ) -> None:
        self.plan, self.request, self.folder = plan, request, folder
        self.transform = request.code("transform", asdict(plan.run))
        self._transform_version = digest(record.contents.get("transform"), record.exact_contents.get("transform"))
        self._trained = TrainedText(record, origin, folder, plan.model.cache_dir)
        self._keeps_repeats = not record.trains or bool(record.plan.get("trains_on_repeats"))
        self.lanes = record.plan.get("lanes") or plan.run.stream_lanes
        self._transformed_tables: dict[Split, Split] = {}
        args = plan.training
        self.seed = args.seed if args.data_seed is None else args.data_seed
        if args.data_seed == 0:
            self.seed = record.plan.get("shuffle_seed", 0)
        known = (record.contents, record.exact_contents, record.objects)
        sources = [each.get(name) for name in _TEXT_SOURCES for each in known]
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
        corpus = load_text_corpus(
            self.plan.corpus,
            model.cache_dir,
            model.token,
            request.train_dataset,
            request.eval_dataset,
            skip,
            self._keeps_repeats,
        )
        say(corpus.summary())
        return self._trained.leave_out(corpus)

    def transformed(self, texts: Split) -> Split:
        if self.transform is None:
            return texts
        if is_stream(texts) or texts not in self._transformed_tables:
            # A transform may draw random numbers.
            set_seed(self.seed)
            self._transformed_tables[texts] = transform_split(
                texts, self.transform, self.plan.corpus, self._transform_version
            )
        return self._transformed_tables[texts]

    def transformed_sample(self, documents: list[str]) -> list[str]:
        if self.transform is None:
            return documents
        set_seed(self.seed)
        return transform_documents(documents, self.transform)

    def _sample(self, texts: Split, characters: int) -> Iterable[Any]:
        """Text to learn from. A stream is sampled first, since that reads ahead, and in several threads."""
        if self.transform is None or (texts is self.corpus.train and not is_stream(texts)):
            return self.transformed(texts)
        return self.transformed_sample(sample_documents(texts, characters))

    def train_tokenizer(self, vocab_size: int) -> PreTrainedTokenizerBase:
        flags = self.plan.model
        own, is_barts = flags.special_tokens or [], self.plan.objective.objective == "bart"
        tokens = own + [each for each in prefix_tokens(asdict(self.plan.objective)) if each not in own]
        # BART's is always lossless.
        options: dict[str, Any] = {} if is_barts else {"lossless": flags.lossless_tokenizer}
        options["special_tokens"] = tokens or ()

        def write(folder: Path) -> None:
            corpus = self.corpus
            say(f"Training a tokenizer of {vocab_size:,} pieces on {corpus.name}.")
            texts = (
                self.transformed_sample(sample_corpus(corpus, MAX_CHARACTERS, CHARACTERS_PER_ID * vocab_size))
                if corpus.args.is_mixture
                else self._sample(corpus.train, MAX_CHARACTERS)
            )
            (train_bart_tokenizer if is_barts else train_t5_tokenizer)(texts, vocab_size, **options).save_pretrained(
                folder
            )

        name = f"tokenizer-{digest(self._key, vocab_size, options)}"
        return AutoTokenizer.from_pretrained(self.folder.prepared(name, write))

    def report_fit(self, tokenizer: PreTrainedTokenizerBase, model_vocab_size: int | None, trains: bool) -> None:
        split = "train" if trains else "validation"
        sources = self.corpus.sources(split)
        named = {each.name: each.texts for each in sources} if len(sources) > 1 else {"": getattr(self.corpus, split)}
        for name, texts in named.items():
            sample = self._sample(texts, _FIT_CHARACTERS)
            # One source among several may have no text, or none that the transform keeps.
            if len(named) == 1 or sample_documents(sample, 1):
                say(
                    measure_tokenizer_fit(tokenizer, sample, model_vocab_size, name=name or "the corpus").summary(name)
                )
                model_vocab_size = None

    def pack(self, tokenizer: PreTrainedTokenizerBase, length: int, trains: bool) -> PackedCorpus:
        """The splits that are needed. The others are `None`."""
        packer = (_LanePacker if self.plan.run.data_order == "portable" else _RunPacker)(
            self, DocumentEncoder(tokenizer), length
        )

        def write_validation(folder: Path) -> None:
            # A run that branches off another has the same rows.
            other = Path(self.plan.training.resume_from_checkpoint or folder).with_name(WORK_NAME) / folder.name
            if other.exists():
                shutil.copytree(other, folder, dirs_exist_ok=True)
                return
            np.save(folder / "rows.npy", np.stack([row["input_ids"] for row in packer.validation()]))
            (folder / "sources.json").write_text(json.dumps(packer.validation_rows), encoding="utf-8")

        train = packer.train() if trains else None
        if self.plan.training.do_train and is_stream(self.corpus.validation):
            key = digest(self._key, length, sorted(tokenizer.get_vocab().items()), sorted(self._trained.lists))
            folder = self.folder.prepared(f"validation-{key}", write_validation, lasts=True)
            validation = list(np.load(folder / "rows.npy"))
            packer.validation_rows = json.loads((folder / "sources.json").read_bytes())
        else:
            validation = packer.validation()
        return packer.result(train, validation, packer.test() if self.plan.training.do_predict else None)


class _RunPacker(CorpusPacker):
    """Packs the text as the run's transform leaves it."""

    def __init__(self, text: RunText, encoder: DocumentEncoder, length: int) -> None:
        super().__init__(text.corpus, encoder, length, text.plan.corpus, text.seed)
        self.text = text

    def prepare(self, texts: Split) -> Split:
        return self.text.transformed(texts)

    def count_tokens(self, documents: list[str]) -> int:
        return super().count_tokens(self.text.transformed_sample(documents))

    def _rows(self, passages: Any) -> TransformedStream:
        limit = self.args.max_train_samples
        return TransformedStream(passages, self.text.transform, self.encoder, self.length, limit, self.seed)

    def stream(self, texts: Split) -> Any:
        if self.text.transform is None:
            return super().stream(texts)
        return self._rows(shuffled_passages(texts, self.length, self.args, self.seed))

    def mixed_stream(self, used: list[tuple[Source, SourceShare, int | None]]) -> Any:
        if self.text.transform is None:
            return super().mixed_stream(used)
        return self._rows(mixed_passages([each[:2] for each in used], self.length, self.args, self.seed))


def _encode(encoder: DocumentEncoder, transform: Transform | None, documents: list[str]) -> np.ndarray:
    return encoder(documents if transform is None else transform_documents(documents, transform))


class _LanePacker(_RunPacker):
    """Streams the training text through lanes."""

    streams_from_the_start = False

    def _source(self, name: str, texts: Split, parts: list[Source], share: float, limit: int | None) -> LaneSource:
        if self.text.transform is None:
            probe_stream(texts, self.encoder, self.length, name)
        if blocks := [block for part in parts for block in part.blocks]:
            percentage = self.corpus.held_out_percentage
            return LaneSource(
                name, FileShards(name, blocks, HoldOut(percentage) if percentage else None), share, limit
            )
        return LaneSource(name, StreamShards(texts, self.seed), share, limit)

    def _lanes(self, sources: list[LaneSource]) -> LaneRows:
        plan, args = self.text.plan, self.args
        lanes = self.text.lanes or min(lanes_for(plan.step_rows), args.max_train_samples or plan.step_rows)
        encode = partial(_encode, self.encoder, self.text.transform)
        buffer = args.shuffle_buffer_size or DEFAULT_SHUFFLE_BUFFER_SIZE
        return LaneRows(sources, encode, self.length, lanes, buffer, self.seed)

    def stream(self, texts: Split) -> LaneRows:
        parts, limit = self.corpus.sources("train"), self.args.max_train_samples
        return self._lanes([self._source(self.corpus.name, texts, parts, 1.0, limit)])

    def mixed_stream(self, used: list[tuple[Source, SourceShare, int | None]]) -> LaneRows:
        return self._lanes(
            [self._source(part.name, part.texts, [part], each.share, limit) for part, each, limit in used]
        )
