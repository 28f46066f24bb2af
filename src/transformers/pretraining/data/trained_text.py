"""
Keeps the text that a model was trained on out of what it is scored on, in a resume, a later score or further training.

A run lists the documents of a table in its folder. A stream is never read whole, so there the proof is that the same
rule held the text out, or else a reading of its files, if they are small.
"""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ...data.corpus.arguments import CorpusArguments
from ...data.corpus.document_set import DocumentSet
from ...data.corpus.files import find_files
from ...data.corpus.loading import load_text_corpus
from ...data.corpus.overlap import SCORED_STREAM_CHARACTERS, documents_of
from ...data.corpus.sources import Split, is_empty, is_stream
from ...data.corpus.text_corpus import TextCorpus
from ..console import warn
from ..folder.names import WORK_NAME, corpus_filter
from ..folder.record import RunRecord
from ..folder.run_folder import RunFolder
from ..folder.start import TRAINING_TEXT, VALIDATION_TEXT, EarlierRun
from ..settings.digests import digest
from ..settings.flags import declared_defaults, part_of


_HASHES_NAME = "hashes.npy"
_READ_BYTES = 2**28
# What decides which documents come of the same files, and on which side they fall.
_READING = ("text_column_name", "encoding", "document", "file_format", "header_row", "quoted_cells")
_SPLITTING = ("validation_split_percentage", "hold_out", "streaming", "trains_on_repeats")


def _flag(record: RunRecord, name: str) -> Any:
    return record.plan.get(name, declared_defaults().get(name))


def _text_key(record: RunRecord, names: tuple[str, ...]) -> str:
    given = [name for name in names if name in record.objects or record.plan.get(name)]
    texts = [(name, record.contents.get(name) or record.plan.get(name), record.objects.get(name)) for name in given]
    return digest(texts, [_flag(record, name) for name in (*_READING, "dataset_config_name", "demonstration")])


def _list_name(record: RunRecord) -> str:
    """It is the same for two runs that have the same training documents."""
    sources = [bool(each) for each in _flag(record, "source_weights") or _flag(record, "train_file") or ()]
    split = [_flag(record, name) for name in _SPLITTING]
    return f"trained-{digest(_text_key(record, TRAINING_TEXT + VALIDATION_TEXT), split, sources)}"


def _names_validation(record: RunRecord) -> bool:
    return any(name in record.objects or record.plan.get(name) for name in VALIDATION_TEXT)


def _trained_splits(corpus: TextCorpus) -> list[Split]:
    """A source with a weight of 0 is only evaluated on."""
    if weights := corpus.args.source_weights:
        return [source.texts for source, weight in zip(corpus.sources("train"), weights) if weight]
    return [corpus.train]


def _listed(splits: list[Split]) -> DocumentSet:
    return DocumentSet.of(document for texts in splits for document in documents_of(texts))


