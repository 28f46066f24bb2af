"""One value of `--train_file` or `--validation_file`: its files, its documents and its size."""

import glob
import hashlib
import json
import os
import re
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path, PurePath
from typing import TypeAlias

import numpy as np

from ...utils import is_datasets_available, logging
from .arguments import CorpusArguments
from .blocks import Block, choose_block_bytes, plan_blocks
from .checksums import remembered_checksums
from .documents import batch_documents, looks_like_code
from .downloads import DOWNLOADS
from .files import LeftOut, PathFilter, find_files
from .reading import FORMATS, CorpusFile, ReadState, open_text
from .text_check import AS_IS, check_blocks


if is_datasets_available():
    import datasets
    import pyarrow as pa
    import pyarrow.compute as pc

Split: TypeAlias = "datasets.Dataset | datasets.IterableDataset"

logger = logging.get_logger(__name__)

# More values than this are the shards that a shell has found, unless they are given shares.
MAX_UNWEIGHTED_SOURCES = 32
# Part of the cache key. Raise it when the same files start to give other documents.
_READER_VERSION = 2
_MEASURED_BYTES = 2**22


@dataclass
class Source:
    """
    Attributes:
        name (`str`): The stem of its path, which results are named by.
        texts (`Dataset` or `IterableDataset`): Its documents.
        field (`str`): Where they were read from, for a person.
        blocks (`list[Block]`): The parts of its files, if it has any.
        kept (`float`): The share of their text that is in `texts`.
    """

    name: str
    texts: Split
    blocks: list[Block] = field(default_factory=list, repr=False)
    kept: float = 1.0
    field: str = "field 'text'"

    @cached_property
    def text_bytes(self) -> float:
        """Exact for a table. A stream's files are measured in a sample that is the same on every start."""
        if not is_stream(self.texts):
            return pc.sum(pc.binary_length(self.texts.data.column("text"))).as_py() or 0
        text = stored = 0.0
        for index in np.random.default_rng(0).permutation(len(self.blocks)):
            reading, size, share = ReadState(), 0, 1.0
            for document in self.blocks[index].documents(reading):
                size += len(document.encode())
                if size > _MEASURED_BYTES and (share := min(reading.progress(), 1.0)) < 1:
                    break
            text, stored = text + size, stored + share * self.blocks[index].size
            if text > 2 * _MEASURED_BYTES:
                break
        return self.kept * text * sum(block.size for block in self.blocks) / stored if stored else 0

    def summary(self) -> str:
        files = len({str(block.file) for block in self.blocks})
        if not is_stream(self.texts):
            size = f"{len(self.texts):,} documents, {_amount(self.text_bytes)}"
        else:
            size = f"{_amount(sum(block.size for block in self.blocks))} on disk, streamed" if files else "streamed"
        # Iterating moves a stream's `state_dict()`, so look at a copy.
        first = next(iter(self.texts.with_format(None)), {"text": ""})["text"]
        return f"{self.name}: {self.field}{f' of {files:,} file(s)' if files else ''}, {size}: {first[:60]!r}"


def _amount(size: float) -> str:
    return f"{size / 1e6:,.1f} MB" if size >= 1e5 else f"{size:,.0f} bytes"


def is_stream(split: Split) -> bool:
    return isinstance(split, datasets.IterableDataset)


def is_empty(split: Split) -> bool:
    # Iterating moves a stream's `state_dict()`, so look at a copy.
    return not list(split.take(1)) if is_stream(split) else len(split) == 0


def text_features() -> "datasets.Features":
    return datasets.Features({"text": datasets.Value("string")})


def report_skipped(name: str, skipped: Counter[str]) -> None:
    if counts := [f"{count:,} {kind}" for kind, count in skipped.items() if count]:
        logger.warning(f"Not text to learn from, in {name}: {'; '.join(counts)}.")


