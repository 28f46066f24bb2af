"""Tokenize a corpus and pack it into sequences of one length."""

from dataclasses import dataclass, field
from typing import Any

from ...tokenization_utils_base import PreTrainedTokenizerBase
from ...utils import is_datasets_available, logging, requires_backends
from .arguments import DEFAULT_STREAMED_EVAL_SAMPLES, CorpusArguments
from .mixing import SourceShare, apportion, estimate_tokens, mix_streams, mix_tables, shares_of
from .rows import (
    SEQUENCES_PER_STREAMED_BATCH,
    PackingCounts,
    pack_split,
    pack_stream,
    require_a_sequence,
    shuffle_stream,
)
from .sources import Source, Split, is_stream
from .text_corpus import TextCorpus
from .tokenizing import DocumentEncoder


if is_datasets_available():
    import datasets

logger = logging.get_logger(__name__)


@dataclass
class PackedCorpus:
    """
    Splits whose rows are `{"input_ids": array}` with exactly `length` ids.

    Args:
        train (`Dataset` or `IterableDataset`):
            The sequences to train on. A stream is already shuffled.
        validation (`Dataset`):
            The sequences to evaluate on, finite even if the corpus is streamed.
        test (`Dataset` or `None`):
            The test sequences, if the corpus has a test split that fills at least one.
        length (`int`):
            Tokens in each sequence.
        counts (`dict[str, PackingCounts]`, *optional*, defaults to `<factory>`):
            The counts by split. A streamed train split has none, since it has not been read yet.
        shares (`list[SourceShare]`, *optional*, defaults to `<factory>`):
            The `name`, the `tokens` and the `share` of each training source, if there are several.
        validation_rows (`dict[str, int]`, *optional*, defaults to `<factory>`):
            How many rows of `validation` each source has, in their order, if there are several.
    """

    train: Split
    validation: "datasets.Dataset"
    test: "datasets.Dataset | None"
    length: int
    counts: dict[str, PackingCounts] = field(default_factory=dict)
    shares: list[SourceShare] = field(default_factory=list)
    validation_rows: dict[str, int] = field(default_factory=dict)

    def summary(self) -> str:
        lines = [f"Packed into sequences of {self.length} tokens:"]
        if isinstance(self.train, datasets.IterableDataset):
            lines.append(
                f"  train: streamed; less than one sequence is dropped for every {SEQUENCES_PER_STREAMED_BATCH} or so"
            )
        return "\n".join(lines + [f"  {split}: {counts}" for split, counts in self.counts.items()])

    def __str__(self) -> str:
        return self.summary()


def pack_corpus(
    corpus: TextCorpus,
    tokenizer: PreTrainedTokenizerBase,
    length: int,
    args: CorpusArguments | None = None,
    seed: int = 42,
) -> PackedCorpus:
    """
    Tokenize the documents, end each with EOS, and cut the result into sequences of `length` tokens, without padding.

    A sentinel, `</s>` or `<pad>` that is spelled out in the text is tokenized as ordinary characters. `<unk>` and the
    tokens that you have added keep their meaning.

    Args:
        corpus ([`TextCorpus`]):
            The documents.
        tokenizer ([`PreTrainedTokenizerBase`]):
            The tokenizer, which is left unchanged.
        length (`int`):
            Tokens in each sequence.
        args ([`CorpusArguments`], *optional*):
            Limits on samples, and settings for the cache, workers and shuffling.
        seed (`int`, *optional*, defaults to 42):
            Seeds the shuffling and the mixing of a stream. It must be the same on every rank.

    Returns:
        [`PackedCorpus`]: The sequences, and counts of the tokens kept and dropped.
    """
    requires_backends(pack_corpus, ["datasets"])
    if length < 1:
        raise ValueError(f"`length` must be at least 1, not {length}.")
    packer = CorpusPacker(corpus, DocumentEncoder(tokenizer), length, args or CorpusArguments(), seed)
    return packer.result(packer.train(), packer.validation(), packer.test())


