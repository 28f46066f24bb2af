from dataclasses import dataclass, field

from .training_args import TrainingArguments


@dataclass
class TrainingArgumentsChecksums(TrainingArguments):
    save_checksums: bool = field(
        default=False,
        metadata={"help": "Flush each checkpoint to disk and list its checksums, so that a resume finds any damage."},
    )