def _source_names(values: list[str]) -> list[str]:
    """`de` for `de.jsonl.gz` and for `de/*.txt`. Those that would be alike get their folder's name, or a number."""

    def parts(value: str) -> list[str]:
        path = PurePath(os.path.abspath(os.path.expanduser(value)))
        file, stem = CorpusFile(str(path)), path.name
        if not os.path.isdir(path):
            stem = stem[: stem.lower().rfind(file.suffix)] if file.suffix in FORMATS else path.stem
        names = (re.split(r"[*?[]", name)[0] if glob.has_magic(value) else name for name in (*path.parts[1:-1], stem))
        return [word for name in names if (word := re.sub(r"[^\w.-]+", "_", name).strip("._-"))] or ["source"]

    short, long = (["_".join(parts(value)[-count:]) for value in values] for count in (1, 2))
    names = [name if short.count(name) == 1 else other for name, other in zip(short, long)]
    return [name if names.count(name) == 1 else f"{name}_{index + 1}" for index, name in enumerate(names)]


def _files_of(
    name: str, patterns: list[str], split: str, args: CorpusArguments, skip: PathFilter | None
) -> list[CorpusFile]:
    left_out = LeftOut()
    options = {each: getattr(args, each) for each in ("file_format", "header_row", "quoted_cells", "keep_indentation")}
    files = [replace(file, **options) for file in find_files(patterns, split, skip, left_out, args.takes_any_suffix)]
    if download := DOWNLOADS.get(args.file_format or ""):
        if not (chosen := download.select(files, args.text_column_name)):
            raise ValueError(f"No file of {name} is {download.title}. Check --file_format {args.file_format}.")
        left_out.aside += sorted(map(str, set(files) - set(chosen)))
        files = chosen
    elif args.document == "file" and any(file.kind == "text" for file in files):
        left_out.other_formats += [file for file in files if file.kind != "text"]
        files = [replace(file, file_format="whole") for file in files if file.kind == "text"]
    elif args.document == "paragraph":
        files = [replace(file, file_format="paragraphs") if file.kind == "text" else file for file in files]
    _report_left_out(name, files, left_out, args)
    return files


def _report_left_out(name: str, files: list[CorpusFile], left_out: LeftOut, args: CorpusArguments) -> None:
    def listing(names: list[str]) -> str:
        return ", ".join(names[:3]) + (", ..." if names[3:] else "")

    others = sorted(left_out.other_formats, key=lambda file: -file.size)
    advice = (
        "To read them, name them directly, or pass --file_format text. For a folder of code, pass --document file."
    )
    read, skipped = (sum(file.size for file in each) for each in (files, others))
    if skipped > read and not args.text_as_is:
        raise ValueError(
            f"Only {_amount(read)} of {name} would be read, such as {files[0]}, and {_amount(skipped)} skipped for "
            f"their format: {listing(list(map(str, others)))}. {advice} {AS_IS}"
        )
    if names := [*left_out.aside, *map(str, others)]:
        logger.warning(
            f"Skipping {len(names):,} file(s) or folder(s) of {name} that are hidden, of another format, or about the "
            f"data: {listing(names)}. {'' if args.file_format in DOWNLOADS else advice}".rstrip()
        )


def find_sources(
    values: list[str], split: str, args: CorpusArguments, skip: PathFilter | None
) -> dict[str, list[CorpusFile]]:
    """The files of each source, by its name. A file that several values take in belongs to the first."""
    is_pooled = len(values) > MAX_UNWEIGHTED_SOURCES and not args.is_mixture
    groups = {f"{len(values):,} values": values} if is_pooled else dict(zip(_source_names(values), zip(values)))
    sources = {}
    seen: set[tuple[str, str | None]] = set()
    for name, patterns in groups.items():
        files = _files_of(name, list(patterns), split, args, skip)
        sources[name] = [file for file in files if file.identity not in seen]
        seen.update(file.identity for file in files)
    return sources


def load_sources(files: dict[str, list[CorpusFile]], args: CorpusArguments, cache_dir: str | None) -> list[Source]:
    block_bytes = choose_block_bytes([file for each in files.values() for file in each])
    plans = {
        name: plan_blocks(each, args.text_column_name, args.encoding, block_bytes) for name, each in files.items()
    }
    sources = []
    for name, blocks in plans.items():
        if not args.text_as_is:
            check_blocks(name, blocks)
        if not args.keep_indentation:
            _warn_of_code_in_lines(name, blocks)
        texts = (
            stream_of_blocks(name, blocks) if args.streaming else _table(name, files[name], blocks, args, cache_dir)
        )
        fields = " and ".join(dict.fromkeys(block.field for block in blocks))
        sources.append(Source(name, texts, blocks, field=fields or "nothing"))
    return sources


