"""Train a T5 tokenizer from scratch."""

import io
import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from ..utils import logging, requires_backends
from .corpus.documents import cut_document
from .corpus.sampling import sample_documents


if TYPE_CHECKING:
    from ..tokenization_utils_tokenizers import TokenizersBackend

logger = logging.get_logger(__name__)

MAX_CHARACTERS = 30_000_000
# A sample with fewer characters than this for each id may not yield the whole vocabulary.
CHARACTERS_PER_ID = 100
_CONTROL_TOKENS = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
_SPELLED_OUT_SPECIAL = r"<unk>|<pad>|</s>|<extra_id_\d+>"
# Unless a vocabulary is this small it has these characters, so that any text which spells out such a token keeps it.
_OF_SPECIAL_TOKENS, _SMALL_VOCABULARY = "<pad></s><extra_id_0123456789>", 256
_UNKNOWN = ("<unk>", "[UNK]")
# SentencePiece skips sentences over 4,192 bytes, and a character takes up to four.
_MAX_SENTENCE_CHARACTERS = 1000
# The share of the text whose characters each get a piece. The second is for alphabets too large for the vocabulary.
_CHARACTER_COVERAGES = (1.0, 0.9995)
# No lossless piece spans two of these: a word with its marks, a few digits, symbols, or space that no word takes along.
_LOSSLESS_UNITS = r" ?[\p{L}\p{M}\x{200c}\x{200d}]+| ?\p{N}{1,3}| ?[^\s\p{L}\p{M}\p{N}]+|\s+(?= \S)|\s+"


def train_t5_tokenizer(
    texts: Iterable[Any],
    vocab_size: int,
    extra_ids: int = 100,
    max_characters: int = MAX_CHARACTERS,
    lossless: bool = False,
    special_tokens: Sequence[str] = (),
) -> "TokenizersBackend":
    """
    Train a tokenizer that is laid out like T5's own: `<pad>`, `</s>` and `<unk>` first, and the sentinels last, counting
    down from `<extra_id_0>` at the highest id.

    It is a SentencePiece Unigram model. Text is normalized with NFKC, apart from characters that spelling depends on,
    and keeps its case. No piece spans two words. The same texts give the same tokenizer.

    Args:
        texts (`Dataset`, `IterableDataset` or `Iterable[str]`):
            The documents. Datasets need a `text` column.
        vocab_size (`int`):
            The number of ids, including special tokens and sentinels. A small corpus may yield fewer.
        extra_ids (`int`, *optional*, defaults to 100):
            The number of sentinels.
        max_characters (`int`, *optional*, defaults to 30000000):
            A larger corpus is sampled down to this size, which bounds time and memory.
        lossless (`bool`, *optional*, defaults to `False`):
            Train a byte-level BPE model without normalization instead, for which decoding gives back any text exactly.
        special_tokens (`Sequence[str]`, *optional*, defaults to `()`):
            Tokens of your own, such as language tags, that are never split.

    Returns:
        [`T5Tokenizer`], or a [`TokenizersBackend`] if `lossless`. Once it is saved, load either with [`AutoTokenizer`].
    """
    requires_backends(train_t5_tokenizer, ["sentencepiece", "protobuf", "tokenizers"])
    if extra_ids < 0:
        raise ValueError(f"Expected extra_ids >= 0, not {extra_ids}.")
    check_vocabulary(vocab_size, extra_ids + len(_CONTROL_TOKENS), special_tokens, _SPELLED_OUT_SPECIAL, lossless)
    documents = training_documents(texts, max_characters, _SPELLED_OUT_SPECIAL, special_tokens)
    last = [*special_tokens, *(f"<extra_id_{index}>" for index in reversed(range(extra_ids)))]
    tokenizer = (_train_lossless if lossless else _train_ordinary)(documents, vocab_size - len(last), last, extra_ids)
    warn_if_short(tokenizer, vocab_size)
    return tokenizer


def check_vocabulary(vocab_size: int, fixed: int, tokens: Sequence[str], spelled_out: str, lossless: bool) -> None:
    """Checks the user's special `tokens`, beside the model's: a `fixed` number, which the pattern `spelled_out` finds."""
    for token in tokens:
        if len(token) < 2 or token.split() != [token] or re.search(spelled_out, token) or tokens.count(token) > 1:
            raise ValueError(
                f"{token!r} cannot be a special token. Pass a list of different ones, such as <de>, that have several "
                "characters and no space, and are not the model's own."
            )
        if lossless and not token.isascii():
            raise ValueError(f"A lossless tokenizer could not decode the special token {token!r}. Spell it in ASCII.")
    reserved = fixed + len(tokens) + (256 if lossless else 0)
    if vocab_size <= reserved:
        raise ValueError(
            f"A vocabulary of {vocab_size} leaves no room for text beside {reserved} ids for sentinels, special tokens"
            f"{' and bytes' if lossless else ''}. Raise `vocab_size`."
        )


