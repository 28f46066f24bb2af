"""Command-line flags that name a pretraining corpus and say how to prepare it."""

import math
import os
from dataclasses import InitVar, dataclass, field
from typing import Literal, get_args


DEFAULT_VALIDATION_PERCENTAGE = 5.0
DEFAULT_SHUFFLE_BUFFER_SIZE = 4096
DEFAULT_STREAMED_EVAL_SAMPLES = 2048
FileFormat = Literal["text", "json", "csv", "tsv", "parquet", "arrow", "wikiextractor", "leipzig", "moses"]
_CHOICES = {
    "hold_out": ("spread", "head"),
    "document": ("line", "paragraph", "file"),
    "file_format": (None, *get_args(FileFormat)),
}


@dataclass
class CorpusArguments:
    """
    Where [`load_text_corpus`] finds its text, and how [`pack_corpus`] prepares it. Pass the class to
    [`HfArgumentParser`] to turn its fields into flags. With no source named, a small demonstration corpus is used.
    """

    dataset_name: str | None = field(
        default=None, metadata={"help": "A dataset on the Hub, or a local folder that holds one."}
    )
    dataset_config_name: str | None = field(default=None, metadata={"help": "Which subset of --dataset_name to read."})
    train_file: list[str] | None = field(
        default=None,
        metadata={
            "help": "Files, globs or folders to train on: text with one document a line, JSON Lines, JSON, CSV, TSV "
            "or Parquet, compressed or not, or a folder written by `save_to_disk`. Each value is a source."
        },
    )
    validation_file: list[str] | None = field(
        default=None, metadata={"help": "Files, globs or folders to evaluate on, in the formats of --train_file."}
    )
    text_column_name: str | None = field(
        default=None,
        metadata={"help": "The column to read. By default the one named `text`, or else the only one with text."},
    )
    encoding: str | None = field(
        default=None, metadata={"help": "How files without a byte-order mark are encoded, if not as UTF-8."}
    )
    validation_split_percentage: float = field(
        default=DEFAULT_VALIDATION_PERCENTAGE,
        metadata={"help": "Without validation data, hold this percentage of the documents out of training."},
    )
    streaming: bool = field(
        default=False, metadata={"help": "Read, tokenize and pack during training, and write nothing to disk."}
    )
    shuffle_buffer_size: int | None = field(
        default=None,
        metadata={"help": f"How many sequences a stream shuffles at a time ({DEFAULT_SHUFFLE_BUFFER_SIZE} if unset)."},
    )
    preprocessing_num_workers: int | None = field(
        default=None, metadata={"help": "Tokenize in this many processes. By default one process uses every core."}
    )
    overwrite_cache: bool = field(
        default=False, metadata={"help": "Read and tokenize again even if an earlier run has cached the result."}
    )
    max_train_samples: int | None = field(
        default=None, metadata={"help": "Train on no more than this many packed sequences."}
    )
    max_eval_samples: int | None = field(
        default=None,
        metadata={
            "help": "Evaluate on no more than this many packed sequences. By default all of them, or "
            f"{DEFAULT_STREAMED_EVAL_SAMPLES} of a stream."
        },
    )
    source_weights: list[float] | None = field(
        default=None, metadata={"help": "For each value of --train_file, its share of the tokens, as in `9 1`."}
    )
    sampling_alpha: float | None = field(
        default=None,
        metadata={"help": "Give each source a share in proportion to its size to this power. mT5 used 0.3."},
    )
    hold_out: Literal["spread", "head"] = field(
        default="spread",
        metadata={
            "help": "Where validation text comes from: `spread` over every source, or the `head` of the corpus."
        },
    )
    document: Literal["line", "paragraph", "file"] = field(
        default="line",
        metadata={
            "help": "What a document is in a text file: a `line`, a `paragraph`, or the `file` with its layout."
        },
    )
    file_format: FileFormat | None = field(
        default=None, metadata={"help": "Read all files as this, whatever their suffix."}
    )
    header_row: int | None = field(
        default=None,
        metadata={"help": "The line of a CSV or TSV file's header, from 1. With 0 the columns are named 1, 2, ..."},
    )
    quoted_cells: bool | None = field(
        default=None, metadata={"help": "Whether quotes in a CSV or TSV file enclose cells, or are part of the text."}
    )
    demonstration: Literal["reference", "docstrings"] | None = field(
        default=None,
        metadata={
            "help": "The sample to use if no text is named: Python's language `reference`, or that and `docstrings`."
        },
    )
    keep_indentation: bool = field(
        default=False, metadata={"help": "Keep the spaces that start a line or a record, for a lossless tokenizer."}
    )
    text_as_is: bool = field(
        default=False,
        metadata={
            "help": "Go on even if a source is largely markup, numbers, URLs or wrapped lines, or most of a folder is "
            "skipped."
        },
    )
    # Whether a program passes the training text itself.
    has_dataset: InitVar[bool] = False

    def __post_init__(self, has_dataset: bool) -> None:
        self.train_file = _as_paths(self.train_file)
        self.validation_file = _as_paths(self.validation_file)
        self._check_values()
        self._check_combinations(has_dataset)
        self._check_mixture()

    @property
    def is_mixture(self) -> bool:
        return self.source_weights is not None or self.sampling_alpha is not None

    @property
    def takes_any_suffix(self) -> bool:
        return self.document == "file" or self.file_format is not None

    @property
    def can_keep_indentation(self) -> bool:
        return self.document != "paragraph" and self.file_format not in ("wikiextractor", "leipzig")

    def _check_mixture(self) -> None:
        weights, alpha, count = self.source_weights, self.sampling_alpha, len(self.train_file or ())
        if not self.is_mixture:
            return
        if weights is not None and alpha is not None:
            raise ValueError("--source_weights and --sampling_alpha both set the shares. Pass only one of them.")
        if count < 2:
            raise ValueError(
                f"--{'sampling_alpha' if weights is None else 'source_weights'} needs several sources. Each value of "
                "--train_file is one, so give each language or domain its own file, folder or quoted glob."
            )
        if alpha is not None and not 0 <= alpha <= 1:
            raise ValueError(f"--sampling_alpha must be from 0 (equal shares) to 1 (shares by size), not {alpha}.")
        if weights is not None and len(weights) != count:
            raise ValueError(
                f"--source_weights has {len(weights)} value(s) and --train_file has {count}. Give one for each, and "
                "put quotes around a glob, so that it stays one source."
            )
        if weights is not None and not (
            all(isinstance(each, int | float) and 0 <= each < math.inf for each in weights) and any(weights)
        ):
            raise ValueError(f"--source_weights must be numbers of at least 0, and not all 0, but are {weights}.")
        if self.hold_out == "head" and not self.validation_file:
            raise ValueError("A mixture is evaluated on each source. Pass --hold_out spread, or --validation_file.")

    def _check_values(self) -> None:
        for name in ("shuffle_buffer_size", "preprocessing_num_workers", "max_train_samples", "max_eval_samples"):
            value = getattr(self, name)
            if value is not None and value < 1:
                raise ValueError(f"--{name} must be at least 1, not {value}.")
        if self.header_row is not None and self.header_row < 0:
            raise ValueError(f"--header_row must be a line's number, or 0 for no header, not {self.header_row}.")
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise ValueError(
                    f"--{name} must be {' or '.join(filter(None, choices))}, not {getattr(self, name)!r}."
                )
        if not 0 <= self.validation_split_percentage < 100:
            raise ValueError(
                f"--validation_split_percentage must be at least 0 and below 100, not {self.validation_split_percentage}."
            )
        if self.encoding is not None:
            try:
                "a".encode(self.encoding)
            except LookupError:
                raise ValueError(
                    f"--encoding {self.encoding} is not a text encoding. Common ones are cp1252, latin-1 and utf-16-le."
                ) from None

    def _check_combinations(self, has_dataset: bool) -> None:
        if self.demonstration and (has_dataset or self.dataset_name or self.train_file):
            raise ValueError("--demonstration is for a run that names no text of its own. Drop it.")
        if self.dataset_name and self.train_file:
            raise ValueError("--dataset_name and --train_file both name the training text. Pass only one of them.")
        if self.dataset_config_name and not self.dataset_name:
            raise ValueError("--dataset_config_name needs --dataset_name.")
        if not (self.dataset_name or self.train_file or has_dataset):
            for name in ("validation_file", "text_column_name"):
                if getattr(self, name):
                    raise ValueError(f"--{name} needs --train_file or --dataset_name.")
        for name in ("encoding", "document", "file_format", "header_row", "quoted_cells"):
            if getattr(self, name) not in (None, "line") and not self.train_file and not self.validation_file:
                raise ValueError(f"--{name} only applies to --train_file and --validation_file.")
        if self.keep_indentation and not self.can_keep_indentation:
            raise ValueError("--keep_indentation is for lines and records, which these are not. Drop it.")
        if self.streaming and self.preprocessing_num_workers:
            raise ValueError(
                "--preprocessing_num_workers does nothing with --streaming, which tokenizes in the data loader. "
                "Use --dataloader_num_workers."
            )
        if self.streaming and self.overwrite_cache:
            raise ValueError(
                "--overwrite_cache does nothing with --streaming, which keeps no cache. Drop one of them."
            )
        if self.shuffle_buffer_size and not self.streaming:
            raise ValueError("--shuffle_buffer_size needs --streaming. Without it, the whole corpus is shuffled.")


def _as_paths(value: str | os.PathLike | list[str] | None) -> list[str] | None:
    if value is None:
        return None
    paths = [os.fspath(path) for path in ([value] if isinstance(value, (str, os.PathLike)) else value)]
    if not paths or not all(paths):
        raise ValueError("--train_file or --validation_file is empty. Give it a path, or leave it out.")
    return paths
