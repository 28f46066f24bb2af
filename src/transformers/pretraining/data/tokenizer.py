"""The tokenizer that a run is given, and the one that its pretrained weights came with."""

from contextlib import nullcontext, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ...configuration_utils import PreTrainedConfig
from ...data.byte_level_tokenizer_training import TokenLayout
from ...models.auto.tokenization_auto import (
    MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS,
    TOKENIZER_MAPPING_NAMES,
    tokenizer_class_from_name,
)
from ...models.t5.tokenization_t5 import T5Tokenizer
from ...tokenization_utils_base import FULL_TOKENIZER_FILE, TOKENIZER_CONFIG_FILE, PreTrainedTokenizerBase
from ...utils import cached_file
from ..console import say, warn
from ..families import DECODER, ENCODER, ENCODER_DECODER
from ..job import Job
from ..model.config_tokens import with_ids_of_config
from ..objectives.catalog import OBJECTIVES, kind_of, with_needed_tokens
from ..objectives.languages import has_codes, load_with_codes, set_language, with_codes
from ..settings.plan import Settings
from .tokenizer_file import tokenizer_from_file


# Without any of these, `AutoTokenizer` would build an empty one.
_TOKENIZER_FILES = (
    "tokenizer_config.json tokenizer.json spiece.model sentencepiece.bpe.model tokenizer.model vocab.json vocab.txt"
).split()
T5_TOKENS = TokenLayout({"pad": "<pad>", "eos": "</s>"}, "$A {eos}", "$A {eos} $B {eos}")
# The special tokens that each kind of model needs: one of each tuple.
_NEEDED: dict[Any, list[tuple[str, ...]]] = {
    ENCODER_DECODER: [("eos",), ("pad",)],
    ENCODER: [("sep", "eos"), ("pad",)],
    DECODER: [("eos",)],
}


def token_layout(settings: Settings) -> TokenLayout | None:
    return settings.family.tokens or kind_of(settings.objective.objective).tokens


def forced_class(model_type: str) -> Any:
    """The class that `AutoTokenizer` takes beside a model such as Qwen2, whichever was saved. It has its own rules."""
    name = TOKENIZER_MAPPING_NAMES[model_type] if model_type in MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS else None
    return None if name in (None, "TokenizersBackend") else tokenizer_class_from_name(name)


def _check_fit_for_model(tokenizer: PreTrainedTokenizerBase, settings: Settings) -> None:
    if (forced := forced_class(settings.model_type)) and type(tokenizer) is not forced:
        raise ValueError(
            f"Beside a {settings.model_type} model, any saved tokenizer is loaded as a {forced.__name__}, so this one "
            "would not come back as it is. Use one of that class, or name none, so that one is trained."
        )
    for roles in _NEEDED[settings.family.architecture]:
        if all(getattr(tokenizer, f"{role}_token_id") is None for role in roles):
            raise ValueError(
                f"This model needs a tokenizer whose `{roles[0]}_token` is set. Set it, or `{roles[0]}_token_id` in the "
                "config.json beside it. For a new model you can also name no tokenizer, so that one is trained."
            )


def _in_its_language(tokenizer: Any, settings: Settings, is_new: bool) -> Any:
    codes = settings.model.src_lang
    if not (has_codes(tokenizer) and kind_of(settings.objective.objective).marks_language):
        if codes:
            raise ValueError("--src_lang is for --objective bart with a tokenizer that has language codes. Drop it.")
        return tokenizer
    # A tokenizer says English if nobody has told it anything.
    if is_new and not codes and str(tokenizer.src_lang).startswith("en"):
        raise ValueError(
            f"Each row is marked with its language. Name that in --src_lang, even if it is {tokenizer.src_lang}."
        )
    if codes:
        tokenizer = with_codes(tokenizer, codes)
        set_language(tokenizer, "src_lang", codes[0])
    if len(codes or ()) < len(settings.corpus.train_file or "1"):
        warn(f"Every row is marked as {tokenizer.src_lang}, whatever its language. Give each source its --src_lang.")
    return tokenizer


