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

from ..configuration_utils import PreTrainedConfig
from ..generation import GenerationConfig
from ..modeling_utils import PreTrainedModel
from ..models.auto.configuration_auto import CONFIG_MAPPING, AutoConfig
from ..models.auto.modeling_auto import MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES, AutoModelForSeq2SeqLM
from ..tokenization_utils_base import PreTrainedTokenizerBase
from ..trainer_weights.fsdp_layouts import SHARDED_MODEL_NAME, load_by_name
from ..utils import CONFIG_NAME, GENERATION_CONFIG_NAME
from .arguments import ModelArguments
from .families import FAMILIES, family_of, library_type
from .fitting import configure_for
from .overrides import LIVE_OVERRIDES, all_configs, override, parse_overrides
from .record import RunRecord
from .report import say, warn
from .tuned_init import can_be_tuned, tune_initial_values


# Names that old checkpoints give to today's classes.
_OLD_CLASS_NAMES = ("T5WithLMHeadModel",)


def _is_librarys(class_name: str) -> bool:
    name = re.sub("^(Flax|TF)", "", class_name)
    return name in _OLD_CLASS_NAMES or name in dir(importlib.import_module(__name__.partition(".")[0]))


def _registered_names() -> Collection[str]:
    """The classes that the program has made known with `AutoModelForSeq2SeqLM.register`."""
    mapping: Any = AutoModelForSeq2SeqLM._model_mapping
    return [each.__name__ for each in mapping._extra_content.values()]


def _require_text_to_text(model_type: str, config: PreTrainedConfig | None, what: str) -> None:
    is_known = model_type in MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
    if not is_known or (config is not None and not config.is_encoder_decoder):
        raise ValueError(
            f"{what} is not an encoder-decoder for text. Choose one of {', '.join(FAMILIES)}, or another type of "
            "AutoModelForSeq2SeqLM."
        )


