"""Each family that converts or ties its weights, shrunk until it is cheap. None is run, only saved and loaded."""

import gc
import itertools
import tempfile
from collections import defaultdict

import peft
import pytest
import torch

import transformers
from tests.trainer.weights_helper import lora, warnings_said, weights
from transformers import CONFIG_MAPPING, PreTrainedConfig, ResNetConfig, Trainer, TrainingArguments
from transformers.conversion_mapping import get_checkpoint_conversion_mapping, get_model_conversion_mapping
from transformers.models.auto import modeling_auto
from transformers.testing_utils import slow
from transformers.trainer_weights.beside_adapters import save_beside_adapters


MOST_PARAMETERS = 70_000_000
LAYERS = ("hidden_layers", "num_layers", "coder_layers", "depth", "n_layer", "n_layers")
COUNTS = {"experts": 4, "vocab_size": 128, "positions": 64, "embeddings": 64, "token_id": 3, "token_index": 3}
COUNTS |= {"first_k_dense_replace": 1, "num_dense_layers": 1, "n_group": 1, "topk_group": 1, "experts_per_tok": 2}
WIDTHS = ("_size", "_dim", "d_model", "d_ff", "n_embd", "_channels", "_rank", "width", "dim_ff")
# For settings whose default is `None`.
UNSET = {"head_dim": 16, "vocab_size": 128, "n_routed_experts": 4, "n_shared_experts": 1, "num_key_value_heads": 2}
SMALL_VISION = {"hidden_size": 32, "num_attention_heads": 2}
SETTINGS = {
    "aya_vision": {"vision_config": SMALL_VISION},
    "kimi_k25": {"vision_config": SMALL_VISION},
    "ernie4_5_vl_moe": {"text_config": {"hidden_size": 120, "num_attention_heads": 1, "num_key_value_heads": 1}},
    "granitemoehybrid": {"hidden_size": 64, "mamba_n_heads": 8},
    "lfm2_moe": {"num_hidden_layers": 4, "layer_types": ["conv", "full_attention"] * 2},
} | {
    name: {"backbone_config": ResNetConfig(hidden_sizes=[32] * 4, depths=[1] * 4, out_indices=[1, 2, 3, 4])}
    for name in ("detr", "conditional_detr", "deformable_detr", "dab-detr", "table-transformer")
}


def shrink(config, divisor, narrowest, cuts_layers):
    """Cuts the counts, and divides the widths alike so that they may still fit each other."""
    values, layers = vars(config), getattr(config, "num_hidden_layers", None)
    for name, value in list(values.items()):
        if isinstance(value, PreTrainedConfig):
            shrink(value, divisor, narrowest, cuts_layers)
        elif value is None and name in UNSET:
            values[name] = UNSET[name]
        elif isinstance(value, list) and cuts_layers and len(value) == layers > 4:
            values[name] = value[:3] + value[-1:]
        elif isinstance(value, list) and name == "depths":
            values[name] = [min(each, 2) for each in value]
        elif type(value) is not int:
            continue
        elif name.endswith(LAYERS):
            values[name] = min(value, 4) if cuts_layers else value
        elif counts := [count for part, count in COUNTS.items() if name.endswith(part) or name.startswith(part)]:
            values[name] = min(value, *counts)
        elif name.endswith(WIDTHS) and value >= narrowest and not name.startswith(("image", "patch")):
            values[name] = max(value // divisor, 16 if "head" in name else 1)
    return config


def build_tiny(model_class, model_type):
    for cuts_layers, divisor, narrowest in itertools.product((True, False), (16, 4), (128, 1024)):
        try:
            config = CONFIG_MAPPING[model_type](**SETTINGS.get(model_type, {}))
            config = shrink(config, divisor, narrowest, cuts_layers)
            config.validate()
            with torch.device("meta"):
                size = sum(each.numel() for each in model_class(config).state_dict().values())
            if size <= MOST_PARAMETERS:
                return model_class(config)
        except ImportError:
            return None
        except Exception:  # These sizes do not fit each other.
            continue
    return None


def model_classes():
    """For each model type, one class with a head if there is one, and each class that has conversions of its own."""
    names = defaultdict(list)
    for table in (each for name, each in vars(modeling_auto).items() if name.endswith("_MAPPING_NAMES")):
        for model_type, listed in table.items():
            names[model_type] += [listed] if isinstance(listed, str) else listed
    for model_type in sorted(names.keys() & set(CONFIG_MAPPING.keys())):
        classes = [getattr(transformers, name, None) for name in dict.fromkeys(names[model_type])]
        classes = [each for each in classes if isinstance(each, type) and issubclass(each, torch.nn.Module)]
        fitting = [each for each in classes if each.config_class is CONFIG_MAPPING[model_type]]
        heads = [each for each in fitting if "For" in each.__name__ or "Head" in each.__name__]
        chosen = (heads or fitting)[:1] + [
            each for each in fitting if get_checkpoint_conversion_mapping(each.__name__)
        ]
        yield from ((model_type, each) for each in dict.fromkeys(chosen))


def find_fault(model, names):
    """Saves `model`, and loads it both ways over other values of the tensors that `names` lists."""

    def scramble():
        for name, tensor in model.state_dict().items():
            if name in names and tensor.is_floating_point():
                tensor.uniform_()

    with tempfile.TemporaryDirectory() as folder:
        trainer = Trainer(model, TrainingArguments(folder, use_cpu=True))
        trainer.state.best_model_checkpoint = folder
        scramble()
        expected = weights(model)
        try:
            trainer.save_model()
            save_beside_adapters(trainer, folder)
            for load in (lambda: trainer._load_from_checkpoint(folder), trainer._load_best_model):
                scramble()
                with warnings_said() as said:
                    load()
                if said := said + [name for name, each in weights(model).items() if not each.equal(expected[name])]:
                    return str(said)
        except Exception as error:
            return repr(error)
    return None


def with_lora(model):
    linear = [name for name, each in model.named_modules() if type(each) is torch.nn.Linear and name.count(".") > 2]
    return peft.get_peft_model(model, lora(target_modules=linear), "mine")


def sweep(model_type, model_class):
    """Yields what was tried, and its fault or `None`."""
    model = build_tiny(model_class, model_type)
    if model is None:
        yield "not built", None
        return
    is_converted = bool(get_model_conversion_mapping(model, add_legacy=False))
    if is_converted or model.all_tied_weights_keys:
        names = model.state_dict().keys() - model._keys_to_ignore_on_save
        yield "converted" if is_converted else "only tied", find_fault(model, names)
    if is_converted:
        try:
            model = with_lora(model)
        except Exception:  # PEFT refuses some layers.
            return
        yield "with LoRA", find_fault(model, {name for name in model.state_dict() if ".lora_" in name})


@slow
@pytest.mark.sweep
def test_loading_is_the_inverse_of_saving(monkeypatch, request):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    request.addfinalizer(gc.unfreeze)
    tried, faults = defaultdict(list), {}
    for model_type, model_class in model_classes():
        gc.collect()
        gc.freeze()
        for kind, fault in sweep(model_type, model_class):
            tried[kind].append(model_type)
            faults |= {(model_class.__name__, kind): fault} if fault else {}
            print("SWEPT", model_type, model_class.__name__, kind, (fault or "ok")[:600], flush=True)
    print({kind: f"{len(types)} classes of {len(set(types))} model types" for kind, types in tried.items()})
    assert faults == {}
    assert len(tried["converted"]) > 200 and len(tried["only tied"]) > 80
