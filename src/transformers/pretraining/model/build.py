"""Builds the model of a run, in the library's class or the user's own, and never in another than its folder names."""

import importlib
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from ...configuration_utils import PreTrainedConfig
from ...generation import GenerationConfig
from ...modeling_utils import PreTrainedModel
from ...models.auto.configuration_auto import CONFIG_MAPPING, AutoConfig
from ...models.auto.modeling_auto import AutoModelForSequenceClassification
from ...tokenization_utils_base import PreTrainedTokenizerBase
from ...trainer_weights.fsdp_layouts import SHARDED_MODEL_NAME, load_by_name
from ...utils import GENERATION_CONFIG_NAME
from ..console import say, warn
from ..families import (
    FAMILIES,
    LIBRARY_TYPE_KEY,
    OTHERS,
    built_anew,
    family_of,
    family_of_config,
    plain_outline,
    saved_type,
)
from ..folder.record import RunRecord
from ..settings.arguments import ModelArguments
from ..settings.flags import LIVE_OVERRIDES, parse_overrides
from ..settings.sizes import SIZES
from .config import all_configs, override, sized
from .short_head import drop_short_head
from .token_ids import configure_for


# Names that old checkpoints give to today's classes.
_OLD_CLASS_NAMES = ("T5WithLMHeadModel",)


def _is_librarys(class_name: str) -> bool:
    name = re.sub("^(Flax|TF)", "", class_name)
    return name in _OLD_CLASS_NAMES or name in importlib.import_module(__name__.partition(".")[0]).__all__


def _require_trainable(model_type: str, config: PreTrainedConfig | None, what: str) -> None:
    kind = family_of(model_type).architecture
    if model_type not in kind.types or (config is not None and not kind.fits(config)):
        classes = " or ".join(each.architecture.auto_class.__name__ for each in OTHERS)
        raise ValueError(
            f"{what} is not {kind.name if model_type in kind.types else 'a language model'}. Choose one of "
            f"{', '.join(FAMILIES)}, or another type of {classes}."
        )


