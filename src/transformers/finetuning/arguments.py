"""The flags of `finetune`: its own, and those that it shares with `pretrain` and [`Seq2SeqTrainingArguments`]."""

import os
from dataclasses import dataclass, field, fields, make_dataclass
from typing import Any, Literal, get_type_hints

from ..data.corpus.arguments import CorpusArguments
from ..pretraining.settings.arguments import MILLION, ModelArguments, RunArguments, check_ranges, flag, require_within
from ..pretraining.settings.flags import LIVE_OVERRIDES, Flags, Groups, normalize, parse_overrides, part_of
from ..pretraining.settings.flags_file import read_flags_file
from ..training_args_seq2seq import Seq2SeqTrainingArguments


DEFAULT_OUTPUT_DIR = "finetuned"
SPLITS = ("train", "validation", "test")


@dataclass(frozen=True)
class TaskArguments:
    model_name_or_path: str | None = flag(None, "A run's folder, a checkpoint, or a model on the Hub.")
    untrained: bool = flag(False, "The control: that architecture and tokenizer, from the class's own initial values.")
    with_control: bool = flag(False, "Also run that control, into OUTPUT_DIR-untrained.")
    train_file: list[str] | None = flag(None, "Labelled rows, in files of JSON Lines, JSON, CSV, TSV or Parquet.")
    validation_file: list[str] | None = flag(
        None, "The rows that choose the learning rate. By default a tenth of the training rows, and at most 1,000."
    )
    test_file: list[str] | None = flag(None, "The rows to report the score on. They decide nothing.")
    input_column: str = flag("input", "The column that the model reads.")
    target_column: str = flag("target", "The column that it learns to give.")
    answers: Literal["classes", "text"] | None = flag(
        None, "Whether a masked or causal model chooses a class or writes. By default the targets decide."
    )
    metric: str = flag(
        "exact_match", "exact_match, word_accuracy, macro_f1, chrf, rouge, or your own as `module:function`."
    )
    seeds: int = flag(1, "How many times to train, with --seed and those after it. `compare` needs two or more.")
    prefix: str | None = flag(None, "Text to put before each input. By default a UL2 run's own.")
    max_seq_length: int | None = flag(
        None, "Inputs are cut to so many tokens: 512 (BigBird: 1,024), or fewer if the model needs it."
    )
    max_target_length: int | None = flag(None, "The same for targets.")
    max_train_samples: int | None = flag(None, "Train on a random sample of so many rows.")
    max_eval_samples: int | None = flag(None, "Score a random sample of so many validation rows, and of test rows.")
    config_overrides: str | None = flag(None, "Another dropout, such as `dropout_rate=0.1`.")
    src_lang: str | None = flag(None, "The inputs' language, for a tokenizer with codes such as mBART's de_DE.")
    tgt_lang: str | None = flag(None, "The targets' language, for a tokenizer with codes. By default --src_lang.")


def _some_of(names_by_group: dict[Any, str]) -> Any:
    chosen = [
        (each.name, get_type_hints(group)[each.name], field(default=each.default, metadata=each.metadata))
        for group, names in names_by_group.items()
        for each in fields(group)
        if each.name in names.split()
    ]
    return make_dataclass("SharedArguments", chosen)


SharedArguments = _some_of(
    {
        ModelArguments: "model_class trust_remote_code cache_dir token",
        CorpusArguments: "encoding file_format header_row quoted_cells",
        RunArguments: "transform total_batch_size overwrite_output_dir",
    }
)
GROUPS: Groups = (TaskArguments, SharedArguments, Seq2SeqTrainingArguments)

# The starts of Trainer's flags that cannot be followed, with what to do instead.
_NOT_FOLLOWED = {
    "do_ eval_strategy eval_steps eval_delay eval_on_start load_best metric_for_best greater_is predict batch_eval "
    "eval_do_concat eval_use_gather include_for_metrics": "each training is scored once, at its end, by --metric",
    "resume_from_checkpoint save_only_model save_on_each_node ignore_data_skip": "the same command does what is left",
    "generation_max_length generation_config": "--max_target_length and --generation_num_beams say how it generates",
    "dataloader_drop_last dataloader_in_order train_sampling sortish data_seed auto_find "
    "remove_unused label_names length_column": "it makes its own batches",
    "fsdp deepspeed parallelism_config": "it does not shard a model",
    "push_to_hub hub_": "upload the folder with `hf upload`",
}


def gather_flags(given: Flags) -> Flags:
    """The flags of a call, over those of its file, normalized and checked."""
    given = dict(given)
    file: str | os.PathLike | None = given.pop("flags_file", None)
    flags = (normalize(read_flags_file(file, GROUPS), GROUPS) if file else {}) | normalize(given, GROUPS)
    check_ranges(flags)
    for name in flags.keys() & {"seeds", "max_target_length", "max_train_samples", "max_eval_samples"}:
        require_within(f"--{name}", flags[name], 3 if name == "max_target_length" else 1, 100 * MILLION)
    for starts, reason in _NOT_FOLLOWED.items():
        if refused := [name for name in flags if name.startswith(tuple(starts.split()))]:
            raise ValueError(f"`finetune` does not take --{refused[0]}: {reason}. Drop it.")
    if fixed := sorted(parse_overrides(flags.get("config_overrides")).keys() - LIVE_OVERRIDES):
        raise ValueError(f"In fine-tuning, --config_overrides can set {', '.join(LIVE_OVERRIDES)}, not {fixed[0]}.")
    if flags.get("with_control") and flags.get("untrained"):
        raise ValueError("--untrained is the control, so --with_control has none to add. Drop one of them.")
    if not flags.get("model_name_or_path"):
        raise ValueError("Name the model to fine-tune first: a run's folder, a checkpoint, or a model on the Hub.")
    # It checks the flags that say how files are read.
    part_of(flags, CorpusArguments)
    return flags
