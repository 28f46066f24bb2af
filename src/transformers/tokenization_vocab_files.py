"""Lets a tokenizer's constructor take the files that its `from_pretrained` reads."""

import functools
import inspect
import os
from collections.abc import Callable
from typing import Any

from .tokenization_file_model import follow_file, is_sentencepiece, with_scores
from .tokenization_file_normalizer import follow_normalizer


_SUFFIXES = (".model", ".spm", ".json", ".txt")
# With one of these, the vocabulary is already built, and a file beside it only says where it came from.
_BUILT = ("tokenizer_object", "gguf_file")


def accept_vocab_files(cls: type) -> None:
    """Makes the constructor of a tokenizer class take paths. Other people's classes read their own arguments."""
    if _is_in_library(cls) and "__init__" in vars(cls):
        cls.__init__ = _taking_files(vars(cls)["__init__"])  # type: ignore[misc]


def _is_in_library(cls: type) -> bool:
    return cls.__module__.startswith("transformers.models.")


def _taking_files(init: Callable[..., None]) -> Callable[..., None]:
    parameters = list(inspect.signature(init).parameters)[1:]

    @functools.wraps(init)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> None:
        args = tuple(map(_as_text, args))
        kwargs = {name: _as_text(value) for name, value in kwargs.items()}
        given = kwargs
        if "vocab" in parameters and hasattr(self, "_convert_from_sentencepiece"):
            cls = next(filter(_is_in_library, type(self).__mro__))
            if args and (parameters[0] == "vocab" or _is_path(args[0], parameters[0])):
                args, kwargs = (), _by_name(cls, parameters, args, kwargs)
            given, kwargs = kwargs, _read_files(cls, kwargs)
        init(self, *args, **kwargs)
        if kwargs is not given:
            path = given.get("vocab") or given["vocab_file"]
            spec = follow_file(self, {"tokenizer_file" if path.endswith("tokenizer.json") else "vocab_file": path})
            follow_normalizer(self, spec, path, given)

    return wrapper


def _as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _is_path(value: Any, parameter: str) -> bool:
    return isinstance(value, str) and (
        parameter in ("vocab", "merges") or value.lower().endswith(_SUFFIXES) or os.path.isfile(value)
    )


def _by_name(cls: Any, parameters: list[str], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Names the positional arguments. The files come first, also where the signature starts with something else."""
    files = ["vocab", "merges"] if "merges" in parameters else ["vocab"]
    files += [name for name in cls.vocab_files_names if name == "entity_vocab_file"]
    named = {}
    for index, (parameter, value) in enumerate(zip(parameters, args)):
        if index < len(files) and _is_path(value, parameter):
            named[files[index]] = value
        elif parameters[0] == "vocab" and parameter != "kwargs":
            named[parameter] = value
    if len(named) < len(args) or named.keys() & kwargs.keys():
        raise TypeError(f"Pass the arguments of {cls.__name__} that follow its files by name, and each only once.")
    return {**named, **kwargs}


def _read_files(cls: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """`kwargs` with the vocabulary that their files hold."""
    if not isinstance(kwargs.get("vocab"), str | None) or any(kwargs.get(name) is not None for name in _BUILT):
        return kwargs
    path = kwargs.get("vocab") or kwargs.get("vocab_file")
    whole = kwargs.get("tokenizer_file")
    if whole and os.path.isfile(whole) and not kwargs.get("vocab"):
        return kwargs
    merges = kwargs.get("merges") or kwargs.get("merges_file")
    for file in (path or whole, merges):
        if isinstance(file, str) and not os.path.isfile(file):
            raise FileNotFoundError(
                f"{file} is not a file. For a folder or a name on the Hub, use `{cls.__name__}.from_pretrained`."
            )
    if not path:
        return kwargs

    kwargs = {name: value for name, value in kwargs.items() if name != "vocab"}
    if path.endswith("tokenizer.json"):
        from tokenizers import Tokenizer

        kwargs.setdefault("added_tokens_decoder", Tokenizer.from_file(path).get_added_tokens_decoder())
        return with_scores(cls, cls.convert_to_native_format(**{**kwargs, "tokenizer_file": path}))
    kwargs["vocab_file"] = path
    if is_sentencepiece(path):
        # The conversion lists the model's control pieces under the older name.
        if kwargs.get("additional_special_tokens") and not kwargs.get("extra_special_tokens"):
            kwargs["extra_special_tokens"] = kwargs.pop("additional_special_tokens")
        return cls._convert_from_sentencepiece(path, kwargs)
    if cls.vocab_files_names.get("vocab_file", "").endswith(".model") and _algorithm(cls) == "Unigram":
        raise ValueError(f"{path} is not a SentencePiece model. Pass the file that ends in .model, not in .vocab.")
    return {**cls.convert_to_native_format(**kwargs), **({"tokenizer_file": whole} if whole else {})}


def _algorithm(cls: Any) -> str:
    return getattr(cls.model, "__name__", "Unigram")
