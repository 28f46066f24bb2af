"""The command line of [`pretrain`]."""

import argparse
import sys
import textwrap
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..hf_argparser import HfArgumentParser
from .console import tolerant_console
from .distributed.launch import disconnect_processes
from .run import pretrain
from .settings.flags import GROUPS, Flags, Groups, normalize, unknown_flag, without
from .settings.flags_file import FILE_SUFFIXES, read_flags_file


_DESCRIPTION = """\
Pretrain a model such as T5, BART, BERT, BigBird, GPT-2 or Llama. With no flags, this trains a tokenizer and a tiny T5
on Python's documentation, offline. After a kill, the same command does what is left. A first argument that ends in
.json or .yaml is a file of flags."""
_SHORT_HELP: dict[str, list[tuple[str, str, str]]] = {
    "The model": [
        ("size", "SIZE", "tiny, mini, small, base or large. `auto` picks one for the corpus and the time."),
        ("model_type", "TYPE", "Start from the default config of t5, bart, bert, big_bird, gpt2 or another."),
        ("config_name", "NAME", ""),
        ("config_overrides", "A=1,B=2", ""),
        ("model_name_or_path", "NAME", "Continue pretraining these weights or, with --do_eval alone, score them."),
        ("model_class", "MODULE:CLASS", "Build a model class of your own."),
        ("tokenizer_name", "NAME", "Also a SentencePiece file. By default the pretrained model's, or a new one."),
        ("replace_tokenizer", "N", "Give a pretrained model a new one of N pieces. --extend_tokenizer adds N."),
    ],
    "The text": [
        ("train_file", "PATH ...", "Files, globs or folders of text, JSON, CSV or Parquet. Each is a source."),
        (
            "source_weights",
            "W ...",
            "Each source's share of the tokens. Or set them by size, with --sampling_alpha 0.3.",
        ),
        ("document", "UNIT", "Make each `paragraph` or each `file` of text a document, and not each line."),
        ("validation_file", "PATH ...", "By default 5% of the training text is held out."),
        ("dataset_name", "NAME", "A dataset on the Hub. --dataset_config_name picks a subset."),
        ("text_column_name", "NAME", "The column to read, if it is not `text`."),
        ("transform", "MODULE:FUNCTION", "Pass all text through a function of your own."),
        ("streaming", "", "Read and tokenize during training. It needs --max_steps or --max_minutes."),
        ("max_seq_length", "N", "Input tokens per sequence: 512, or fewer for a small --size."),
    ],
    "The training": [
        ("objective", "NAME", "span, ul2, prefix_lm, bart, mlm or causal_lm. By default the model's own."),
        ("max_minutes", "N", ""),
        ("max_steps", "N", "Or take so many. Or pass --num_train_epochs, which is 3 by default."),
        ("per_device_train_batch_size", "N", "Sequences per step on each device: 8, or 16 with no text named."),
        ("total_batch_size", "N", ""),
        ("fsdp", "", "Shard the model and the optimizer over torchrun's processes."),
        ("optim", "NAME", "muon for a new model, adafactor for a pretrained T5. Also adamw_rms."),
        ("learning_rate", "RATE", "For T5, relative to each tensor's size. By default the optimizer's own."),
        ("seed", "N", "Decides the first weights, the order of the data and the noise."),
    ],
    "The run": [
        (
            "output_dir",
            "FOLDER",
            "t5-mlm, bert-mlm or the like. If it is taken, the run goes beside it.",
        ),
        ("resume_from_checkpoint", "PATH", "Go on with a run, or from one of its checkpoints, under its own flags."),
        ("overwrite_output_dir", "", "Replace a finished run in --output_dir."),
        ("save_steps", "N", "Save a checkpoint this often: 500. --save_total_limit keeps only so many."),
        ("save_minutes", "N", "Or save by the clock. Ctrl-C, SIGTERM and SIGUSR1 save too, and then stop the run."),
        ("dry_run", "", "Print the run's size, memory and duration, and stop. See also --prepare_only."),
        ("eval_steps", "N", "Evaluate this often: 5 times or more in a long run. See also --logging_steps."),
    ],
}
_DERIVED = (
    "optim optim_args learning_rate weight_decay warmup_steps max_grad_norm max_seq_length output_dir do_train do_eval "
    "bf16 use_cpu fast_training logging_nan_inf_filter save_checksums dataloader_drop_last dataloader_pin_memory "
    "remove_unused_columns init embedding_rate demonstration tf32 dataloader_num_workers logging_steps "
    "eval_strategy lr_scheduler_type"
).split()


