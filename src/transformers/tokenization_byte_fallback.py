"""SentencePiece's byte fallback, for the Unigram vocabularies that were trained with it, such as mT5's."""

from typing import Any

from tokenizers import decoders
from tokenizers.models import Unigram


def use_byte_fallback(backend: Any, vocab: Any, unk_id: int) -> None:
    """If `vocab` has a piece for every byte, makes `backend` spell unknown characters with them, and decode them."""
    if {f"<0x{byte:02X}>" for byte in range(256)} <= {entry[0] for entry in vocab}:
        backend.model = Unigram(vocab, unk_id=unk_id, byte_fallback=True)
        backend.decoder = decoders.Sequence([decoders.ByteFallback(), backend.decoder])
