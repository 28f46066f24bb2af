"""What a resume makes of flags that are given anew: it uses each and says so, or refuses it with the reason."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ..console import say, warn
from ..settings.arguments import check_ranges
from ..settings.defaults import with_defaults
from ..settings.flags import (
    LIVE_OVERRIDES,
    UPLOAD_FLAGS,
    Flags,
    declared_defaults,
    parse_overrides,
    passing_flags,
    spell,
    without,
)
from ..settings.inputs import MODEL_OBJECTS, RIVALS, Inputs
from ..settings.schedule import is_steady
from ..settings.user_code import code_flags, has_consent
from .input_digests import InputDigests
from .record import RunRecord
from .start import PATH_FLAGS, TRAINING_TEXT, EarlierRun, Start, first_origin, found_again, local_paths


_READING = ("streaming", "document", "file_format", "cache_dir")
_LENGTH_FLAGS = ("max_steps", "num_train_epochs", "max_minutes")
# One of these that is given anew puts an end to the others.
_ALTERNATIVES = (
    _LENGTH_FLAGS,
    ("train_file", "dataset_name"),
    ("source_weights", "sampling_alpha"),
    ("total_batch_size", "gradient_accumulation_steps"),
    ("bf16", "fp16", "dtype"),
    ("eval_strategy", "evaluation_strategy"),
)
_FIXED = {
    **dict.fromkeys(
        ("model_name_or_path", "config_name", "model_type", "size", "init"), "the model comes from the checkpoint"
    ),
    **dict.fromkeys(
        ("tokenizer_name", "lossless_tokenizer", "special_tokens", "extend_tokenizer", "replace_tokenizer"),
        "the checkpoint's embeddings belong to its tokenizer",
    ),
    "objective": "the losses before and after would be of different tasks",
    "hold_out": "the validation text would be text that was trained on",
    **dict.fromkeys(
        ("optim", "optim_args", "optim_target_modules", "embedding_rate"),
        "the checkpoint holds that optimizer's state",
    ),
    **dict.fromkeys(("data_order", "stream_lanes"), "the checkpoint's place in the data belongs to it"),
    "do_train": "a resume trains",
}
# Flags that start like this change how a run goes about its work, and not its result.
HOW_FLAGS = (
    "cache_dir",
    "dataloader_num",
    "dataloader_p",
    "ddp_",
    "disable_tqdm",
    "log",
    "peak_",
    "save_",
    "use_cpu",
    "trust_",
    "text_as_is",
    "max_lost_share",
)
_AFTER_TRAINING = (
    "do_eval",
    "do_predict",
    "eval_",
    "max_eval_",
    "per_device_eval_",
    "report_to",
)


def _differences(before: Flags, after: Flags) -> dict[str, tuple[Any, Any]]:
    defaults = declared_defaults()
    pairs = {
        name: (before.get(name, defaults.get(name)), after.get(name, defaults.get(name))) for name in before | after
    }
    return {name: (old, new) for name, (old, new) in pairs.items() if old != new}


def _told(name: str, old: Any, new: Any) -> str:
    old, new = ("unset" if value is None else spell({"": value})[2:].lstrip(" =") for value in (old, new))
    return f"--{name} was {old} and is now {new}"


def _reason_against(name: str, old: Any, new: Any, plan: Flags) -> str | None:
    """Why the flag cannot go from `old` to `new` in a resume, if it cannot."""
    if name == "config_overrides":
        changed = _differences(parse_overrides(old), parse_overrides(new)).keys()
        if changed - set(LIVE_OVERRIDES):
            return f"the checkpoint's weights have their shapes; only {', '.join(LIVE_OVERRIDES)} can be given anew"
    if plan.get("deepspeed") and name.startswith(("learning_rate", "lr_scheduler", "warmup", "weight_decay", "adam_")):
        return "with DeepSpeed, it is part of the checkpoint's state"
    if name == "seed" and "data_seed" in plan:
        return "the weights and dropout go on from the checkpoint, and the data follows --data_seed"
    return _FIXED.get(name)


def _places(value: str | list[str]) -> list[Path]:
    return [Path(text).expanduser().resolve() for text in (value if isinstance(value, list) else [value])]


class Amendment:
    """
    The run `earlier`, whose record is in `home`, with `inputs` laid over it.

    Attributes:
        changes (`dict`): The old and the new value of each flag that differs, the given ones first.
    """

    def __init__(self, earlier: RunRecord, home: Path, inputs: Inputs) -> None:
        self.earlier, self.home, self.inputs = earlier, home, inputs
        self._found = found_again(earlier, home)
        self._given = given = {name: value for name, value in inputs.run_flags.items() if self._is_news(name, value)}
        if "config_overrides" in given and "config_overrides" in earlier.flags:
            overrides = parse_overrides(earlier.flags["config_overrides"]) | parse_overrides(given["config_overrides"])
            given["config_overrides"] = ",".join(f"{name}={value}" for name, value in overrides.items())

        ended = {name for group in _ALTERNATIVES if given.keys() & group for name in group}
        ended |= {"dataset_config_name"} if "train_file" in given else set()
        # A model or a tokenizer only has to fit the checkpoint, so the flags that described it stay.
        ended |= {flag for name in inputs.objects.keys() - {*MODEL_OBJECTS, "tokenizer"} for flag in RIVALS[name]}
        if "resume_from_checkpoint" not in inputs.flags:
            # The command is the run's own, so what it leaves out is not wanted this time.
            ended |= passing_flags(earlier.flags)
        self.flags = without(earlier.flags, ended) | given
        self.objects = {
            name: text for name, text in earlier.objects.items() if not given.keys() & RIVALS.get(name, ())
        }
        # Once a model object has been trained it looks pretrained, which must not change the recipe.
        self.objects |= without(inputs.objects, MODEL_OBJECTS)

        # Only what the new flags change is derived again. The rest stays, whatever today's defaults are.
        began_with = self.objects.keys() | (earlier.objects.keys() & MODEL_OBJECTS)
        # The objective may have come from the model that the run began with.
        begun = {"objective": earlier.plan["objective"]} if earlier.plan["objective"] else {}
        # The recipe follows the initial values, whose default may have been another.
        begun["init"] = earlier.plan["init"]
        begun |= {name: earlier.plan.get(name) for name in ("size", "auto_size", "earlier_optimizer")}
        before = with_defaults(begun | earlier.flags, earlier.objects, earlier.model_type)
        after = with_defaults(begun | self.flags, began_with, earlier.model_type)
        kept = {name: value for name, value in earlier.plan.items() if before.get(name) == after.get(name)}
        # Another time gives another number of steps.
        timed = {"max_steps"} if before.get("max_minutes") != after.get("max_minutes") else set()
        self.plan = after | without(kept, given.keys() | timed) | {"do_train": given.get("do_train", True)}
        changes = without(_differences(earlier.plan, self.plan), timed - given.keys())
        self.changes = dict(sorted(changes.items(), key=lambda item: item[0] not in given))

    def _is_news(self, name: str, value: Any) -> bool:
        """Another spelling of a recorded path is not, nor is a model or a tokenizer that is the run's own."""
        if name not in PATH_FLAGS or isinstance(value, dict):
            return True
        is_own = name in _FIXED and _places(value)[0].is_relative_to(self.home)
        return not is_own and (name not in self._found or _places(value) != _places(self._found[name]))

    @property
    def lengthens(self) -> bool:
        """Whether it asks for another number of steps."""
        return bool(self.changes.keys() & _LENGTH_FLAGS)

    @property
    def extends(self) -> bool:
        """Whether it asks more of a run with a steady rate than that run's decay was planned for."""
        earlier, plan = self.earlier, self.plan
        if not (earlier.decay and is_steady(plan)):
            return False
        if self.lengthens and plan.get("max_steps", 0) > 0:
            return plan["max_steps"] > earlier.decay[1]
        if self.lengthens:
            old, new = self.changes.get("num_train_epochs", (0, 1))
            return old < new or self.changes.keys() & _LENGTH_FLAGS != {"num_train_epochs"}
        swapped = self._swapped_after_training if earlier.stage != "training" else []
        return bool({*self.changes, *swapped} & {*TRAINING_TEXT})

    def _values(self) -> Flags:
        found = {name: self._found[name] for name in self._found.keys() & self.plan.keys() - self._given.keys()}
        return without(self.inputs.flags, self.inputs.run_flags) | self.plan | found

    def _swapped(self, contents: InputDigests) -> list[str]:
        """What has changed behind a flag or an object of the same name."""
        objects = {name for name, now in self.objects.items() if self.earlier.objects.get(name) != now}
        # One that does not fit the checkpoint is refused where it is loaded.
        objects -= {"tokenizer"} - self.earlier.objects.keys()
        return sorted(objects.union(contents.changed_since(self.earlier)) - self.changes.keys())

    @cached_property
    def _swapped_after_training(self) -> list[str]:
        # A finished run that is only named needs none of its files, and its recorded code must not be imported.
        flags = {name: self.plan[name] for name in self.plan.keys() & _READING} | self.inputs.flags
        if self.earlier.stage != "finished":
            flags = without(self._values(), code_flags(self.plan))
        return self._swapped(InputDigests(self.inputs, flags | code_flags(self.inputs.flags), self.home))

    def refuse_on_trained_run(self) -> None:
        """Raises if it changes anything that would have mattered only to steps that are all taken."""
        is_finished = self.earlier.stage == "finished"
        if swapped := self._swapped_after_training:
            raise ValueError(
                f"The {swapped[0]} has changed, but the run in {self.home} has done all its steps with the earlier "
                "one. Raise --max_steps too, or leave out --resume_from_checkpoint and start a new run."
            )
        for name, (old, new) in self.changes.items():
            if name.startswith(UPLOAD_FLAGS) and self.inputs.flags.get("push_to_hub"):
                continue
            is_idle = name in passing_flags(self.earlier.plan | self.plan)
            if not is_idle and not name.startswith(HOW_FLAGS if is_finished else (*HOW_FLAGS, *_AFTER_TRAINING)):
                raise ValueError(
                    f"{_told(name, old, new)}, but the run in {self.home} has done all its steps. Raise --max_steps "
                    "too, or name an earlier checkpoint. To score the model again, pass --model_name_or_path and "
                    "--do_eval."
                )
            if is_finished:
                say(f"{_told(name, old, new)}, but there is nothing left for it to act on.")

    def _check(self, step: int) -> None:
        inputs, home = self.inputs, self.home
        check_ranges(self.plan)
        for name, (old, new) in self.changes.items():
            if reason := _reason_against(name, old, new, self.plan):
                raise ValueError(
                    f"{_told(name, old, new)}, but it cannot change in a resume: {reason}. Leave it out, or start a "
                    "new run from these weights with --model_name_or_path."
                )
        if 0 < self.plan.get("max_steps", 0) < step:
            raise ValueError(f"The run is at step {step:,}, so --max_steps cannot be {self.plan['max_steps']:,}.")
        # A checkpoint holds its tokenizer, and a model object brings its class.
        supplied = {
            *inputs.objects,
            "tokenizer",
            *((*MODEL_OBJECTS, "model_class") if inputs.model is not None else ()),
        }
        if lacking := sorted(self.objects.keys() - supplied):
            raise ValueError(
                f"The run in {home} was started by a program that passed `{lacking[0].removeprefix('pretrained_')}` "
                "to `transformers.pretrain`, and a folder cannot hold that. Pass it again."
            )
        for name, value in code_flags(self.plan).items():
            if name not in inputs.flags and not has_consent(name, value, home):
                raise ValueError(
                    f"The run in {home} uses {spell({name: value})}, which runs code. You have not given that flag for "
                    "this folder on this machine, so it is not taken from the record. Give it again if you trust it."
                )

    def start(self, folder: Path, step: int) -> Start:
        """For the run to go on in `folder` from `step`. Says what has changed."""
        self._check(step)
        earlier, inputs, values = self.earlier, self.inputs, self._values()
        contents = InputDigests(inputs, values, folder)
        swapped = self._swapped(contents)
        history = [(start, flags) for start, flags in earlier.history if start < step]
        if not history or history[-1][1] != self.flags or swapped:
            history.append((step, self.flags))
        record = replace(earlier, flags=self.flags, plan=self.plan, objects=self.objects, history=history)
        record = replace(record, command=inputs.command, paths=local_paths(values, folder), totals={}, pending={})
        origin = EarlierRun(contents.comparable(earlier), self.home, self._found, is_resumed=True) if step else None

        for name, (old, new) in self.changes.items():
            say(f"{_told(name, old, new)}.")
        for name in swapped:
            effect = (
                "The checkpoint's is used"
                if step and name in _FIXED.keys() - {"objective"}
                else "The run goes on with the new one"
            )
            warn(f"The {name} is not what it was when the run was last started. {effect}.")
        return Start(folder, contents.noted_in(record), values, origin or first_origin(values, inputs))
