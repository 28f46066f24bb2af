"""Makes a tokenizer split text by the algorithm in its file, and with the file's unknown token, whatever its class."""

import json
import os
from typing import Any

from .utils import logging


logger = logging.get_logger(__name__)

_PLAIN_CLASS = "TokenizersBackend"
_SENTENCEPIECE_TYPES = {1: "Unigram", 2: "BPE"}


def save_as_plain(tokenizer: Any) -> None:
    """Its class would build another tokenizer from what it saves, so it is saved as one that just reads the file."""
    tokenizer._saved_class = _PLAIN_CLASS
    tokenizer.init_kwargs |= {name: getattr(tokenizer, name) for name in ("model_input_names", "padding_side")}


def _builds_its_backend(cls: type) -> bool:
    """Whether it is one of the library's classes that take only the vocabulary from a file."""
    is_backend = any(base.__name__ == _PLAIN_CLASS for base in cls.__mro__[1:])
    return is_backend and "__init__" in vars(cls) and cls.__module__.startswith("transformers.models.")


def with_scores(cls: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """A Unigram class cannot even be built from another algorithm's vocabulary, until that has scores."""
    if (
        isinstance(vocab := kwargs.get("vocab"), dict)
        and getattr(getattr(cls, "model", 0), "__name__", 0) == "Unigram"
    ):
        return kwargs | {"vocab": [(piece, 0.0) for piece in sorted(vocab, key=vocab.__getitem__)]}
    return kwargs


def _unknown(model: dict[str, Any]) -> str | None:
    return model["vocab"][model["unk_id"]][0] if model.get("unk_id") is not None else model.get("unk_token")


def _splits_alike(tokenizer: Any, algorithm: str | None, unknown: str | None) -> bool:
    model = tokenizer.backend_tokenizer.model
    if algorithm not in (None, type(model).__name__):
        return False
    if type(model).__name__ != "Unigram" or unknown is None:
        return True
    try:
        # No vocabulary has a piece for this, so it is unknown or spelled in bytes.
        first = model.id_to_token(model.tokenize("\U0010ffff")[0].id)
    except Exception:  # The class has given it no unknown token.
        return False
    return first in (unknown, "<0xF4>")


def take_model(tokenizer: Any, model: dict[str, Any], path: str) -> None:
    """Gives `tokenizer` this `model` of a `tokenizer.json`. Its pieces keep the ids that the class has given them."""
    backend = tokenizer.backend_tokenizer
    ids = backend.get_vocab(with_added_tokens=False)
    pieces = dict(model["vocab"])
    if lacking := [piece for piece in pieces if piece not in ids]:
        raise ValueError(
            f"{type(tokenizer).__name__} cannot follow {path}, since it drops the piece {lacking[0]!r}. Load the file "
            f"with `{_PLAIN_CLASS}.from_pretrained`."
        )
    own: dict[str, Any] = {"vocab": ids}
    if isinstance(model["vocab"], list):
        names = map(backend.model.id_to_token, range(max(ids.values()) + 1))
        own = {"vocab": [[name, pieces.get(name, 0.0)] for name in names], "unk_id": ids.get(_unknown(model))}
    backend.model = type(backend).from_str(json.dumps({"model": model | own})).model
    save_as_plain(tokenizer)
    logger.info(f"{path} is not what {type(tokenizer).__name__} expects. The tokenizer follows the file.")


def _follow_sentencepiece(tokenizer: Any, path: str) -> None:
    from tokenizers import decoders

    from .convert_slow_tokenizer import SentencePieceExtractor, SpmConverter

    proto = SentencePieceExtractor(path).proto
    spec, backend = proto.trainer_spec, tokenizer.backend_tokenizer
    if not (algorithm := _SENTENCEPIECE_TYPES.get(spec.model_type)):
        raise ValueError(f"{type(tokenizer).__name__} cannot follow {path}. Train it with model_type unigram or bpe.")
    if _splits_alike(tokenizer, algorithm, proto.pieces[spec.unk_id].piece):
        return
    scored = [(each.piece, each.score) for each in proto.pieces]
    vocab = scored if algorithm == "Unigram" else {piece: index for index, (piece, _) in enumerate(scored)}
    take_model(
        tokenizer, json.loads(SpmConverter.build_tokenizer_from_spm_proto(proto, vocab).to_str())["model"], path
    )
    if spec.byte_fallback:
        backend.decoder = decoders.Sequence([decoders.ByteFallback(), backend.decoder])


def is_sentencepiece(path: str) -> bool:
    # The message opens with its first piece: two tags 10, each with a length, then the text and the tag of its score.
    with open(path, "rb") as file:
        head = file.read(256)
    return len(head) > 4 and head[0] == head[2] == 10 and head[4 + head[3] :].startswith(b"\x15")


def follow_file(tokenizer: Any, files: dict[str, Any]) -> dict[str, Any] | None:
    """
    `tokenizer` has just been built from `files`, which are named as its constructor's arguments are. Returns the
    content of the `tokenizer.json`, if its class has taken only the vocabulary from one.
    """
    if not _builds_its_backend(type(tokenizer)):
        return None
    whole, pieces, spec = files.get("tokenizer_file"), files.get("vocab_file"), None
    if whole and os.path.isfile(whole):
        with open(whole, encoding="utf-8") as file:
            spec = json.load(file)
        if not _splits_alike(tokenizer, spec["model"].get("type"), _unknown(spec["model"])):
            take_model(tokenizer, spec["model"], whole)
    elif pieces and os.path.isfile(pieces) and is_sentencepiece(pieces):
        _follow_sentencepiece(tokenizer, pieces)
    return spec
