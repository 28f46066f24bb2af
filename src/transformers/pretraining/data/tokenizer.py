"""A run's tokenizer: the one that it is given, or one that is trained on its corpus."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from ...data.byte_level_tokenizer_training import TokenLayout, train_byte_level_tokenizer
from ...data.corpus.mixing import sample_corpus
from ...data.corpus.sampling import sample_documents
from ...data.t5_tokenizer_training import CHARACTERS_PER_ID, MAX_CHARACTERS, train_t5_tokenizer
from ...data.tokenizer_fit import measure_tokenizer_fit
from ...models.auto.tokenization_auto import (
    MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS,
    TOKENIZER_MAPPING_NAMES,
    AutoTokenizer,
    tokenizer_class_from_name,
)
from ...models.t5.tokenization_t5 import T5Tokenizer
from ...tokenization_utils_base import PreTrainedTokenizerBase
from ..console import say, warn
from ..families import DECODER, ENCODER, ENCODER_DECODER
from ..job import Job
from ..objectives.catalog import OBJECTIVES, kind_of, prefix_tokens, with_needed_tokens
from ..settings.digests import digest
from ..settings.plan import Settings
from .run_corpus import RunCorpus
from .tokenizer_file import tokenizer_from_file


_FIT_CHARACTERS = 100_000
_T5_TOKENS = TokenLayout({"pad": "<pad>", "eos": "</s>"}, "$A {eos}", "$A {eos} $B {eos}")
# The special tokens that each kind of model needs: one of each tuple.
_NEEDED: dict[Any, list[tuple[str, ...]]] = {
    ENCODER_DECODER: [("eos",), ("pad",)],
    ENCODER: [("sep", "eos"), ("pad",)],
    DECODER: [("eos",)],
}


def _layout(settings: Settings) -> TokenLayout | None:
    return settings.family.tokens or kind_of(settings.objective.objective).tokens


def _forced_class(model_type: str) -> Any:
    """The class that `AutoTokenizer` takes beside a model such as Qwen2, whichever was saved. It has its own rules."""
    name = TOKENIZER_MAPPING_NAMES[model_type] if model_type in MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS else None
    return None if name in (None, "TokenizersBackend") else tokenizer_class_from_name(name)


def _check_fit_for_model(tokenizer: PreTrainedTokenizerBase, settings: Settings) -> None:
    if (forced := _forced_class(settings.model_type)) and type(tokenizer) is not forced:
        raise ValueError(
            f"Beside a {settings.model_type} model, any saved tokenizer is loaded as a {forced.__name__}, so this one "
            "would not come back as it is. Use one of that class, or name none, so that one is trained."
        )
    for roles in _NEEDED[settings.family.architecture]:
        if all(getattr(tokenizer, f"{role}_token_id") is None for role in roles):
            raise ValueError(
                f"This model needs a tokenizer whose `{roles[0]}_token` is set. Set it, or name no tokenizer, so that "
                "one is trained."
            )


def _set_language(tokenizer: Any, settings: Settings, is_new: bool) -> None:
    code, has_codes = settings.model.src_lang, hasattr(type(tokenizer), "src_lang")
    is_marked = has_codes and kind_of(settings.objective.objective).marks_language
    if code and not is_marked:
        raise ValueError("--src_lang is for --objective bart with a tokenizer that has language codes. Drop it.")
    if code:
        if code not in tokenizer.get_vocab():
            raise ValueError(
                f"--src_lang {code} is none of the tokenizer's codes, which look like {tokenizer.src_lang}."
            )
        tokenizer.src_lang = tokenizer.init_kwargs["src_lang"] = code
    if not is_marked:
        return
    # A tokenizer says English if nobody has told it anything.
    if is_new and not code and str(tokenizer.src_lang).startswith("en"):
        raise ValueError(
            f"Each row is marked with its language. Name that in --src_lang, even if it is {tokenizer.src_lang}."
        )
    if not code or len(settings.corpus.train_file or ()) > 1:
        warn(f"Every row is marked as {tokenizer.src_lang}, whatever its language. --src_lang chooses the code.")


def given_tokenizer(job: Job, settings: Settings) -> PreTrainedTokenizerBase | None:
    """The one that the run has saved, was passed or names, with the tokens that its objective needs."""
    flags, inputs, saved, tokenizer = settings.model, job.inputs, job.start.saved, job.inputs.tokenizer

    def load(source: str) -> PreTrainedTokenizerBase:
        if (path := Path(source).expanduser()).is_file():
            loaded, added = tokenizer_from_file(path, _layout(settings) or _T5_TOKENS)
            if added:
                say(f"{source} lacks {' '.join(added)}, which the tokenizer gets after its own pieces.")
            return loaded
        return AutoTokenizer.from_pretrained(source, trust_remote_code=flags.trust_remote_code, **flags.hub)

    kept = load(saved) if saved and Path(saved, "tokenizer_config.json").is_file() else None
    if tokenizer is None:
        if kept is None and "tokenizer" in settings.objects:
            raise ValueError("The run was started with a `tokenizer` object, and has not saved it yet. Pass it again.")
        own = inputs.model.name_or_path if "pretrained_model" in inputs.objects else None
        source = flags.tokenizer_name or flags.model_name_or_path or own
        tokenizer = kept or (load(source) if source else None)
    if tokenizer is not None and tokenizer is not kept:
        _check_fit_for_model(tokenizer, settings)
        before, tokenizer = tokenizer, with_needed_tokens(asdict(settings.objective), tokenizer)
        if kept is not None and tokenizer.get_vocab() != kept.get_vocab():
            raise ValueError(f"`tokenizer` is not the one in {saved}, whose embeddings belong to that one.")
        if added := list(tokenizer.convert_ids_to_tokens(list(range(len(before), len(tokenizer))))):
            shown = added if len(added) < 5 else [added[0], "...", added[-1]]
            say(f"The tokenizer gets {len(added)} more token(s), which the objective needs: {' '.join(shown)}")
    _set_language(tokenizer, settings, is_new=kept is None)
    return tokenizer


def stand_in_tokenizer(settings: Settings) -> PreTrainedTokenizerBase | None:
    """Enough of the one that is yet to be trained to check the flags of one of the library's objectives with."""
    if settings.objective.objective not in OBJECTIVES:
        return None
    tokenizer = T5Tokenizer()
    tokenizer.add_tokens([text.partition(",")[0].strip() for text in settings.objective.denoisers or ()])
    return with_needed_tokens(asdict(settings.objective), tokenizer)