class CorpusPacker:
    """Packs the splits one by one, and keeps the counts. A subclass may change the text on its way."""

    # Whether a limit on a stream's rows takes its first.
    streams_from_the_start = True

    def __init__(
        self, corpus: TextCorpus, encoder: DocumentEncoder, length: int, args: CorpusArguments, seed: int
    ) -> None:
        self.corpus, self.encoder, self.length, self.args, self.seed = corpus, encoder, length, args, seed
        self.mixture = args if args.is_mixture else corpus.args
        self.counts: dict[str, PackingCounts] = {}
        self.shares: list[SourceShare] = []
        self.validation_rows: dict[str, int] = {}

    def prepare(self, texts: Split) -> Split:
        return texts

    def count_tokens(self, documents: list[str]) -> int:
        return len(self.encoder(documents))

    def result(self, train: Any, validation: Any, test: Any) -> PackedCorpus:
        return PackedCorpus(train, validation, test, self.length, self.counts, self.shares, self.validation_rows)

    def pack(self, texts: Split, split: str, limit: int | None) -> tuple[Any, PackingCounts]:
        return pack_split(self.prepare(texts), split, self.encoder, self.length, limit, self.args)

    def _pack_whole(self, texts: Split, split: str, limit: int | None, name: str) -> Any:
        rows, counts = self.pack(texts, split, limit)
        require_a_sequence(counts.kept_tokens + counts.dropped_tokens, self.length, split, name)
        self.counts[split] = self.counts[split] + counts if split in self.counts else counts
        return rows

    def _set_shares(self, sources: list[Source], tokens: list[float]) -> None:
        shares = shares_of(tokens, self.mixture)
        self.shares = [SourceShare(source.name, *figures) for source, *figures in zip(sources, tokens, shares)]

    def train(self) -> Split:
        sources, limit = self.corpus.sources("train"), self.args.max_train_samples
        is_streamed, is_mixture = is_stream(self.corpus.train), self.mixture.is_mixture
        if is_mixture and len(sources) != len(self.mixture.train_file or ()):
            raise ValueError("The shares are for another --train_file than the corpus was loaded from.")
        if is_mixture and not is_streamed and limit is None:
            weights = self.mixture.source_weights or [1] * len(sources)
            tables = [self._pack_whole(s.texts, "train", None, s.name) if w else () for s, w in zip(sources, weights)]
            self._set_shares(sources, [len(table) * self.length for table in tables])
            return mix_tables(list(filter(len, tables)), [each.share for each in self.shares if each.share], None)
        takes_the_start = limit is not None and (self.streams_from_the_start or not is_streamed)
        if len(sources) > 1 and takes_the_start and not is_mixture:
            logger.warning(
                "--max_train_samples takes the start of the corpus. To take from each source, pass --sampling_alpha 1."
            )
        elif len(sources) > 1:
            self._set_shares(sources, [estimate_tokens(source, self.count_tokens) for source in sources])
        if not is_mixture:
            whole = self.corpus.train
            return self.stream(whole) if is_streamed else self._pack_whole(whole, "train", limit, self.corpus.name)

        limits: list[Any] = apportion([each.share for each in self.shares], limit) if limit else [None] * len(sources)
        used = [
            (source, each, rows)
            for source, each, rows in zip(sources, self.shares, limits)
            if each.share and rows != 0
        ]
        if is_streamed:
            mixed = self.mixed_stream(used)
        else:
            tables = [self._pack_whole(source.texts, "train", rows, source.name) for source, _, rows in used]
            mixed = mix_tables(tables, [rows / (limit or 1) for _, _, rows in used], limit)
        for _, each, rows in used:
            each.tokens = each.tokens if rows is None else min(each.tokens, rows * self.length)
        return mixed

    def stream(self, texts: Split) -> Any:
        rows = pack_stream(texts, self.encoder, self.length, self.args.max_train_samples, self.corpus.name)
        return shuffle_stream(rows, self.args, self.seed)

    def mixed_stream(self, used: list[tuple[Source, SourceShare, int | None]]) -> Any:
        """Of sources, each with its share and its limit on rows."""
        streams = []
        for source, each, limit in used:
            rows = pack_stream(source.texts, self.encoder, self.length, limit, source.name)
            streams.append(shuffle_stream(rows, self.args, self.seed, each.share, each.tokens / self.length))
        return mix_streams(streams, [each.share for _, each, _ in used], self.seed)

    def validation(self) -> Any:
        """Each source has rows of its own, and an equal part of any limit."""
        sources, limit = self.corpus.sources("validation"), self.args.max_eval_samples
        if limit is None and is_stream(self.corpus.validation):
            limit = DEFAULT_STREAMED_EVAL_SAMPLES
        tables: dict[str, Any] = {}
        counts = PackingCounts(0, 0, 0, False)
        if len(sources) > 1 and (self.corpus.args.hold_out != "head" or self.mixture.is_mixture):
            limits: list[Any] = apportion([1 / len(sources)] * len(sources), limit) if limit else [None] * len(sources)
            for source, most in zip(sources, limits):
                if most != 0:
                    rows, counted = self.pack(source.texts, "validation", most)
                    tables |= {source.name: rows} if rows else {}
                    counts += counted
            if lacking := [source.name for source in sources if source.name not in tables]:
                logger.warning(
                    f"There will be no results for {', '.join(lacking)} alone, for want of a whole validation "
                    "sequence. Raise --validation_split_percentage or --max_eval_samples, or pass more text."
                )
        if not tables:
            return self._pack_whole(self.corpus.validation, "validation", limit, self.corpus.name)
        self.counts["validation"], self.validation_rows = counts, {name: len(rows) for name, rows in tables.items()}
        return datasets.concatenate_datasets(list(tables.values()))

    def test(self) -> Any:
        if self.corpus.test is None:
            return None
        rows, self.counts["test"] = self.pack(self.corpus.test, "test", self.args.max_eval_samples)
        return rows
