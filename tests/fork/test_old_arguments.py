"""The arguments that TrainingArguments had up to release 4."""

import copy
import inspect
import json
import pickle
from abc import ABC
from dataclasses import dataclass, fields, replace

import pytest
from accelerate.state import AcceleratorState

from transformers import HfArgumentParser, Seq2SeqTrainingArguments, TrainingArguments
from transformers.old_spellings.argument_table import OLD_ARGUMENTS, Kept


pytestmark = pytest.mark.filterwarnings("ignore:Written for an older release")
no_warning = pytest.mark.filterwarnings("error::FutureWarning")

SAME = [
    ({"per_gpu_train_batch_size": 3}, {"per_device_train_batch_size": 3}),
    ({"per_gpu_eval_batch_size": 5}, {"per_device_eval_batch_size": 5}),
    ({"evaluation_strategy": "epoch"}, {"eval_strategy": "epoch"}),
    ({"evaluate_during_training": True}, {"eval_strategy": "steps"}),
    ({"no_cuda": True}, {"use_cpu": True}),
    ({"warmup_ratio": 0.25}, {"warmup_steps": 0.25}),
    ({"group_by_length": True}, {"train_sampling_strategy": "group_by_length"}),
    ({"adafactor": True}, {"optim": "adafactor"}),
    ({"include_inputs_for_metrics": True}, {"include_for_metrics": ["inputs"]}),
    ({"tpu_metrics_debug": True}, {"debug": "tpu_metrics_debug"}),
    ({"include_tokens_per_second": True}, {"include_num_input_tokens_seen": True}),
    ({"torchdynamo": "eager"}, {"torch_compile_backend": "eager"}),
    ({"push_to_hub_token": "secret"}, {"hub_token": "secret"}),
    ({"push_to_hub_model_id": "tiny", "push_to_hub_organization": "lab"}, {"hub_model_id": "lab/tiny"}),
    ({"push_to_hub_organization": "lab"}, {"hub_model_id": "lab/out"}),
    (
        {"split_batches": True, "dispatch_batches": False},
        {"accelerator_config": {"split_batches": True, "dispatch_batches": False}},
    ),
    ({"fsdp_min_num_params": 9}, {"fsdp_config": {"min_num_params": 9, "auto_wrap_policy": "SIZE_BASED_WRAP"}}),
    ({"fsdp_transformer_layer_cls_to_wrap": "Block"}, {"fsdp_config": {"transformer_layer_cls_to_wrap": "Block"}}),
]


@dataclass
class Distillation(Seq2SeqTrainingArguments, ABC):
    temperature: float = 2.0

    def __post_init__(self):
        super().__post_init__()


class ByHand(Distillation):
    def __init__(self, *args, alpha=0.5, **kwargs):
        super().__init__(*args, **kwargs)
        self.alpha = alpha


@dataclass
class Script:
    overwrite_output_dir: bool = False
    warmup_ratio: str = "its own"


@pytest.fixture(autouse=True)
def fresh_state():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def parse(line, *types, **options):
    return HfArgumentParser([*types, TrainingArguments]).parse_args_into_dataclasses(line.split(), **options)


@pytest.mark.parametrize("old, new", SAME, ids=lambda arguments: "+".join(arguments))
def test_each_means_what_todays_spelling_does(old, new):
    expected = TrainingArguments("out", **new)
    with pytest.warns(FutureWarning) as said:
        built = TrainingArguments("out", **old)
    (warning,) = said
    assert all(name in str(warning.message) for name in [*old, *new]) and "secret" not in str(warning.message)
    assert warning.filename == __file__

    (typed,) = parse(" ".join(f"--{name} {value}" for name, value in ({"output_dir": "out"} | old).items()))
    (read,) = HfArgumentParser(TrainingArguments).parse_dict({"output_dir": "out", **old})
    for args in (built, typed, read, replace(TrainingArguments("out"), **old), TrainingArguments("out", **old, **new)):
        assert args.to_dict() == expected.to_dict() and args.hub_token == expected.hub_token
        assert {name: getattr(args, name) for name in old} == old


@pytest.mark.parametrize("name", [name for name, row in OLD_ARGUMENTS.items() if isinstance(row, Kept)])
def test_one_without_a_field_warns_and_is_kept(name):
    row = OLD_ARGUMENTS[name]
    value = not row.default if row.kind is bool else row.kind(7)
    with pytest.warns(FutureWarning, match=name):
        args = TrainingArguments("out", report_to="none", **{name: value})
    assert args.to_dict() == TrainingArguments("out").to_dict()
    for each in (args, copy.deepcopy(args), pickle.loads(pickle.dumps(args)), replace(args, seed=1)):
        assert getattr(each, name) == value
    assert b"old_spellings" not in pickle.dumps(args), "Stock could not open it."


