"""Load a pretraining corpus as train, validation and test splits of plain documents."""

import hashlib
import os
import tempfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeAlias

from ...utils import is_datasets_available, logging, requires_backends
from .arguments import DEFAULT_VALIDATION_PERCENTAGE, CorpusArguments
from .blocks import Block, choose_schema_column, plan_blocks
from .demo import demonstration_documents
from .documents import batch_documents, choose_text_column, to_documents
from .files import FORMATS, CorpusFile, Skip, find_files, is_saved_dataset, saved_splits


if is_datasets_available():
    import datasets
    import pyarrow as pa

Split: TypeAlias = "datasets.Dataset | datasets.IterableDataset"

logger = logging.get_logger(__name__)

_VALIDATION_NAMES = ("validation", "valid", "dev")
# Part of the cache key. Raise it when the same files start to give other documents.
_READER_VERSION = 1
_TABLE_SHARDS = 16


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
    """

    train: Split
    validation: Split
    test: "Split | None" = None
    name: str = "the corpus"


def is_stream(split: Split) -> bool:
    return isinstance(split, datasets.IterableDataset)


def load_text_corpus(
    args: CorpusArguments,
    cache_dir: str | None = None,
    token: str | bool | None = None,
    train_dataset: Any = None,
    eval_dataset: "Split | None" = None,
    skip: Skip | None = None,
) -> TextCorpus:
    """
    Load the corpus that `args` names, or Python's own language reference if it names none.

    The same text gives the same documents however it was saved: they are stripped, null and blank ones are left out,
    and those over 65,536 characters are cut between words. If there is no validation data, some documents are held out
    of training: the first ones, or in a stream those picked by a hash of their text.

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

    Returns:
        [`TextCorpus`]: The splits.
    """
    requires_backends(load_text_corpus, ["datasets"])
    sources = args.train_file
    if args.dataset_name and (saved_splits(args.dataset_name) or is_saved_dataset(args.dataset_name)):
        if args.dataset_config_name:
            raise ValueError(f"{args.dataset_name} was written by `save_to_disk`, so drop --dataset_config_name.")
        sources = [args.dataset_name]

    files = _find_split_files(sources, args, skip)
    splits = {split: _load_files(files[split], args, cache_dir) for split in files}
    if eval_dataset is not None:
        splits["validation"] = _keep_documents(eval_dataset, args, "`eval_dataset`")
    if train_dataset is not None:
        name = "the dataset that was passed in"
        given = train_dataset if isinstance(train_dataset, dict) else {"train": train_dataset}
        splits.update(_keep_splits(given, args, "`train_dataset`", with_validation="validation" not in splits))
    elif sources:
        name = ", ".join(sources[:3]) + (f" and {len(sources) - 3} more" if len(sources) > 3 else "")
    elif args.dataset_name:
        name = args.dataset_name + (f" ({args.dataset_config_name})" if args.dataset_config_name else "")
        splits.update(_load_named_dataset(args, cache_dir, token, with_validation="validation" not in splits))
    else:
        name = "Python's language reference (pydoc_data.topics)"
        demo = datasets.Dataset.from_dict({"text": demonstration_documents()})
        splits["train"] = demo.to_iterable_dataset(num_shards=_TABLE_SHARDS) if args.streaming else demo

    if _is_empty(splits["train"]):
        raise ValueError(
            f"There is no text in {name}. Training and validation each need enough to fill one sequence: about as "
            "many words as the sequence has tokens."
        )
    if "validation" not in splits:
        splits["train"], splits["validation"] = _hold_out(splits["train"], args.validation_split_percentage, name)
    elif args.validation_split_percentage != DEFAULT_VALIDATION_PERCENTAGE:
        logger.warning(f"--validation_split_percentage is not used, since {name} comes with validation data.")
    return TextCorpus(splits["train"], splits["validation"], splits.get("test"), name)


def _find_split_files(
    sources: list[str] | None, args: CorpusArguments, skip: Skip | None
) -> dict[str, list[CorpusFile]]:
    files = {}
    if sources:
        files["train"] = find_files(sources, "train", skip)
        for split, names in (("validation", _VALIDATION_NAMES), ("test", ("test",))):
            folders = [os.path.join(path, name) for path in sources for name in saved_splits(path) if name in names]
            if folders:
                files[split] = find_files(folders, split)
    if args.validation_file:
        files["validation"] = find_files(args.validation_file, "validation", skip)
    if sources and args.validation_file:
        held_out = {(os.path.realpath(file.path), file.member) for file in files["validation"]}
        rest = [file for file in files["train"] if (os.path.realpath(file.path), file.member) not in held_out]
        if not rest:
            logger.warning("--validation_file covers all of --train_file, so evaluation will be on trained text.")
        elif len(rest) < len(files["train"]):
            logger.warning("--train_file takes in files that --validation_file names. They are left out of training.")
            files["train"] = rest

    formats = {FORMATS.get(file.suffix, "text") for split in files.values() for file in split}
    if args.encoding and formats <= {"parquet", "arrow"}:
        raise ValueError("--encoding does not apply to Parquet and Arrow files, which are always UTF-8. Drop it.")
    if sources and formats == {"text"} and (args.text_column_name or "text").lower() != "text":
        raise ValueError(
            f"--text_column_name {args.text_column_name} does not apply: {files['train'][0]} is read as plain text, "
            "which has no columns. Drop the flag, or give the file the suffix of its format."
        )
    return files


def _load_files(files: list[CorpusFile], args: CorpusArguments, cache_dir: str | None) -> Split:
    blocks = plan_blocks(files, args.text_column_name, args.encoding)
    if args.streaming:
        # Each item of a list becomes a shard. There has to be one, so no blocks go as a tuple.
        return datasets.IterableDataset.from_generator(_block_rows, gen_kwargs={"blocks": blocks or ()})

    stamps = [(str(file), (stat := os.stat(file.path)).st_size, stat.st_mtime_ns, stat.st_ctime_ns) for file in files]
    key = hashlib.sha256(repr((_READER_VERSION, stamps, args.text_column_name, args.encoding)).encode()).hexdigest()
    folder = os.path.join(os.path.expanduser(cache_dir or datasets.config.HF_DATASETS_CACHE), "text_corpus", key[:32])
    path = os.path.join(folder, "documents.arrow")
    if args.overwrite_cache or not os.path.exists(path):
        _write_documents(blocks, path)
    return datasets.Dataset.from_file(path)


def _block_rows(blocks: list[Block]) -> Iterator[dict[str, str]]:
    for block in blocks:
        for document in block.documents():
            yield {"text": document}


def _write_documents(blocks: list[Block], path: str) -> None:
    """Write one Arrow file, which only gets its name once it is whole."""
    schema = _text_features().arrow_schema
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with tempfile.TemporaryDirectory(dir=os.path.dirname(path)) as scratch:
        partial = os.path.join(scratch, "documents.arrow")
        with pa.OSFile(partial, "wb") as sink, pa.ipc.new_stream(sink, schema) as writer:
            progress = datasets.tqdm(blocks, desc="Reading text", unit=" blocks")
            for batch in batch_documents((text for block in progress for text in block.documents()), 2**22):
                writer.write_table(pa.table({"text": batch}, schema))
        os.replace(partial, path)


def _text_features() -> "datasets.Features":
    return datasets.Features({"text": datasets.Value("string")})


def _load_named_dataset(
    args: CorpusArguments, cache_dir: str | None, token: str | bool | None, with_validation: bool
) -> dict[str, Split]:
    if os.path.isfile(args.dataset_name or ""):
        raise ValueError(f"{args.dataset_name} is a file. Pass it as --train_file instead of --dataset_name.")
    loaded = datasets.load_dataset(
        args.dataset_name, args.dataset_config_name, cache_dir=cache_dir, token=token, streaming=args.streaming
    )
    return _keep_splits(loaded, args, str(args.dataset_name), with_validation)


def _keep_splits(loaded: Any, args: CorpusArguments, source: str, with_validation: bool) -> dict[str, Split]:
    if "train" not in loaded:
        raise ValueError(
            f"{source} has no 'train' split, only {list(map(str, loaded))}. Name the files to train on "
            "with --train_file."
        )
    wanted = {"train": ("train",), "validation": _VALIDATION_NAMES if with_validation else (), "test": ("test",)}
    splits = {}
    for split, names in wanted.items():
        if name := next((name for name in names if name in loaded), None):
            splits[split] = _keep_documents(loaded[name], args, source)
    return splits


def _keep_documents(dataset: Split, args: CorpusArguments, source: str) -> Split:
    if not is_stream(dataset):
        if dataset.format["type"] == "custom":
            raise ValueError(f"{source} has a `set_transform`, which would be lost. Use `map`, or pass a `transform`.")
        dataset = dataset.with_format(None)
        if args.streaming and len(dataset):
            dataset = dataset.to_iterable_dataset(num_shards=min(len(dataset), _TABLE_SHARDS))
    if dataset.features is not None:
        columns = list(dataset.features)
        column = choose_schema_column(dataset.features.arrow_schema, args.text_column_name, source)
    else:
        rows = list(islice(dataset.with_format(None), 100))
        if not rows:
            return dataset
        columns = list(rows[0])
        textual = [name for name in columns if any(isinstance(row.get(name), str) for row in rows)]
        column = choose_text_column(columns, textual, args.text_column_name, source)

    options: dict[str, Any] = {}
    if not is_stream(dataset):
        options = {
            "features": _text_features(),
            "num_proc": args.preprocessing_num_workers,
            "load_from_cache_file": not args.overwrite_cache,
            "desc": "Reading text",
        }
    return dataset.select_columns([column]).map(
        _cells_to_documents, batched=True, input_columns=column, remove_columns=[column], **options
    )


def _cells_to_documents(cells: list[str | None]) -> dict[str, list[str]]:
    return {"text": [document for cell in cells for document in to_documents(cell)]}


def _is_empty(split: Split) -> bool:
    # Iterating moves a stream's `state_dict()`, so look at a copy.
    return len(split) == 0 if isinstance(split, datasets.Dataset) else not list(split.take(1))


def _hold_out(train: Split, percentage: float, name: str) -> tuple[Split, Split]:
    if percentage == 0:
        raise ValueError(f"{name} has no validation data. Pass --validation_file, or a --validation_split_percentage.")
    if isinstance(train, datasets.IterableDataset):
        kept, held_out = (
            train.filter(_is_on_side, input_columns="text", fn_kwargs={"percentage": percentage, "held_out": side})
            for side in (False, True)
        )
        return kept, held_out
    if len(train) < 2:
        raise ValueError(
            f"{name} holds a single document, and at least 2 are needed to hold one out for validation. Put each "
            "paragraph on its own line or row, or pass --validation_file."
        )
    count = min(max(round(len(train) * percentage / 100), 1), len(train) - 1)
    return train.select(range(count, len(train))), train.select(range(count))


def _is_on_side(text: str, percentage: float, held_out: bool) -> bool:
    # A stream has no length and changes its order, so only the text itself can decide, alike on every worker and rank.
    return (zlib.crc32(text.encode()) < percentage / 100 * 2**32) == held_out
