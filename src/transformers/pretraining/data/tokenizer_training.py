"""Makes a tokenizer from a run's corpus: a new one, or the given one with more pieces."""

import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ...data.byte_level_tokenizer_training import TokenLayout, train_byte_level_tokenizer
from ...data.corpus.mixing import sample_corpus
from ...data.corpus.sampling import sample_documents
from ...data.t5_tokenizer_training import CHARACTERS_PER_ID, MAX_CHARACTERS, train_t5_tokenizer
from ...data.token_texts import spec_of
from ...models.auto.tokenization_auto import AutoTokenizer
from ...models.big_bird.tokenization_big_bird import BigBirdTokenizer
from ...tokenization_file_model import save_as_plain
from ...tokenization_utils_base import FULL_TOKENIZER_FILE, PreTrainedTokenizerBase
from ..console import say, warn
from ..objectives.catalog import prefix_tokens
from ..objectives.languages import has_codes, load_with_codes
from ..settings.digests import digest
from .run_corpus import RunCorpus
from .tokenizer import T5_TOKENS, forced_class, has_saved_tokenizer, token_layout
from .tokenizer_extension import ALGORITHMS, extended, without_pieces


# Fewer pieces are learned than for a new tokenizer, and more slowly.
_EXTENSION_CHARACTERS = 10_000_000
# What every kind of trained tokenizer can take as a special token.
_PLAIN_TOKEN = re.compile("[!-~]{2,}")


def run_tokenizer(run: RunCorpus, given: PreTrainedTokenizerBase | None, vocab_size: int) -> PreTrainedTokenizerBase:
    """The one to train with. One that is made here is kept in the run's folder, for a restart."""
    more, size = run.settings.model.extend_tokenizer, run.settings.model.replace_tokenizer
    if given is None:
        return _trained(run, vocab_size, [])
    if has_saved_tokenizer(run.job) or not (more or size):
        return given
    if more or has_codes(given):
        return _extended(run, given)
    tokenizer = _trained(run, size or 0, _own_tokens(given, token_layout(run.settings)))
    tokenizer.model_max_length = given.model_max_length
    return tokenizer


def _sample(run: RunCorpus, pieces: int, characters: int = MAX_CHARACTERS) -> Any:
    if run.splits.args.is_mixture:
        return run.transformed_sample(sample_corpus(run.splits, characters, CHARACTERS_PER_ID * pieces))
    return run.sample(run.splits.train, characters)


def _own_tokens(tokenizer: Any, layout: TokenLayout | None) -> list[str]:
    """Its special tokens beside those that a new tokenizer gets anyway, such as language tags."""
    roles = {*map(str, tokenizer.special_tokens_map.values()), *(layout or T5_TOKENS).roles.values(), "<unk>"}
    names = (token.content for token in tokenizer.added_tokens_decoder.values() if token.special)
    return [name for name in names if name not in roles and "<extra_id_" not in name and _PLAIN_TOKEN.fullmatch(name)]


def _trained(run: RunCorpus, vocab_size: int, kept_tokens: list[str]) -> PreTrainedTokenizerBase:
    flags, objective = run.settings.model, run.settings.objective
    own = flags.special_tokens or []
    tokens = own + [each for each in dict.fromkeys(prefix_tokens(asdict(objective)) + kept_tokens) if each not in own]
    options: dict[str, Any] = {"lossless": flags.lossless_tokenizer, "special_tokens": tokens or ()}
    options |= {"layout": layout} if (layout := token_layout(run.settings)) else {}
    forced = forced_class(run.settings.model_type)

    def write(folder: Path) -> None:
        say(f"Training a tokenizer of {vocab_size:,} pieces on {run.splits.name}.")
        train: Any = train_byte_level_tokenizer if layout else train_t5_tokenizer
        tokenizer = train(_sample(run, vocab_size), vocab_size, **options)
        # Other releases load it with that class's steps, whatever its file says.
        for step in ("normalizer", "pre_tokenizer", "decoder") if forced else ():
            setattr(tokenizer.backend_tokenizer, step, getattr(forced().backend_tokenizer, step))
        tokenizer.save_pretrained(folder)

    name = f"tokenizer-{digest(run.key, vocab_size, options)}"
    return (forced or AutoTokenizer).from_pretrained(run.job.folder.prepared(name, write))


def _extended(run: RunCorpus, given: Any) -> PreTrainedTokenizerBase:
    """One with language codes is replaced this way too, from its special tokens alone, so that it keeps its class."""
    flags, spec = run.settings.model, spec_of(given)
    if not hasattr(given, "backend_tokenizer") or spec["model"]["type"] not in ALGORITHMS:
        advice = "Name another in --tokenizer_name" if has_codes(given) else "Use --replace_tokenizer"
        raise ValueError(f"Pieces can be learned only for a tokenizer.json of {', '.join(ALGORITHMS)}. {advice}.")
    if flags.lossless_tokenizer or flags.special_tokens:
        raise ValueError("A tokenizer with language codes stays of its kind. Drop --lossless_tokenizer and the like.")
    count = flags.extend_tokenizer or (flags.replace_tokenizer or 0) - len(spec["added_tokens"])
    if count < 1:
        raise ValueError(f"--replace_tokenizer must be well above the {len(spec['added_tokens'])} special tokens.")

    def write(folder: Path) -> None:
        say(f"Learning {count:,} pieces from {run.splits.name}.")
        documents = sample_documents(_sample(run, count, _EXTENSION_CHARACTERS), _EXTENSION_CHARACTERS)
        backend = extended(spec if flags.extend_tokenizer else without_pieces(spec), documents, count)
        if (size := backend.get_vocab_size()) < (flags.replace_tokenizer or len(given) + count):
            warn(f"The text yields fewer pieces than were asked for. The tokenizer has {size:,}.")
        given.save_pretrained(folder)
        backend.save(str(folder / FULL_TOKENIZER_FILE))

    name = f"tokenizer-{digest(run.key, spec, flags.extend_tokenizer, flags.replace_tokenizer, flags.src_lang)}"
    tokenizer = load_with_codes(str(run.job.folder.prepared(name, write)), trust_remote_code=flags.trust_remote_code)
    # In other releases, their classes drop BigBird's normalizer and a Unigram model's byte fallback.
    if isinstance(tokenizer, BigBirdTokenizer) or ("unk_id" in spec["model"] and spec["model"]["byte_fallback"]):
        save_as_plain(tokenizer)
    return tokenizer
