"""`transformers finetune` and `transformers compare`, as they are typed."""

import argparse
from collections.abc import Sequence

from ..pretraining.command_line import Command, brief_errors, parse
from ..pretraining.distributed.launch import disconnect_processes
from .arguments import GROUPS
from .comparing.compare import compare
from .run import finetune


_FINETUNE = """\
Fine-tune a model to give each row's target from its input, and score it. MODEL is a run's folder, a
checkpoint or a model on the Hub; or a .json or .yaml file of flags. After a kill, the same command does what is left."""
_COMPARE = """\
Set finished runs of `pretrain` or of `finetune` beside each other, and say whether each one's difference from the first
is beyond noise. Runs that differ only in their seeds make one row."""
_SHORT_HELP = {
    "The task": [
        *((f"{split}_file", "PATH ...", "") for split in ("train", "validation", "test")),
        *(
            (f"{side}_column", "NAME", f"The column with the {side}s, if it is not `{side}`.")
            for side in ("input", "target")
        ),
        ("metric", "NAME", ""),
        ("max_seq_length", "N", ""),
        ("max_target_length", "N", ""),
    ],
    "The training": [
        ("untrained", "", ""),
        ("with_control", "", ""),
        ("seeds", "N", ""),
        ("learning_rate", "RATE", "By default the validation rows choose it. For T5, relative to each tensor's size."),
        ("max_steps", "N", "Or pass --num_train_epochs. By default 3 epochs, and more for a small training set."),
        ("per_device_train_batch_size", "N", "Lower it, with --total_batch_size 16, if memory runs out."),
        ("output_dir", "FOLDER", "finetuned by default. If it is taken, the run goes beside it."),
    ],
}
_DERIVED = (
    "optim learning_rate warmup_steps max_steps output_dir bf16 tf32 use_cpu per_device_train_batch_size "
    "per_device_eval_batch_size logging_nan_inf_filter dataloader_pin_memory"
).split()
FINETUNE = Command(_FINETUNE, GROUPS, _SHORT_HELP, _DERIVED, usage="MODEL")


def run_finetune(argv: Sequence[str]) -> None:
    model = argv[0] if argv and not argv[0].startswith("-") else None
    with brief_errors():
        finetune(model, **parse(argv[1:] if model else argv, "transformers finetune", FINETUNE))
    disconnect_processes()


def run_compare(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("transformers compare", description=_COMPARE)
    parser.add_argument("runs", nargs="+", metavar="RUN", help="A run's folder. The first is the baseline.")
    parser.add_argument("--names", nargs="+", metavar="NAME", help="One for each row. By default the folders' names.")
    output = "Save the table as .md, .csv or .tex, and the plot as .png, .pdf or .svg."
    parser.add_argument("--output", nargs="+", action="extend", default=[], metavar="FILE", help=output)
    args = parser.parse_args(argv)
    with brief_errors():
        compare(args.runs, names=args.names, output=args.output)
