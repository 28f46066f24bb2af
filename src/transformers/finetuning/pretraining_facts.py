"""What a comparison needs to know of how a model was pretrained. A fine-tuning run keeps a copy in its record."""

import json
import math
from pathlib import Path
from typing import Any

from safetensors import safe_open

from ..pretraining.folder.amend import HOW_FLAGS
from ..pretraining.folder.names import STATE_NAME
from ..pretraining.folder.record import RunRecord
from ..pretraining.folder.start import PATH_FLAGS, TRAINING_TEXT, VALIDATION_TEXT
from ..pretraining.settings.digests import digest
from ..pretraining.settings.flags import LOCATION_FLAGS, Flags, declared_defaults, hardware_flags


# They change neither the weights nor the score, or are compared by what they lead to.
_NOT_RECIPE = (*HOW_FLAGS, *LOCATION_FLAGS, "eval", "do_", "push_", "hub_", "report_to", "run_name", "per_device_eval")
_NOT_SHOWN = {
    *PATH_FLAGS,
    "test_file",
    "seed",
    "data_seed",
    "seeds",
    "untuned",
    "pretraining",
    "lanes",
    "zero_starts",
    "position_decay",
    "first_steps",
    "earlier_optimizer",
}


def read_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.is_file() else {}


def recipe_of(record: RunRecord) -> Flags:
    """The flags that make the run what it is, where they are not the declared ones."""
    hidden = (_NOT_SHOWN | hardware_flags(record.plan)) - {"config_name"}
    if record.kind == "pretraining":
        hidden -= {"model_name_or_path"}
    named = {name: text.split()[0] for name, text in record.objects.items() if not name.endswith("_dataset")}
    return named | {
        name: value
        for name, value in record.plan.items()
        if name not in hidden
        and not name.startswith(_NOT_RECIPE)
        and value not in (None, declared_defaults().get(name))
    }


def count_weights(folder: Path) -> int | None:
    total = 0
    for path in folder.glob("model*.safetensors"):
        with safe_open(path, "pt") as file:
            total += sum(math.prod(file.get_slice(name).get_shape()) for name in file.keys())
    return total or None


def tokenizer_digest(folder: Path) -> str | None:
    parts = read_json(folder / "tokenizer.json")
    name = read_json(folder / "tokenizer_config.json").get("tokenizer_class")
    return (
        digest([parts.get(part) for part in ("model", "normalizer", "pre_tokenizer")] if parts else name)
        if name
        else None
    )


def _text(record: RunRecord, names: tuple[str, ...]) -> list[Any]:
    return [record.contents.get(name) or record.plan.get(name) or record.objects.get(name) for name in names]


def pretraining_facts(folder: Path, record: RunRecord | None) -> dict[str, Any]:
    """Nothing is known of a model that is no pretraining run's. A resumed run's time is at its last part's speed."""
    if record is None or record.kind != "pretraining":
        return {}
    results = read_json(folder / "train_results.json")
    tokens = results.get("train_tokens") or record.totals.get("tokens")
    speed = results.get("train_tokens_per_second")
    validation = _text(record, VALIDATION_TEXT)
    held_out = [*_text(record, TRAINING_TEXT), *map(record.plan.get, ("hold_out", "validation_split_percentage"))]
    return {
        "seed": record.plan.get("seed", declared_defaults()["seed"]),
        "tokens": tokens,
        "seconds": tokens / speed if tokens and speed else None,
        "recipe": recipe_of(record) | {"steps": read_json(folder / STATE_NAME).get("global_step")},
        "untuned": record.plan.get("untuned", []),
        "code": record.contents.get("model_class") or record.contents.get("model"),
        "text": digest(_text(record, TRAINING_TEXT)),
        "scored_text": digest(validation if any(validation) else held_out, record.contents.get("transform")),
    }