@dataclass
class ModelBuilder:
    """
    Attributes:
        args (`ModelArguments`): The flags.
        own_class (`type`, *optional*): The class to build, if the user names one.
    """

    args: ModelArguments
    own_class: Any = None

    def __post_init__(self) -> None:
        own = self.own_class
        if own is not None and not (isinstance(own, type) and issubclass(own, PreTrainedModel) and own.config_class):
            raise ValueError(
                f"--model_class must be a subclass of a library's model or of PreTrainedModel, not {own!r}."
            )

    @property
    def hub(self) -> dict[str, Any]:
        return {"cache_dir": self.args.cache_dir, "token": self.args.token}

    @property
    def _trust(self) -> dict[str, Any]:
        return {} if self.own_class else {"trust_remote_code": self.args.trust_remote_code}

    def _refuse_unknown_class(self, source: str) -> None:
        """The Auto classes go by `model_type`, so they would build a plain T5 in place of a subclass."""
        saved, _ = PreTrainedConfig.get_config_dict(source, **self.hub)
        if remote := saved.get("auto_map", {}).get(AutoModelForSeq2SeqLM.__name__):
            if not self.args.trust_remote_code:
                raise ValueError(
                    f"{source} has a model class of its own, {remote}. Pass --trust_remote_code to run that code, or "
                    "name a class in --model_class."
                )
            return
        names = [name for name in saved.get("architectures") or () if not _is_librarys(name)]
        # A class of one's own may have the name of the library's.
        record = RunRecord.peek(source)
        if record and record.trains and (named := record.flags.get("model_class")):
            names += [] if named.startswith("transformers:") else [named.rpartition(":")[2]]
        if unknown := [name for name in names if name not in _registered_names()]:
            raise ValueError(
                f"{source} is of the class {unknown[0]}, which is not in the library. Name it with --model_class "
                f"module:{unknown[0]}, or pass --model_class transformers:T5ForConditionalGeneration for a plain T5."
            )

    def _load_config(self, source: str) -> PreTrainedConfig:
        if self.own_class:
            return self.own_class.config_class.from_pretrained(source, name_or_path=source, **self.hub)
        self._refuse_unknown_class(source)
        config = AutoConfig.from_pretrained(source, **self.hub, **self._trust)
        is_own = hasattr(config, "auto_map") or not type(config).__module__.startswith("transformers.")
        if not is_own:
            _require_text_to_text(config.model_type, config, f"{source}, of type {config.model_type},")
        return config

    def model_type(self, default: str, checkpoint: str | None = None) -> str:
        """The library's type that the model is of or derives from. No code is run to find that out."""
        if self.own_class:
            return library_type(self.own_class.config_class)
        args = self.args
        has_config = checkpoint and not args.model_type and Path(checkpoint, CONFIG_NAME).is_file()
        source = args.config_name or args.model_name_or_path or (checkpoint if has_config else None)
        name = PreTrainedConfig.get_config_dict(source, **self.hub)[0].get("model_type") if source else args.model_type
        return (
            library_type(CONFIG_MAPPING[name] if name and name in CONFIG_MAPPING else None)
            if name or source
            else default
        )

    def config(self, model_type: str) -> PreTrainedConfig:
        """The config that the flags describe, or else a tiny one of `model_type`."""
        args = self.args
        config_class = self.own_class.config_class if self.own_class else CONFIG_MAPPING[model_type]
        if source := args.config_name or args.model_name_or_path:
            if args.config_name and args.model_name_or_path and not self.own_class:
                self._refuse_unknown_class(args.model_name_or_path)
            config = self._load_config(source)
        elif args.model_type:
            _require_text_to_text(args.model_type, None, f"--model_type {args.model_type}")
            config = config_class()
            if not self.own_class:
                _require_text_to_text(args.model_type, config, f"--model_type {args.model_type}")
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

    def _from_config(self, config: PreTrainedConfig) -> Any:
        if self.own_class:
            return self.own_class._from_config(config, dtype=torch.float32)
        return AutoModelForSeq2SeqLM.from_config(config, dtype=torch.float32, **self._trust)

    def build(self, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase) -> Any:
        """The model that a run begins with."""
        if source := self.args.model_name_or_path:
            if Path(source, SHARDED_MODEL_NAME).is_dir():
                return self._from_shards(config, source)
            loader = self.own_class or AutoModelForSeq2SeqLM
            model = loader.from_pretrained(source, config=config, dtype=torch.float32, **self.hub, **self._trust)
            return _with_decoder_cache(model)
        configure_for(config, tokenizer)
        model = self._from_config(config)
        if initialize := family_of(library_type(type(config))).initialize:
            initialize(model)
        return _with_decoder_cache(model)

    def outline(self, config: PreTrainedConfig) -> Any:
        """The model without any memory for its weights, which shows at once whether it can be built."""
        config = deepcopy(config)
        for part in all_configs(config):
            # The tokenizer's will take its place, and it may lie beyond an overridden vocabulary.
            part.pad_token_id = 0
        try:
            with torch.device("meta"):
                return self._from_config(config)
        except (AssertionError, AttributeError, ImportError, RuntimeError, ValueError) as error:
            raise ValueError(f"No {config.model_type} model can be built from this config: {error}") from error

    def rebuild(self, config: PreTrainedConfig, folder: str) -> Any:
        """The model that is saved in `folder`, without its weights yet."""
        model = _with_decoder_cache(self._from_config(config))
        if Path(folder, GENERATION_CONFIG_NAME).is_file():
            model.generation_config = GenerationConfig.from_pretrained(folder)
        return model

    def _from_shards(self, config: PreTrainedConfig, folder: str) -> Any:
        load_by_name(model := self.rebuild(config, folder), folder)
        return model

    def load(self, folder: str) -> Any:
        """The model in `folder` or on the Hub, for use."""
        if Path(folder, SHARDED_MODEL_NAME).is_dir():
            return self._from_shards(self._load_config(folder), folder).eval()
        loader = self.own_class or AutoModelForSeq2SeqLM
        return loader.from_pretrained(folder, config=self._load_config(folder), **self.hub, **self._trust)


def give_initial_values(model: Any, init: str, seed: int, record: RunRecord) -> str:
    """Does to a new `model` what `--init` says, if that can be done, and returns what was done."""
    is_asked, name = "init" in record.flags, type(model).__name__
    if init == "tuned" and can_be_tuned(model):
        tune_initial_values(model, seed)
        say("It starts from tuned initial values. --init stock keeps its class's own.")
        return "tuned"
    if init == "tuned" and is_asked:
        raise ValueError(f"--init tuned has no values for the layers of this {name}. Drop it.")
    if init == "tuned":
        say(f"No values are tuned for the layers of this {name}. Give a model that it is compared with --init stock.")
    elif "model" in record.objects and can_be_tuned(model) and not is_asked and not record.flags.get("adafactor"):
        warn(
            'The model keeps the weights that it came with. With `init="tuned"`, which a model from a class or a config '
            "gets, it learns far sooner. Give both the same `init` to compare them."
        )
    return "stock"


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
    own = {name: vars(model)[name] for name in ("fast_training", "forward") if name in vars(model)}
    try:
        yield
    finally:
        for name in ("fast_training", "forward", "_original_forward", "_is_accelerate_prepared"):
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