def _load(source: str, settings: Settings) -> PreTrainedTokenizerBase:
    flags, path, layout = settings.model, Path(source).expanduser(), token_layout(settings) or T5_TOKENS
    if path.is_file():
        return tokenizer_from_file(path, layout, {})
    tokenizer = load_with_codes(source, trust_remote_code=flags.trust_remote_code, **flags.hub)
    config = {}
    with suppress(OSError):
        config = PreTrainedConfig.get_config_dict(source, **flags.hub)[0]
    is_bare = (path / FULL_TOKENIZER_FILE).is_file() and not (path / TOKENIZER_CONFIG_FILE).is_file()
    if is_bare and max(tokenizer.eos_token_id or 0, tokenizer.pad_token_id or 0) >= tokenizer.vocab_size:
        # The class knows these by other names than the file does, and has added its own.
        return tokenizer_from_file(path / FULL_TOKENIZER_FILE, layout, config)
    return with_ids_of_config(tokenizer, config)


def _pretrained_source(job: Job, settings: Settings) -> str | None:
    inputs = job.inputs
    return inputs.model.name_or_path if "pretrained_model" in inputs.objects else settings.model.model_name_or_path


def has_saved_tokenizer(job: Job) -> bool:
    return bool(job.start.saved) and Path(str(job.start.saved), TOKENIZER_CONFIG_FILE).is_file()


def given_tokenizer(job: Job, settings: Settings) -> PreTrainedTokenizerBase | None:
    """The one that the run has saved, was passed or names, with the tokens that its objective needs."""
    flags, saved = settings.model, job.start.saved
    kept = _load(str(saved), settings) if has_saved_tokenizer(job) else None
    # One that was passed is not the run's any more, once it has been extended.
    tokenizer: Any = None if kept and flags.extend_tokenizer else job.inputs.tokenizer
    if tokenizer is None:
        if kept is None and "tokenizer" in settings.objects:
            raise ValueError("The run was started with a `tokenizer` object, and has not saved it yet. Pass it again.")
        source = flags.tokenizer_name or _pretrained_source(job, settings)
        tokenizer = kept or (_load(source, settings) if source else None)
    elif "pretrained_model" in job.inputs.objects:
        tokenizer = with_ids_of_config(tokenizer, job.inputs.model.config.to_dict())
    before = tokenizer
    if tokenizer is not None and tokenizer is not kept:
        _check_fit_for_model(tokenizer, settings)
        tokenizer = with_needed_tokens(asdict(settings.objective), tokenizer)
    if (tokenizer := _in_its_language(tokenizer, settings, is_new=kept is None)) is None:
        return None
    if kept is not None and tokenizer.get_vocab() != kept.get_vocab():
        what = "--src_lang has a code that is not in" if before is kept else "`tokenizer` is not"
        raise ValueError(f"{what} the one in {saved}, whose embeddings belong to that one. Start a new run from it.")
    if added := list(tokenizer.convert_ids_to_tokens(list(range(len(before), len(tokenizer))))):
        shown = added if len(added) < 5 else [added[0], "...", added[-1]]
        say(f"The tokenizer gets {len(added)} more token(s), which the objective needs: {' '.join(shown)}")
    return tokenizer


def former_tokenizer(job: Job, settings: Settings) -> PreTrainedTokenizerBase | None:
    """The one that the model's weights belong to, if the run begins with them and may have another."""
    flags, source = settings.model, _pretrained_source(job, settings)
    is_named = flags.tokenizer_name or "tokenizer" in settings.objects
    if not source or job.start.saved:
        return None
    if not (is_named or flags.extend_tokenizer or flags.replace_tokenizer or flags.src_lang):
        return None
    # A model object may have outlived its folder.
    with suppress(OSError) if job.inputs.model is not None else nullcontext():
        options = flags.hub | {"_raise_exceptions_for_missing_entries": False}
        if any(cached_file(source, name, **options) for name in _TOKENIZER_FILES):
            return _load(source, settings)
    warn(f"{source} has no tokenizer. Its embeddings are taken to be those of the one that is named.")
    return None


def stand_in_tokenizer(settings: Settings) -> PreTrainedTokenizerBase | None:
    """Enough of the one that is yet to be trained to check the flags of one of the library's objectives with."""
    if settings.objective.objective not in OBJECTIVES:
        return None
    tokenizer = T5Tokenizer()
    tokenizer.add_tokens([text.partition(",")[0].strip() for text in settings.objective.denoisers or ()])
    return with_needed_tokens(asdict(settings.objective), tokenizer)