def train_tokenizer(run: RunCorpus, vocab_size: int) -> PreTrainedTokenizerBase:
    """It is kept in the run's folder, for a restart."""
    flags, objective = run.settings.model, run.settings.objective
    own = flags.special_tokens or []
    tokens = own + [each for each in prefix_tokens(asdict(objective)) if each not in own]
    options: dict[str, Any] = {"lossless": flags.lossless_tokenizer, "special_tokens": tokens or ()}
    options |= {"layout": layout} if (layout := _layout(run.settings)) else {}

    def write(folder: Path) -> None:
        corpus = run.splits
        say(f"Training a tokenizer of {vocab_size:,} pieces on {corpus.name}.")
        texts = (
            run.transformed_sample(sample_corpus(corpus, MAX_CHARACTERS, CHARACTERS_PER_ID * vocab_size))
            if corpus.args.is_mixture
            else run.sample(corpus.train, MAX_CHARACTERS)
        )
        train: Any = train_byte_level_tokenizer if layout else train_t5_tokenizer
        train(texts, vocab_size, **options).save_pretrained(folder)

    name = f"tokenizer-{digest(run.key, vocab_size, options)}"
    loader = _forced_class(run.settings.model_type) or AutoTokenizer
    return loader.from_pretrained(run.job.folder.prepared(name, write))


def report_fit(run: RunCorpus, tokenizer: PreTrainedTokenizerBase, model_vocab_size: int | None) -> None:
    """Says how well `tokenizer` suits each source."""
    split = "train" if run.job.start.trains else "validation"
    sources = run.splits.sources(split)
    named = {each.name: each.texts for each in sources} if len(sources) > 1 else {"": getattr(run.splits, split)}
    for name, texts in named.items():
        sample = run.sample(texts, _FIT_CHARACTERS)
        # One source among several may have no text, or none that the transform keeps.
        if len(named) == 1 or sample_documents(sample, 1):
            say(measure_tokenizer_fit(tokenizer, sample, model_vocab_size, name=name or "the corpus").summary(name))
            model_vocab_size = None
