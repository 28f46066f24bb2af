"""Load a pretraining corpus as train, validation and test splits of plain documents."""

import os
from dataclasses import replace
from typing import Any

from ...utils import is_datasets_available, logging, requires_backends
from .arguments import DEFAULT_VALIDATION_PERCENTAGE, CorpusArguments
from .demo import docstring_documents, language_reference_documents
from .files import PathFilter, is_saved_dataset, saved_splits
from .hold_out import HoldOut, split_head
from .loaded_datasets import TABLE_SHARDS, dataset_source
from .reading import CorpusFile
from .sources import Source, Split, find_sources, is_empty, is_stream, join_sources, load_sources
from .text_corpus import SplitWithSources, TextCorpus, with_splits_apart


if is_datasets_available():
    import datasets

logger = logging.get_logger(__name__)

_VALIDATION_NAMES = ("validation", "valid", "dev")
_WITHOUT_COLUMNS = {"text", "whole", "paragraphs", "wikiextractor", "leipzig"}


def load_text_corpus(
    args: CorpusArguments,
    cache_dir: str | None = None,
    token: str | bool | None = None,
    train_dataset: Any = None,
    eval_dataset: "Split | None" = None,
    skip: PathFilter | None = None,
    keep_repeats: bool = False,
) -> TextCorpus:
    """
    Load the corpus that `args` names, or Python's own language reference if it names none.

    The same text gives the same documents however it was saved: they are stripped, null and blank ones are left out,
    and those over 65,536 characters are cut between words. If there is no validation data, a hash of each document's
    text decides whether it is held out of training. A document of the validation or the test split is never in `train`.
    A source that is largely markup, numbers, URLs or wrapped lines is a `ValueError`, unless `text_as_is` is set.

    Args:
        args ([`CorpusArguments`]):
            The source, and how to read it.
        cache_dir (`str`, *optional*):
            Where to keep downloads and prepared text, instead of the cache of `datasets`.
        token (`str` or `bool`, *optional*):
            The Hub token, for a private dataset.
        train_dataset (`Dataset`, `IterableDataset`, or a dict of them by split, *optional*):
            The text to train on, if `args` names none.
        eval_dataset (`Dataset` or `IterableDataset`, *optional*):
            The text to evaluate on, if `args` names none.
        skip (`Callable[[str], bool]`, *optional*):
            Says of a file's or a folder's absolute path that it is no part of the corpus.
        keep_repeats (`bool`, *optional*, defaults to `False`):
            Whether `train` keeps the documents that the validation or the test data has too.

    Returns:
        [`TextCorpus`]: The splits.
    """
    requires_backends(load_text_corpus, ["datasets"])
    paths = args.train_file
    if args.dataset_name and (saved_splits(args.dataset_name) or is_saved_dataset(args.dataset_name)):
        if args.dataset_config_name:
            raise ValueError(f"{args.dataset_name} was written by `save_to_disk`, so drop --dataset_config_name.")
        paths = [args.dataset_name]

    files = _find_split_files(paths, args, skip)
    sources = {split: load_sources(files[split], args, cache_dir) for split in files}
    if eval_dataset is not None:
        sources["validation"] = [dataset_source(eval_dataset, args, "`eval_dataset`")]
    if train_dataset is not None:
        name = "the dataset that was passed in"
        given = train_dataset if isinstance(train_dataset, dict) else {"train": train_dataset}
        sources.update(_keep_splits(given, args, "`train_dataset`", with_validation="validation" not in sources))
    elif paths:
        name = ", ".join(paths[:3]) + (f" and {len(paths) - 3} more" if len(paths) > 3 else "")
    elif args.dataset_name:
        name = args.dataset_name + (f" ({args.dataset_config_name})" if args.dataset_config_name else "")
        sources.update(_load_named_dataset(args, cache_dir, token, with_validation="validation" not in sources))
    else:
        if args.demonstration == "docstrings":
            name, documents = "the documentation of Python and its installed libraries", list(docstring_documents())
        else:
            name, documents = "Python's language reference (pydoc_data.topics)", language_reference_documents()
        demo = datasets.Dataset.from_dict({"text": documents})
        texts = demo.to_iterable_dataset(num_shards=TABLE_SHARDS) if args.streaming else demo
        sources["train"] = [Source(name, texts, field="paragraphs")]

    empty = [source.name for source in sources["train"] if is_empty(source.texts)]
    if len(empty) == len(sources["train"]):
        raise ValueError(
            f"There is no text in {name}. Training and validation each need enough to fill one sequence: about as "
            "many words as the sequence has tokens."
        )
    if empty and args.is_mixture:
        raise ValueError(f"The source {empty[0]} has no text that is its own alone, so it can have no share. Drop it.")
    # A stream keeps even its blank shards, since their number decides the order of the others.
    sources["train"] = [source for source in sources["train"] if source.name not in empty or args.streaming]
    held_out = 0 if "validation" in sources else args.validation_split_percentage
    if "validation" in sources:
        parts = {}
        if args.validation_split_percentage != DEFAULT_VALIDATION_PERCENTAGE:
            logger.warning(f"--validation_split_percentage is not used, since {name} comes with validation data.")
    else:
        parts = _hold_out(sources.pop("train"), args, name, keep_repeats)
    parts |= {split: (join_sources(each), each) for split, each in sources.items()}
    splits = {split: texts for split, (texts, _) in parts.items()}
    corpus = TextCorpus(splits["train"], splits["validation"], splits.get("test"), name, args, parts, held_out)
    return with_splits_apart(corpus, keep_repeats)


