"""Makes a tokenizer normalize text as its `tokenizer.json` says, where its class would do that otherwise."""

import inspect
import json
from typing import Any

from .tokenization_file_model import take_model


# Capitals, accents, compatibility forms, digits and punctuation. The classes have their own ways with whitespace.
_PROBE = "The Café's ﬁrst e\u0301tude (No.12345), ŐSZ-Ünnep: Река ΣΟΦΊΑ １２ 中文。"
# With these, the user tells a class how to spell text, and how to split it.
_SPELLING = "do_lower_case do_lowercase do_lowercase_and_remove_accent keep_accents strip_accents".split()
_SPLITTING = "add_prefix_space fix_mistral_regex legacy remove_space split_by_punct tokenize_chinese_chars".split()


def _words(backend: Any) -> list[str]:
    text = backend.normalizer.normalize_str(_PROBE) if backend.normalizer else _PROBE
    return [word for word, _ in backend.pre_tokenizer.pre_tokenize_str(text)] if backend.pre_tokenizer else [text]


def _letters(words: list[str]) -> str:
    return "".join("".join(words).replace("▁", "").replace("Ġ", "").split())


def _must_follow(tokenizer: Any, own: Any, settings: dict[str, Any]) -> bool:
    backend, known = tokenizer.backend_tokenizer, {*inspect.signature(type(tokenizer)).parameters, "fix_mistral_regex"}
    given = {name for name in known if settings.get(name) is not None}
    theirs, ours = _words(backend), _words(own)
    if _letters(theirs) != _letters(ours):
        return given.isdisjoint(_SPELLING)
    if theirs == ours or given.intersection(_SPELLING + _SPLITTING):
        return False
    ids, own_ids = ([token.id for word in each for token in backend.model.tokenize(word)] for each in (theirs, ours))
    return ids != own_ids


def follow_normalizer(tokenizer: Any, spec: dict[str, Any] | None, path: str, settings: dict[str, Any]) -> None:
    """`spec` is the content of the file at `path`, and `settings` are the arguments that `tokenizer` was built with."""
    if spec is None:
        return
    backend = tokenizer.backend_tokenizer
    steps = {name: spec.get(name) for name in ("normalizer", "pre_tokenizer", "decoder")}
    own = type(backend).from_str(json.dumps({"model": {"type": "WordLevel", "vocab": {}, "unk_token": ""}, **steps}))
    # A model counts on the steps before it, so they are taken together.
    if not hasattr(tokenizer, "_saved_class"):
        if not _must_follow(tokenizer, own, settings):
            return
        take_model(tokenizer, spec["model"], path)
    backend.normalizer, backend.pre_tokenizer = own.normalizer, own.pre_tokenizer
    backend.decoder = own.decoder or backend.decoder