@dataclass
class ModelBuilder:
    """
    Attributes:
        args (`ModelArguments`): The flags.
        own_class (`type`, *optional*): The class to build, if the user names one.
        classifies (`bool`): Whether the library's class to build is the one that classifies a text.
    """

    args: ModelArguments
    own_class: Any = None
    classifies: bool = False

    def __post_init__(self) -> None:
        own = self.own_class
        if own is not None and not (isinstance(own, type) and issubclass(own, PreTrainedModel) and own.config_class):
            raise ValueError(
                f"--model_class must be a subclass of a library's model or of PreTrainedModel, not {own!r}."
            )

    @property
    def _trust(self) -> dict[str, Any]:
        return {} if self.own_class else {"trust_remote_code": self.args.trust_remote_code}

    def _refuse_unknown_class(self, source: str, follows_auto_map: bool = True) -> dict[str, Any]:
        """The Auto classes may build a plain T5 in place of a subclass. Returns the content of the saved config."""
        saved, _ = PreTrainedConfig.get_config_dict(source, **self.args.hub)
        auto_class = (kind := family_of(saved_type(saved)).architecture).auto_class
        added = auto_class._model_mapping._extra_content.values()
        registered = [each.__name__ for each in added if not each.is_remote_code()]
        remote = saved.get("auto_map", {}).get(auto_class.__name__)
        if remote and follows_auto_map and remote.rpartition(".")[2] not in registered:
            if not self.args.trust_remote_code:
                raise ValueError(
                    f"{source} has a model class of its own, {remote}. Pass --trust_remote_code to run that code, or "
                    "name a class in --model_class."
                )
            return saved
        names = [
            name for name in saved.get("architectures") or () if LIBRARY_TYPE_KEY in saved or not _is_librarys(name)
        ]
        # A class of one's own may have the name of the library's.
        record = RunRecord.peek(source)
        if record and record.trains and (named := record.flags.get("model_class")):
            names += [] if named.startswith("transformers:") else [named.rpartition(":")[2]]
        if unknown := [name for name in names if name not in registered]:
            plain = kind.types.get(saved_type(saved), "T5ForConditionalGeneration")
            raise ValueError(
                f"{source} holds a {unknown[0]} that is not the library's. Name it with --model_class "
                f"module:{unknown[0]}, or pass --model_class transformers:{plain} for a plain one."
            )
        return saved

    def _load_config(self, source: str) -> PreTrainedConfig:
        if self.own_class:
            return self.own_class.config_class.from_pretrained(source, name_or_path=source, **self.args.hub)
        saved = self._refuse_unknown_class(source)
        if "model_type" not in saved and LIBRARY_TYPE_KEY in saved and not self.args.trust_remote_code:
            # The user has registered the class for one of the library's configs.
            return CONFIG_MAPPING[saved_type(saved)].from_pretrained(source, name_or_path=source, **self.args.hub)
        config = AutoConfig.from_pretrained(source, **self.args.hub, **self._trust)
        is_own = hasattr(config, "auto_map") or not type(config).__module__.startswith("transformers.")
        if not is_own:
            _require_trainable(config.model_type, config, f"{source}, of type {config.model_type},")
        return config

    def config(self, model_type: str) -> PreTrainedConfig:
        """The config that the flags describe, or else a tiny one of `model_type`."""
        args = self.args
        config_class = self.own_class.config_class if self.own_class else CONFIG_MAPPING[model_type]
        if source := args.config_name or args.model_name_or_path:
            config = self._load_config(source)
            if args.config_name and args.model_name_or_path and not self.own_class:
                self._refuse_unknown_class(args.model_name_or_path, follows_auto_map=hasattr(config, "auto_map"))
        elif args.size:
            family = family_of(model_type)
            config = sized(config_class(**family.defaults), SIZES[args.size], family.is_gated)
        elif args.model_type:
            _require_trainable(args.model_type, None, f"--model_type {args.model_type}")
            config = config_class(**family_of(args.model_type).defaults)
            if not self.own_class:
                _require_trainable(args.model_type, config, f"--model_type {args.model_type}")
        elif tiny := family_of(model_type).tiny:
            say("No model or config is named, so a tiny one is trained.")
            config = config_class.from_dict(dict(tiny))
        else:
            raise ValueError(f"There is no tiny model of type {model_type}. Name a config in --config_name.")
        if args.model_type not in (None, config.model_type):
            warn(f"--model_type {args.model_type} is not used: the config is of type {config.model_type}.")
        return override(config, parse_overrides(args.config_overrides))

    def saved_config(self, folder: str) -> PreTrainedConfig:
        """The config that a run saved in `folder`, with those of the overrides that can change in a run."""
        overrides = parse_overrides(self.args.config_overrides)
        return override(
            self._load_config(folder), {name: overrides[name] for name in overrides.keys() & LIVE_OVERRIDES}
        )

    def _loader(self, config: PreTrainedConfig) -> Any:
        pretraining = family_of_config(config).architecture.auto_class
        return self.own_class or (AutoModelForSequenceClassification if self.classifies else pretraining)

    def from_config(self, config: PreTrainedConfig) -> Any:
        if self.own_class:
            return self.own_class._from_config(config, dtype=torch.float32)
        return self._loader(config).from_config(config, dtype=torch.float32, **self._trust)

    def build(self, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase) -> Any:
        """The model that a run begins with."""
        if source := self.args.model_name_or_path:
            return self.pretrained(config, source)[0]
        configure_for(config, tokenizer)
        model = self.from_config(config)
        if initialize := family_of_config(config).initialize:
            initialize(model)
        return _with_decoder_cache(model)

    def pretrained(self, config: PreTrainedConfig, source: str, **options: Any) -> tuple[Any, set[str]]:
        """The model with the weights of `source`, and the names of those that it could not take from there."""
        if Path(source, SHARDED_MODEL_NAME).is_dir():
            return self._from_shards(config, source), set()
        options |= self.args.hub | self._trust
        model, loading = self._loader(config).from_pretrained(
            source, config=config, dtype=torch.float32, output_loading_info=True, **options
        )
        start_added_weights(model, loading["missing_keys"])
        return _with_decoder_cache(model), {
            *loading["missing_keys"],
            *(name for name, *_ in loading["mismatched_keys"]),
        }

    def outline(self, config: PreTrainedConfig) -> Any:
        """The model without any memory for its weights, which shows at once whether it can be built."""
        config = deepcopy(config)
        for part in all_configs(config):
            # The tokenizer's will take its place, and it may lie beyond an overridden vocabulary.
            part.pad_token_id = 0
        try:
            with torch.device("meta"):
                return self.from_config(config)
        except (AssertionError, AttributeError, ImportError, RuntimeError, ValueError) as error:
            raise ValueError(f"No {config.model_type} model can be built from this config: {error}") from error

    def rebuild(self, config: PreTrainedConfig, folder: str) -> Any:
        """The model that is saved in `folder`, without its weights yet."""
        model = _with_decoder_cache(self.from_config(config))
        if Path(folder, GENERATION_CONFIG_NAME).is_file():
            model.generation_config = GenerationConfig.from_pretrained(folder)
        return model

    def _from_shards(self, config: PreTrainedConfig, folder: str) -> Any:
        if self.classifies:
            raise ValueError(f"{folder} is a sharded checkpoint. To classify, name the folder of a finished run.")
        load_by_name(model := self.rebuild(config, folder), folder)
        return model

    def load(self, folder: str) -> Any:
        """The model in `folder` or on the Hub, for use."""
        config = self._load_config(folder)
        if Path(folder, SHARDED_MODEL_NAME).is_dir():
            return self._from_shards(config, folder).eval()
        return self._loader(config).from_pretrained(folder, config=config, **self.args.hub, **self._trust)