def _find_split_files(
    paths: list[str] | None, args: CorpusArguments, skip: PathFilter | None
) -> dict[str, dict[str, list[CorpusFile]]]:
    """The files by split and by source."""
    files = {}
    if paths:
        files["train"] = find_sources(paths, "train", args, skip)
        for split, names in (("validation", _VALIDATION_NAMES), ("test", ("test",))):
            folders = [os.path.join(path, name) for path in paths for name in saved_splits(path) if name in names]
            if folders:
                files[split] = find_sources(folders, split, args, None)
    if args.validation_file:
        files["validation"] = find_sources(args.validation_file, "validation", args, skip)
    if paths and args.validation_file:
        held_out = {file.identity for each in files["validation"].values() for file in each}
        rest = {
            name: [file for file in each if file.identity not in held_out] for name, each in files["train"].items()
        }
        if any(rest.values()) and rest != files["train"]:
            logger.warning("--train_file takes in files that --validation_file names. They are left out of training.")
            files["train"] = rest
    found = [file for split in files.values() for each in split.values() for file in each]
    _check_flags_apply(found, args, paths)
    has_company = len({file.identity for file in found if file.kind not in ("parquet", "arrow")}) > 1
    return {
        split: {name: [replace(file, has_company=has_company) for file in each] for name, each in sources.items()}
        for split, sources in files.items()
    }


def _check_flags_apply(files: list[CorpusFile], args: CorpusArguments, paths: list[str] | None) -> None:
    kinds = {file.kind for file in files}
    if args.encoding and kinds <= {"parquet", "arrow"}:
        raise ValueError("--encoding does not apply to Parquet and Arrow files, which are always UTF-8. Drop it.")
    if paths and kinds <= _WITHOUT_COLUMNS and (args.text_column_name or "text").lower() != "text":
        raise ValueError(
            f"--text_column_name {args.text_column_name} does not apply: {files[0]} is read as plain text, "
            "which has no columns. Drop the flag, or name its format in --file_format."
        )
    if args.document != "line" and not kinds & {"whole", "paragraphs"}:
        raise ValueError(f"--document is for text files, but {files[0]} has records, which are whole. Drop it.")
    for name in ("header_row", "quoted_cells"):
        if getattr(args, name) is not None and not kinds & {"csv", "tsv"}:
            raise ValueError(f"--{name} is for CSV and TSV files, and there is none. Drop it, or pass --file_format.")


def _load_named_dataset(
    args: CorpusArguments, cache_dir: str | None, token: str | bool | None, with_validation: bool
) -> dict[str, list[Source]]:
    if os.path.isfile(args.dataset_name or ""):
        raise ValueError(f"{args.dataset_name} is a file. Pass it as --train_file instead of --dataset_name.")
    loaded = datasets.load_dataset(
        args.dataset_name, args.dataset_config_name, cache_dir=cache_dir, token=token, streaming=args.streaming
    )
    return _keep_splits(loaded, args, str(args.dataset_name), with_validation)


def _keep_splits(loaded: Any, args: CorpusArguments, where: str, with_validation: bool) -> dict[str, list[Source]]:
    if "train" not in loaded:
        raise ValueError(
            f"{where} has no 'train' split, only {list(map(str, loaded))}. Name the files to train on "
            "with --train_file."
        )
    wanted = {"train": ("train",), "validation": _VALIDATION_NAMES if with_validation else (), "test": ("test",)}
    splits = {}
    for split, names in wanted.items():
        if name := next((name for name in names if name in loaded), None):
            splits[split] = [dataset_source(loaded[name], args, where)]
    return splits


def _hold_out(
    sources: list[Source], args: CorpusArguments, name: str, keep_repeats: bool
) -> dict[str, SplitWithSources]:
    whole, percentage = join_sources(sources), args.validation_split_percentage
    if percentage == 0:
        raise ValueError(f"{name} has no validation data. Pass --validation_file, or a --validation_split_percentage.")
    if not is_stream(whole) and len(whole) < 2:
        raise ValueError(
            f"{name} holds a single document, and at least 2 are needed to hold one out for validation. Put each "
            "paragraph on its own line or row, or pass --validation_file."
        )
    rule = HoldOut.for_sources([source.texts for source in sources], percentage)
    if args.hold_out == "head":
        kept, held_out = rule.split(whole, args)
        return {"train": (kept, sources), "validation": (held_out, [Source(name, held_out)])}

    sides = [rule.split(source.texts, args) for source in sources]
    if not is_stream(whole) and not all(sum(map(len, side)) for side in zip(*sides)):
        if not keep_repeats:
            raise ValueError(f"{name} only repeats one document, so none can be held out. Pass a --validation_file.")
        sides = [split_head(source.texts, percentage) for source in sources]
    train = [replace(source, texts=side[0], kept=1 - percentage / 100) for source, side in zip(sources, sides)]
    validation = [replace(source, texts=side[1], kept=percentage / 100) for source, side in zip(sources, sides)]
    is_one_stream = is_stream(whole) and len(sources) > 1
    kept, held_out = rule.split(whole, args) if is_one_stream else map(join_sources, (train, validation))
    return {"train": (kept, train), "validation": (held_out, validation)}