class TrainedText:
    """
    Attributes:
        lists (`dict`): The lists, by name, of trained documents that may be among those to be scored.
        names (`list`): Those of all its lists, for the run's record.
    """

    def __init__(self, record: RunRecord, origin: EarlierRun | None, folder: RunFolder, cache_dir: str | None) -> None:
        self.record, self.origin, self.folder, self.cache_dir = record, origin, folder, cache_dir
        self.lists: dict[str, DocumentSet] = {}
        self.names: list[str] = []

    def leave_out(self, corpus: TextCorpus) -> TextCorpus:
        """`corpus` without trained text in its validation and test splits. It also lists the run's own training text."""
        record, own = self.record, _list_name(self.record)
        is_listed = record.trains and not is_stream(corpus.train)
        if is_listed:
            self._keep(own, partial(_listed, _trained_splits(corpus)))
        if self.origin:
            self._gather(self.origin, corpus)
        self.names = sorted(self.lists)
        if is_listed and not record.plan.get("trains_on_repeats"):
            del self.lists[own]
        for documents in self.lists.values():
            for split in corpus.scored_splits:
                corpus = corpus.without(split, documents, f"that the model was trained on, from the {split} split")
        if self.lists and is_empty(corpus.validation):
            raise ValueError(
                f"The model was trained on all of the validation text of {corpus.name}, so a score on it would mean "
                "nothing. Name text that it has not seen in --validation_file, such as its own run's."
            )
        return corpus

    def _keep(self, name: str, make: Callable[[], DocumentSet]) -> None:
        """A run that trains keeps the list in its folder, for the scores to come."""
        if not self.record.trains:
            self.lists[name] = make()
            return
        kept = self.folder.prepared(name, lambda draft: np.save(draft / _HASHES_NAME, make().hashes), lasts=True)
        self.lists[name] = _load(kept)

    def _gather(self, origin: EarlierRun, corpus: TextCorpus) -> None:
        earlier, latest = origin.record, _list_name(origin.record)
        # The record may be a checkpoint's, and in `_earlier`.
        folders = [folder / WORK_NAME for folder in (self.folder.path, origin.home, *origin.home.parents[:3])]
        for name in earlier.trained_text:
            if found := next((each / name for each in folders if (each / name / _HASHES_NAME).is_file()), None):
                self._keep(name, partial(_load, found))
            elif name != latest:
                warn(f"{origin.home} has no {WORK_NAME}/{name}, so scores cannot be checked against its earlier text.")
        self._require_same_documents(origin, corpus)
        is_spared = self._was_spared(earlier, corpus)
        # A run that moves on to other text is the last to know where this text is.
        is_moving_on = self.record.trains and latest != _list_name(self.record)
        if latest in self.lists or (is_spared and not is_moving_on):
            return
        if splits := self._read_again(origin):
            return self._keep(latest, partial(_listed, splits))
        if is_spared:
            return
        is_same_text = _text_key(earlier, TRAINING_TEXT) == _text_key(self.record, TRAINING_TEXT)
        is_refused = origin.is_resumed or (is_same_text and corpus.held_out_percentage)
        if is_refused and not self._has_same_validation(earlier, corpus):
            raise ValueError(
                f"The model in {origin.home} may have been trained on this validation text, and its corpus is too large "
                "or too far away to check. Keep that run's --validation_file, --validation_split_percentage, "
                "--hold_out and --streaming."
            )
        warn(
            f"The corpus of {origin.home} is too large or too far away to check that the validation text is not in it."
        )

    def _require_same_documents(self, origin: EarlierRun, corpus: TextCorpus) -> None:
        """The same files, cut or decoded in another way, would give documents that no list has."""
        earlier, files = origin.record, self.record.contents.get("train_file")
        if corpus.held_out_percentage and files and files == earlier.contents.get("train_file"):
            for name in ("document", "file_format", "encoding"):
                if (before := _flag(earlier, name)) != _flag(self.record, name):
                    raise ValueError(
                        f"The model in {origin.home} was trained on these files {f'with --{name} {before}' if before else f'without --{name}'}. "
                        "Read them alike, or name other text in --validation_file."
                    )

    def _has_same_validation(self, earlier: RunRecord, corpus: TextCorpus) -> bool:
        if corpus.held_out_percentage:
            return _list_name(earlier) == _list_name(self.record)
        names = VALIDATION_TEXT if _names_validation(self.record) else TRAINING_TEXT + VALIDATION_TEXT
        return _text_key(earlier, names) == _text_key(self.record, names)

    def _was_spared(self, earlier: RunRecord, corpus: TextCorpus) -> bool:
        """Whether the rule that gives the validation text now kept it out of that run's training."""
        if not corpus.held_out_percentage:
            # A stream spared only the start of long validation data.
            is_longer = not is_stream(corpus.validation) and corpus.validation.data.nbytes > SCORED_STREAM_CHARACTERS
            has_gaps = earlier.plan.get("trains_on_repeats") or (_flag(earlier, "streaming") and is_longer)
            return not has_gaps and self._has_same_validation(earlier, corpus)
        # In a stream, a document's hash alone decides.
        is_hashed = _flag(earlier, "streaming") and is_stream(corpus.train) and not _names_validation(earlier)
        is_within = corpus.held_out_percentage <= _flag(earlier, "validation_split_percentage")
        return bool(is_hashed and is_within) or self._has_same_validation(earlier, corpus)

    def _read_again(self, origin: EarlierRun) -> list[Split] | None:
        """The documents that the run could train on, if they are in local files that are quick to read."""
        flags, skip = origin.record.plan | origin.paths, corpus_filter(self.cache_dir)
        try:
            args = part_of(flags | {"overwrite_cache": False, "text_as_is": True}, CorpusArguments)
            paths = args.train_file or [str(args.dataset_name)]
            files = {file.path for file in find_files(paths, "train", skip, whole=args.takes_any_suffix)}
            if sum(map(os.path.getsize, files)) > _READ_BYTES:
                return None
            corpus = load_text_corpus(args, self.cache_dir, skip=skip, keep_repeats=True)
        except (OSError, ValueError):
            return None
        # Beside an `eval_dataset`, the run held nothing out.
        return _trained_splits(corpus) + ([corpus.validation] if "eval_dataset" in origin.record.objects else [])


def _load(folder: Path) -> DocumentSet:
    return DocumentSet(np.asarray(np.load(folder / _HASHES_NAME, mmap_mode="r")))