def start_added_weights(model: Any, missing: Collection[str]) -> None:
    """
    Of the weights that were `missing` from a file, those that a variant adds get the values that its `__init__` gives
    them. `from_pretrained` leaves whatever was in memory in a gate, and draws a matrix that was meant to be zero.
    """
    plain = plain_outline(model.config) if missing else None
    added = set(missing) - (plain.state_dict().keys() if plain else set())
    if added and (new := built_anew(type(model), model.config, "cpu")):
        model.load_state_dict({name: each for name, each in new.state_dict().items() if name in added}, strict=False)


def _with_decoder_cache(model: Any) -> Any:
    """
    A decoder keeps its own copy of `use_cache`, which changes how its attention rounds. Trainer saves `False` into each
    checkpoint, so without this a resumed run would not end on the unbroken run's bits.
    """
    for part in model.children():
        if getattr(getattr(part, "config", None), "is_decoder", False):
            part.config.use_cache = True
    return model


@contextmanager
def left_ordinary(model: Any) -> Iterator[None]:
    """
    Afterwards `model` returns its logits again, and computes in its own precision. Another Trainer will also prepare
    it anew: accelerate would not wrap it for several processes a second time.
    """
    changed = ("fast_training", "returns_mean_loss", "forward")
    own = {name: vars(model)[name] for name in changed if name in vars(model)}
    try:
        yield
    finally:
        drop_short_head(model)
        for name in (*changed, "_original_forward", "_is_accelerate_prepared"):
            vars(model).pop(name, None)
        vars(model).update(own)


def require_same_class(model: Any, folder: str) -> None:
    """Two classes can have the same weights and compute something else with them."""
    saved = PreTrainedConfig.get_config_dict(folder)[0].get("architectures") or [type(model).__name__]
    if type(model).__name__ not in saved:
        raise ValueError(
            f"{folder} was saved by {saved[0]}, so a resume cannot go on with {type(model).__name__}. Use that class, "
            "or start a new run from these weights with --model_name_or_path."
        )


def load_weights(model: Any, folder: Path) -> None:
    """Loads what `model` itself saved. It may be an object that `from_pretrained` could not make again."""
    for file in folder.glob("model*.safetensors"):
        model.load_state_dict(load_file(file), strict=False)