def training_documents(
    texts: Iterable[Any], max_characters: int, spelled_out: str, tokens: Sequence[str]
) -> list[str]:
    """A sample of `texts`. The model's own tokens stay text there, so their characters earn pieces, one by one."""
    if max_characters < 1:
        raise ValueError(f"Expected max_characters >= 1, not {max_characters}.")
    special = re.compile("|".join([spelled_out, *map(re.escape, tokens)]))
    documents = [
        special.sub(lambda found: " " if found[0] in _UNKNOWN else f" {' '.join(found[0])} ", document)
        for document in sample_documents(texts, max_characters)
    ]
    if not any(map(str.strip, documents)):
        raise ValueError("There is no text to train a tokenizer on. Allow some 20 words for each piece wanted.")
    return documents


def warn_if_short(tokenizer: "TokenizersBackend", vocab_size: int) -> None:
    if len(tokenizer) < vocab_size:
        logger.warning(f"The text only yields a vocabulary of {len(tokenizer):,}, not the {vocab_size:,} asked for.")


def _in_order_of_use(last: list[str], extra_ids: int) -> list[str]:
    own = len(last) - extra_ids
    return [*reversed(last[own:]), *last[:own]]


def train_byte_level(documents: list[str], pieces: int, first: list[str]) -> Any:
    """A `tokenizers.Tokenizer` of byte-level BPE `pieces`, of which the special tokens `first` come first."""
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

    backend = Tokenizer(models.BPE())
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(_LOSSLESS_UNITS), "isolated"), to_bytes]
    )
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=pieces,
        special_tokens=first,
        initial_alphabet=to_bytes.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(dict.fromkeys(documents), trainer)
    return backend


def _train_lossless(documents: list[str], pieces: int, last: list[str], extra_ids: int) -> "TokenizersBackend":
    from tokenizers import processors

    from ..tokenization_utils_tokenizers import TokenizersBackend

    backend = train_byte_level(documents, pieces, list(_CONTROL_TOKENS.values()))
    backend.add_special_tokens(last)
    backend.post_processor = processors.TemplateProcessing("$A </s>", "$A </s> $B </s>", [("</s>", 1)])
    return TokenizersBackend(
        tokenizer_object=backend,
        extra_special_tokens=_in_order_of_use(last, extra_ids),
        clean_up_tokenization_spaces=False,
        model_input_names=["input_ids", "attention_mask"],
        lossless=True,
        **_CONTROL_TOKENS,
    )


def _train_ordinary(documents: list[str], pieces: int, last: list[str], extra_ids: int) -> "TokenizersBackend":
    import sentencepiece

    from .t5_normalization import NormalizingT5Tokenizer, spelling_normalizer

    normalizer = spelling_normalizer()
    parts = [part for document in documents for part in cut_document([document], _MAX_SENTENCE_CHARACTERS)]
    # Repeated passages would earn pieces for boilerplate, and they slow SentencePiece's suffix array to a crawl.
    sentences = [" ".join(normalizer.normalize_str(part).split()) for part in dict.fromkeys(parts)]
    seen = set().union(*map(set, sentences))
    lacking = sorted(set(_OF_SPECIAL_TOKENS if pieces > _SMALL_VOCABULARY else "") - seen)
    sentences, alphabet = sentences + lacking, len(seen) + len(lacking)
    output = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(sentences),
            model_writer=output,
            model_type="unigram",
            normalization_rule_name="identity",
            vocab_size=pieces,
            hard_vocab_limit=False,
            character_coverage=_CHARACTER_COVERAGES[alphabet > pieces // 4],
            pad_id=0,
            eos_id=1,
            unk_id=2,
            bos_id=-1,
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        if "required_chars" not in str(error):
            raise
        raise ValueError(
            f"A vocabulary of {pieces + len(last)} is too small for the {alphabet} different characters in the text, "
            f"beside {extra_ids} sentinels. Raise `vocab_size` well above {alphabet + len(last) + len(_CONTROL_TOKENS)}."
        ) from error
    model = sentencepiece.SentencePieceProcessor(model_proto=output.getvalue())
    vocab = [(model.id_to_piece(index), model.get_score(index)) for index in range(len(model))]
    tokenizer = NormalizingT5Tokenizer(
        vocab=vocab + [(token, 0.0) for token in last],
        extra_ids=extra_ids,
        additional_special_tokens=_in_order_of_use(last, extra_ids),
        model_input_names=["input_ids", "attention_mask"],
    )
    tokenizer.backend_tokenizer.normalizer = normalizer
    return tokenizer
