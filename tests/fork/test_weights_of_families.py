"""Each family that converts or ties its weights, shrunk until it is cheap. None of them is run, only saved and loaded."""

import json
import tempfile
from collections import defaultdict
from unittest.mock import patch

import torch

import transformers
from tests.trainer.weights_helper import WeightsCase, assert_same, warnings_said, weights
from transformers import CONFIG_MAPPING, Trainer, TrainingArguments
from transformers.conversion_mapping import get_checkpoint_conversion_mapping, get_model_conversion_mapping
from transformers.models.auto import modeling_auto
from transformers.testing_utils import require_torch, slow


MOST_PARAMETERS = 40_000_000
COUNTS = {"layers": 4, "depth": 2, "experts": 4, "n_layer": 2, "vocab_size": 128, "positions": 64, "embeddings": 64}
WIDTHS = ("_size", "_dim", "d_model", "d_ff", "n_embd", "_channels", "_rank", "width")
FIXED = {"first_k_dense_replace": 1, "num_dense_layers": 1, "n_group": 1, "topk_group": 1, "num_experts_per_tok": 2}


def shrink(config, divisor):
    """Cuts the counts, and divides the widths alike so that they still fit each other."""
    values = vars(config)
    layers = getattr(config, "num_hidden_layers", None)
    for name, value in list(values.items()):
        if isinstance(value, transformers.PreTrainedConfig):
            shrink(value, divisor)
        elif isinstance(value, list) and len(value) == layers and layers > COUNTS["layers"]:
            values[name] = value[:3] + value[-1:]
        elif isinstance(value, list) and name == "depths":
            values[name] = [min(each, 2) for each in value]
        elif type(value) is not int:
            continue
        elif name in FIXED:
            values[name] = min(value, FIXED[name])
        elif name.endswith(("token_id", "token_index")):
            values[name] = min(value, 3)
        elif count := next((count for end, count in COUNTS.items() if name.endswith(end) or "vocab" in name and end == "vocab_size"), None):
            values[name] = min(value, count)
        elif name.endswith(WIDTHS) and value >= 128 and not name.startswith(("image", "patch")):
            values[name] = max(value // divisor, 16 if "head" in name else 1)
    return config


def tiny_config(model_class, model_type):
    for divisor in (16, 8, 4, 2, 1):
        try:
            config = shrink(CONFIG_MAPPING[model_type](), divisor)
            with torch.device("meta"):
                model = model_class(config)
            config.validate()
        except Exception:  # These sizes do not fit each other, or the family needs a package or a download.
            continue
        if sum(each.numel() for each in model.state_dict().values()) <= MOST_PARAMETERS:
            return config, bool(get_model_conversion_mapping(model, add_legacy=False) or model.all_tied_weights_keys)
        break
    return None, True


def model_classes():
    """For each model type, one class with a head if there is one, and each class that has conversions of its own."""
    names = defaultdict(list)
    for table in (each for name, each in vars(modeling_auto).items() if name.endswith("_MAPPING_NAMES")):
        for model_type, listed in table.items():
            listed = [listed] if isinstance(listed, str) else listed
            names[model_type] += [name for name in listed if not name.endswith("Config")]
    for model_type, listed in sorted(names.items()):
        heads = [name for name in listed if "For" in name or "Head" in name]
        chosen = (heads or listed)[:1] + [name for name in listed if get_checkpoint_conversion_mapping(name)]
        yield from ((model_type, name) for name in dict.fromkeys(chosen) if model_type in CONFIG_MAPPING)


def scramble(model):
    saved = model.state_dict().keys() - model._keys_to_ignore_on_save
    for name, tensor in model.state_dict().items():
        if name in saved and tensor.is_floating_point():
            tensor.uniform_()


def round_trip(model):
    """Returns what went wrong, or `None`."""
    with tempfile.TemporaryDirectory() as folder:
        trainer = Trainer(model, TrainingArguments(folder, use_cpu=True))
        trainer.state.best_model_checkpoint = folder
        scramble(model)
        expected = weights(model)
        try:
            trainer.save_model()
        except Exception as error:
            return f"cannot be saved: {error!r}"
        for load in (lambda: trainer._load_from_checkpoint(folder), trainer._load_best_model):
            scramble(model)
            try:
                with warnings_said() as said:
                    load()
                wrong = [name for name, value in model.state_dict().items() if not torch.equal(value, expected[name])]
            except Exception as error:
                return repr(error)
            if wrong or said:
                return f"{wrong} {said}"
    return None


@slow
@require_torch
class FamiliesTest(WeightsCase):
    def test_loading_is_the_inverse_of_saving(self):
        self.enterContext(patch("huggingface_hub.constants.HF_HUB_OFFLINE", True))
        restored, not_built, faults = [], [], {}
        for model_type, name in model_classes():
            model_class = getattr(transformers, name, None)
            config, is_concerned = tiny_config(model_class, model_type)
            if config is None:
                not_built.append(name)
            elif is_concerned and (fault := round_trip(model_class(config))):
                faults[name] = fault
            elif is_concerned:
                restored.append(model_type)
        print(f"{len(restored)} classes of {len(set(restored))} model types. Not built: {not_built}")
        self.assertEqual(faults, {})
        self.assertGreater(len(restored), 250)