@dataclass(frozen=True)
class Command:
    """
    Attributes:
        groups (`tuple`): The dataclasses of its flags.
        short_help (`dict`): By title, each flag that matters, with its value's name and, if its own help text will not
            do, another.
        derived (`list[str]`): The flags whose defaults depend on others, so that the declared ones would mislead.
    """

    description: str
    groups: Groups
    short_help: dict[str, list[tuple[str, str, str]]]
    derived: list[str]
    usage: str = "[FLAGS_FILE]"


PRETRAIN = Command(_DESCRIPTION, GROUPS, _SHORT_HELP, _DERIVED)


def _short_help(parser: argparse.ArgumentParser, command: Command) -> str:
    own = {action.dest: action.help for action in parser._actions}
    lines = [parser.format_usage(), command.description]
    for title, flags in command.short_help.items():
        lines += ["", f"{title}:"]
        for name, value, text in flags:
            start = f"  --{name} {value}".ljust(35)
            lines.append(textwrap.fill(text or str(own[name]), 119, initial_indent=start, subsequent_indent=" " * 35))
    return "\n".join([*lines, "", "--help_all lists every flag, those of TrainingArguments among them."])


def parse(argv: Sequence[str], prog: str | None = None, command: Command = PRETRAIN) -> Flags:
    """The flags that `argv` gives, without any defaults."""
    parser = HfArgumentParser(
        command.groups,
        prog=prog,
        usage=f"%(prog)s {command.usage} [--flag VALUE ...]",
        description=command.description,
        add_help=False,
        formatter_class=argparse.HelpFormatter,
    )
    if {"-h", "--help"} & set(argv):
        print(_short_help(parser, command))
        parser.exit()
    for action in parser._actions:
        if action.default not in (None, "", []) and action.dest not in command.derived and action.const is not False:
            action.help = f"{action.help or ''} (default: {action.default})"
        action.default = argparse.SUPPRESS
    parser.add_argument("-h", "--help", action="help", help="Show only the flags that matter most.")
    parser.add_argument("--help_all", "--help-all", action="help", help="Show this list.")

    has_file = bool(argv) and argv[0].lower().endswith(FILE_SUFFIXES) and not argv[0].startswith("-")
    flags, rest = parser.parse_known_args(argv[1:] if has_file else argv)
    if rest and rest[0].startswith("-"):
        raise unknown_flag(rest[0].lstrip("-").partition("=")[0], command.groups)
    if rest:
        raise ValueError(f"{rest[0]} belongs to no flag. A file of flags comes first, and ends in .json or .yaml.")
    return {**vars(flags), **({"flags_file": argv[0]} if has_file else {})}


@contextmanager
def brief_errors() -> Iterator[None]:
    """Ends with one message in place of a traceback, unless the error came from the user's own code or another library."""
    try:
        with tolerant_console():
            yield
    except KeyboardInterrupt as interrupt:
        print(f"\n{str(interrupt) or 'Interrupted.'}", file=sys.stderr)
        raise SystemExit(130) from None
    except (FloatingPointError, OSError, ValueError) as error:
        raised_in = Path(traceback.extract_tb(error.__traceback__)[-1].filename)
        if not isinstance(error, OSError) and not raised_in.is_relative_to(Path(__file__).parents[1]):
            raise
        raise SystemExit(f"Error: {error}") from error


def _over_defaults(flags: Flags, defaults: Flags) -> Flags:
    """A script's `defaults` give way to a file of flags too, and a run that is resumed by name stays in its folder."""
    given = (normalize(read_flags_file(flags["flags_file"])) if defaults and "flags_file" in flags else {}) | flags
    is_named = normalize(without(given, ["flags_file"])).get("resume_from_checkpoint", "true") != "true"
    return without(defaults, [*given, *(["output_dir"] if is_named else [])]) | flags


def main(argv: Sequence[str] | None = None, prog: str | None = None, **defaults: Any) -> None:
    with brief_errors():
        pretrain(**_over_defaults(parse(sys.argv[1:] if argv is None else argv, prog), defaults))
    disconnect_processes()
