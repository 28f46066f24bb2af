"""A corpus's splits, each with its sources."""

from dataclasses import dataclass, field, replace

import numpy as np

from .arguments import CorpusArguments
from .document_set import DocumentSet
from .overlap import scored_part, without_documents
from .sources import Source, Split, is_empty, is_stream, join_sources


# A split's documents, and the sources that they are made of.
SplitWithSources = tuple[Split, list[Source]]


@dataclass
class TextCorpus:
    """
    Documents in a single column, `text`. Each split is a `datasets.Dataset`, or an `IterableDataset` when streamed.

    Args:
        train (`Dataset` or `IterableDataset`):
            The documents to train on.
        validation (`Dataset` or `IterableDataset`):
            The documents to evaluate on.
        test (`Dataset` or `IterableDataset`, *optional*):
            The dataset's test split, if it has one.
        name (`str`, *optional*, defaults to `"the corpus"`):
            What to call the corpus in messages.
        args ([`CorpusArguments`], *optional*, defaults to `<factory>`):
            What it was loaded with, which says how its sources are mixed.
        parts (`dict`, *optional*, defaults to `<factory>`):
            What [`~TextCorpus.sources`] goes by.
        held_out_percentage (`float`, *optional*, defaults to 0):
            How much of the training files' text has been made `validation`.
    """

    train: Split
    validation: Split
    test: "Split | None" = None
    name: str = "the corpus"
    args: CorpusArguments = field(default_factory=CorpusArguments, repr=False)
    parts: dict[str, SplitWithSources] = field(default_factory=dict, repr=False)
    held_out_percentage: float = 0

    def sources(self, split: str) -> list[Source]:
        """The sources of `split`, each with its `name` and its `texts`. A split that was replaced is one source."""
        whole, sources = self.parts.get(split, (None, []))
        if whole is getattr(self, split):
            return sources
        if split == "train" and self.args.is_mixture:
            raise ValueError("A mixture is made from `sources('train')`, so change their `texts` and not `train`.")
        return [Source(self.name, getattr(self, split))]

    def without(self, split: str, unwanted: DocumentSet, why: str) -> "TextCorpus":
        """A copy whose `split` lacks the `unwanted` documents. It says how many those are, and `why`."""
        args, sources = self.args, self.sources(split)
        is_cut = split != "test" and self.held_out_percentage and (args.hold_out == "head" or is_stream(self.train))
        if not is_cut:
            return self.with_sources(split, [without_documents(each, unwanted, why, args) for each in sources])
        # The split is not simply the sum of its sources.
        texts = without_documents(Source(self.name, getattr(self, split)), unwanted, why, args).texts
        if is_stream(texts) and (split == "train" or args.hold_out != "head"):
            sources = [without_documents(each, unwanted, why, args) for each in sources]
        elif split != "train":
            sources = [Source(self.name, texts)]
        return replace(self, **{split: texts}, parts=self.parts | {split: (texts, sources)})

    def with_sources(self, split: str, sources: list[Source]) -> "TextCorpus":
        if all(new.texts is old.texts for new, old in zip(sources, self.sources(split))):
            return self
        texts = join_sources(sources)
        return replace(self, **{split: texts}, parts=self.parts | {split: (texts, sources)})

    @property
    def scored_splits(self) -> list[str]:
        return ["validation"] if self.test is None else ["validation", "test"]

    def summary(self) -> str:
        """Each source's field, size and first words."""
        return "\n".join(["The training text:", *(f"  {source.summary()}" for source in self.sources("train"))])


def with_splits_apart(corpus: TextCorpus, keep_repeats: bool) -> TextCorpus:
    """`corpus` with an end to its validation and test data, and unless `keep_repeats` with none of that in `train`."""
    args = corpus.args
    scored: list[np.ndarray] = []
    # The hash that holds out a document holds out its copies too.
    is_hashed = corpus.held_out_percentage and (args.hold_out == "spread" or is_stream(corpus.train))
    for split in corpus.scored_splits[1 if is_hashed else 0 :]:
        sources, documents = zip(*map(scored_part, corpus.sources(split)))
        corpus, scored = corpus.with_sources(split, list(sources)), [*scored, *(each.hashes for each in documents)]
    if keep_repeats or not scored:
        return corpus
    unwanted, why = DocumentSet(np.unique(np.concatenate(scored))), "that the validation or test data has too"
    rest = corpus.without("train", unwanted, why)
    if is_empty(rest.train):
        raise ValueError(
            f"All of {corpus.name} is also in its validation or test data, so nothing is left to train on. Evaluate on "
            "other text, or leave out --validation_file to hold some out."
        )
    return rest