@pytest.mark.parametrize("cls", [Seq2SeqTrainingArguments, Distillation, ByHand])
def test_subclasses(cls):
    with pytest.warns(FutureWarning) as said:
        args = cls("out", evaluation_strategy="steps", logging_steps=7, overwrite_output_dir=True, warmup_ratio=1)
    assert len(said) == 1
    assert (args.eval_steps, args.do_eval, args.overwrite_output_dir) == (7, True, True)
    assert args.get_warmup_steps(40) == 40
    with pytest.raises(TypeError, match="evaluation_stratgey"):
        cls("out", evaluation_stratgey="steps")


@pytest.mark.parametrize(
    "arguments",
    [
        {"per_gpu_train_batch_size": 4, "per_device_train_batch_size": 8},
        {"evaluation_strategy": "steps", "eval_strategy": "no"},
        {"evaluation_strategy": "no", "evaluate_during_training": True},
        {"no_cuda": True, "use_cpu": False},
        {"warmup_ratio": 0.1, "warmup_steps": 500},
        {"adafactor": True, "optim": "sgd"},
        {"warmup_ratio": 100},
    ],
    ids="+".join,
)
def test_a_disagreement_is_an_error(arguments):
    with pytest.raises(ValueError, match="warmup_steps|disagrees"):
        TrainingArguments("out", **arguments)
    with pytest.raises(ValueError, match="warmup_steps|disagrees"):
        parse(" ".join(f"--{name}={value}" for name, value in arguments.items()))


def test_what_was_left_at_its_default_disagrees_with_nothing():
    assert TrainingArguments(warmup_ratio=0.1, warmup_steps=0).get_warmup_steps(50) == 5
    assert TrainingArguments(warmup_ratio=0.0, warmup_steps=9).get_warmup_steps(50) == 9
    assert TrainingArguments(per_gpu_train_batch_size=None, per_device_train_batch_size=2).train_batch_size == 2
    assert TrainingArguments(adafactor=False, optim="sgd").optim == "sgd"


def test_old_values():
    args = TrainingArguments(optim="adamw_hf", report_to=None)
    assert (args.optim, args.report_to) == ("adamw_torch", [])


def test_a_copy_or_an_assignment_changes_either_spelling():
    args = TrainingArguments("out", per_gpu_train_batch_size=2, group_by_length=True)
    assert replace(args, per_device_train_batch_size=6).per_gpu_train_batch_size == 6
    assert replace(args, per_gpu_train_batch_size=5).train_batch_size == 5
    assert replace(args, group_by_length=False).train_sampling_strategy == "random"
    with pytest.warns(FutureWarning, match="warmup_steps"):
        args.warmup_ratio = 0.5
    assert args.get_warmup_steps(10) == 5


def test_flags_beside_the_scripts_own(tmp_path):
    with pytest.warns(FutureWarning) as said:
        script, args, rest = parse(
            "--overwrite_output_dir --no-cuda --warmup_ratio x --no_save_safetensors --logging_dir logs --other 1",
            Script,
            return_remaining_strings=True,
        )
    assert len(said) == 1 and rest == ["--other", "1"]
    assert script == Script(True, "x")
    assert (args.use_cpu, args.warmup_steps, args.save_safetensors) == (True, 0, False)
    assert args.report_to == ["tensorboard"]

    (tmp_path / "flags.json").write_text(json.dumps({"warmup_ratio": "x", "evaluation_strategy": "epoch"}))
    script, args = HfArgumentParser([Script, TrainingArguments]).parse_json_file(tmp_path / "flags.json")
    assert (script.warmup_ratio, args.warmup_steps, args.eval_strategy) == ("x", 0, "epoch")
    with pytest.raises(ValueError, match="not used"):
        parse("--evaluation_stratgey steps")


@no_warning
def test_todays_script_sees_no_change():
    @dataclass
    class Own(TrainingArguments):
        adafactor: bool = False

    (args,) = HfArgumentParser(Own).parse_args_into_dataclasses(["--adafactor"])
    assert args.adafactor and args.optim == TrainingArguments().optim
    assert replace(args, seed=1).overwrite_output_dir is False
    for cls in (TrainingArguments, Seq2SeqTrainingArguments):
        assert list(inspect.signature(cls).parameters) == [field.name for field in fields(cls) if field.init]
    assert "evaluation_strategy" not in HfArgumentParser(TrainingArguments).format_help()
    assert not vars(TrainingArguments()).keys() & OLD_ARGUMENTS.keys() and not hasattr(args, "absent")