def join_sources(sources: list[Source]) -> Split:
    """The documents of all, one source after the other."""
    if len(sources) == 1:
        return sources[0].texts
    if is_stream(sources[0].texts) and all(source.blocks or is_empty(source.texts) for source in sources):
        return stream_of_blocks("the corpus", [block for source in sources for block in source.blocks])
    return datasets.concatenate_datasets([source.texts for source in sources])


def _warn_of_code_in_lines(name: str, blocks: list[Block]) -> None:
    files, heads = list(dict.fromkeys(block.file for block in blocks if block.field == "lines")), []
    for file in files[:: len(files) // 8 + 1]:
        with open_text(file) as reader:
            heads.append(reader.read(2**12))
    if looks_like_code("\n".join(heads)):
        logger.warning(
            f"{name} looks like code, but each line is a document, which loses its indentation. Pass --document file."
        )


class SkipCounter:
    """What a stream has skipped. It is said each time that it has doubled, and once every block has been read."""

    def __init__(self, name: str, blocks: int) -> None:
        self.name, self.blocks, self.said = name, blocks, 0
        self.seen: set[Block] = set()
        self.skipped: Counter[str] = Counter()

    def add(self, block: Block, skipped: Counter[str]) -> None:
        if block not in self.seen:
            self.seen.add(block)
            self.skipped += skipped
            is_done = len(self.seen) == self.blocks
            if self.skipped.total() > (1 if is_done else 2) * self.said:
                self.said = self.skipped.total()
                report_skipped(self.name if is_done else f"{self.name} so far", self.skipped)


def stream_of_blocks(name: str, blocks: list[Block]) -> "datasets.IterableDataset":
    # Each item of a list becomes a shard. There has to be one, so no blocks go as a tuple.
    arguments = {"blocks": blocks or (), "skip_counter": SkipCounter(name, len(blocks))}
    return datasets.IterableDataset.from_generator(block_rows, gen_kwargs=arguments)


def block_rows(blocks: list[Block], skip_counter: SkipCounter) -> Iterator[dict[str, str]]:
    for block in blocks:
        reading = ReadState()
        for document in block.documents(reading):
            yield {"text": document}
        skip_counter.add(block, reading.skipped)


def _table(
    name: str, files: list[CorpusFile], blocks: list[Block], args: CorpusArguments, cache_dir: str | None
) -> "datasets.Dataset":
    cache = Path(cache_dir or datasets.config.HF_DATASETS_CACHE).expanduser()
    checksums = remembered_checksums(list(dict.fromkeys(file.path for file in files)), cache)
    key = repr((_READER_VERSION, files, checksums, args.text_column_name, args.encoding))
    folder = cache / "text_corpus" / hashlib.sha256(key.encode()).hexdigest()[:32]
    if args.overwrite_cache or not (folder / "documents.arrow").exists():
        _write_documents(blocks, folder)
    report_skipped(name, Counter(json.loads((folder / "skipped.json").read_bytes())))
    return datasets.Dataset.from_file(str(folder / "documents.arrow"))


def _write_documents(blocks: list[Block], folder: Path) -> None:
    """The files only get their names once they are whole."""
    schema, reading = text_features().arrow_schema, ReadState()
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        with pa.OSFile(f"{scratch}/documents.arrow", "wb") as sink, pa.ipc.new_stream(sink, schema) as writer:
            progress = datasets.tqdm(blocks, desc="Reading text", unit=" blocks")
            for batch in batch_documents((text for block in progress for text in block.documents(reading)), 2**22):
                writer.write_table(pa.table({"text": batch}, schema))
        Path(scratch, "skipped.json").write_text(json.dumps(reading.skipped), encoding="utf-8")
        for name in ("skipped.json", "documents.arrow"):
            os.replace(Path(scratch, name), folder / name)
