"""Train a T5 tokenizer from scratch."""

import io
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from ..utils import logging, requires_backends
from .corpus.documents import cut_document
from .corpus.sampling import sample_documents


if TYPE_CHECKING:
    from ..models.t5.tokenization_t5 import T5Tokenizer

logger = logging.get_logger(__name__)

MAX_CHARACTERS = 30_000_000
_CONTROL_TOKENS = 3
_SPELLED_OUT_SPECIAL = re.compile(r"<unk>|<pad>|</s>|<extra_id_\d+>")
# SentencePiece skips sentences over 4,192 bytes, and a character takes up to four.
_MAX_SENTENCE_CHARACTERS = 1000
# The share of the text whose characters each get a piece. The second is for alphabets too large for the vocabulary.
_CHARACTER_COVERAGES = (1.0, 0.9995)


def train_t5_tokenizer(
    texts: Iterable[Any], vocab_size: int, extra_ids: int = 100, max_characters: int = MAX_CHARACTERS
) -> "T5Tokenizer":
    """
    Train a Unigram tokenizer with SentencePiece, laid out like T5's own: `<pad>`, `</s>` and `<unk>` first, and the
    sentinels last, counting down from `<extra_id_0>` at the highest id.

    Text is normalized with NFKC and keeps its case. No piece spans two words. The same texts give the same tokenizer.

    Args:
        texts (`Dataset`, `IterableDataset` or `Iterable[str]`):
            The documents. Datasets need a `text` column.
        vocab_size (`int`):
            The number of ids, including special tokens and sentinels. A small corpus may yield fewer.
        extra_ids (`int`, *optional*, defaults to 100):
            The number of sentinels.
        max_characters (`int`, *optional*, defaults to 30000000):
            A larger corpus is sampled down to this size, which bounds time and memory.

    Returns:
        [`T5Tokenizer`]: The tokenizer.
    """
    requires_backends(train_t5_tokenizer, ["sentencepiece", "tokenizers"])
    import sentencepiece

    from ..models.t5.tokenization_t5 import T5Tokenizer

    if extra_ids < 0 or max_characters < 1:
        raise ValueError(f"Expected extra_ids >= 0 and max_characters >= 1, not {extra_ids} and {max_characters}.")
    if vocab_size <= extra_ids + _CONTROL_TOKENS:
        raise ValueError(
            f"A vocabulary of {vocab_size} leaves no room for text beside {extra_ids} sentinels and {_CONTROL_TOKENS} "
            "special tokens. Raise `vocab_size`."
        )
    sentences = [
        sentence
        for document in sample_documents(texts, max_characters)
        for sentence in cut_document([_SPELLED_OUT_SPECIAL.sub(" ", document)], _MAX_SENTENCE_CHARACTERS)
    ]
    if not sentences:
        raise ValueError("There is no text to train a tokenizer on. Allow some 20 words for each piece wanted.")

    # Repeated passages would earn pieces for boilerplate, and they slow SentencePiece's suffix array to a crawl.
    proto = _train_sentencepiece(list(dict.fromkeys(sentences)), vocab_size, extra_ids)
    model = sentencepiece.SentencePieceProcessor(model_proto=proto)
    vocab = [(model.id_to_piece(index), model.get_score(index)) for index in range(len(model))]
    vocab += [(f"<extra_id_{index}>", 0.0) for index in reversed(range(extra_ids))]
    if len(vocab) < vocab_size:
        logger.warning(f"The text only yields a vocabulary of {len(vocab):,}, not the {vocab_size:,} asked for.")
    # A precompiled map is the only normalizer that `T5Tokenizer` keeps when it is saved and loaded.
    charsmap = _proto_field(_proto_field(proto, 3), 2)  # ModelProto.normalizer_spec.precompiled_charsmap
    return T5Tokenizer(vocab=vocab, extra_ids=extra_ids, _spm_precompiled_charsmap=charsmap)


def _train_sentencepiece(sentences: list[str], vocab_size: int, extra_ids: int) -> bytes:
    import sentencepiece

    pieces = vocab_size - extra_ids
    alphabet = len(set().union(*map(set, sentences)))
    output = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(sentences),
            model_writer=output,
            model_type="unigram",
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
            f"A vocabulary of {vocab_size} is too small for the {alphabet} different characters in the text, beside "
            f"{extra_ids} sentinels. Raise `vocab_size` well above {alphabet + extra_ids + _CONTROL_TOKENS}."
        ) from error
    return output.getvalue()


def _proto_field(message: bytes, number: int) -> bytes:
    """A bytes or message field of a serialized protocol buffer. Reading it here spares a dependency on `protobuf`."""
    stream = io.BytesIO(message)

    def varint() -> int:
        byte = stream.read(1)[0]
        return byte if byte < 128 else (byte - 128) | (varint() << 7)

    while stream.tell() < len(message):
        field, wire_type = divmod(varint(), 8)
        value = varint()
        if wire_type == 2:
            content = stream.read(value)
            if field == number:
                return content
        elif wire_type != 0:
            break
    raise RuntimeError("This version of sentencepiece writes its normalizer in an unknown way.")
