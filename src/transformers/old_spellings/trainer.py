"""Old arguments and attributes of `Trainer`, and overrides and callbacks written for its old signatures."""

import functools
import inspect
import os
from collections.abc import Callable
from typing import Any, TypeVar

from .notice import warn, warn_once


Class = TypeVar("Class", bound=type)
Method = Callable[..., Any]

# For each method, the parameters that Trainer passes by position, and those that old overrides lack.
_GROWN = {
    "compute_loss": (["model", "inputs"], ["return_outputs", "num_items_in_batch"]),
    "training_step": (["model", "inputs", "num_items_in_batch"], ["num_items_in_batch"]),
    "prediction_step": (["model", "inputs", "prediction_loss_only"], ["ignore_keys"]),
    "log": (["logs", "start_time"], ["start_time"]),
    "evaluate": ([], ["ignore_keys"]),
    "save_model": (["output_dir"], ["_internal_call"]),
    "_save": (["output_dir"], ["state_dict"]),
    "_get_train_sampler": (["train_dataset"], ["train_dataset"]),
}
_KEYWORDS = {
    "tokenizer": "`tokenizer=` is now `processing_class=`.",
    "prediction_loss_only": "`prediction_loss_only=` is now an argument of `TrainingArguments`.",
}
_RENAMED = {
    "tokenizer": "processing_class",
    "is_world_master": "is_world_process_zero",
    "is_local_master": "is_local_process_zero",
}


class _OldAttribute:
    """Reads as today's attribute. Assigning to it makes an ordinary one, which today's subclasses do for themselves."""

    def __init__(self, old: str, new: str) -> None:
        self.old, self.new = old, new

    def __get__(self, trainer: Any, owner: type | None = None) -> Any:
        if trainer is None:
            return self
        value = getattr(trainer, self.new)
        warn_once(f"`Trainer.{self.old}` is now `Trainer.{self.new}`.")
        return value


def takes_old_calls(cls: Class) -> Class:
    """The decorator of `Trainer`."""

    def init_subclass(subclass: type, **kwargs: Any) -> None:
        super(cls, subclass).__init_subclass__(**kwargs)  # type: ignore[arg-type]
        for name in _GROWN:
            method = inspect.getattr_static(subclass, name)
            if inspect.isfunction(method) and not hasattr(method, "drops_parameters") and _lacking(method, name):
                setattr(subclass, name, _without_new_parameters(method, name, getattr(cls, name)))

    cls.__init_subclass__ = classmethod(init_subclass)  # type: ignore[assignment]
    cls.train = _taking_model_path(vars(cls)["train"])  # type: ignore[attr-defined]
    for old, new in _RENAMED.items():
        setattr(cls, old, _OldAttribute(old, new))
    return takes_old_keywords(cls)


def takes_old_keywords(cls: Class) -> Class:
    """The decorator of a Trainer whose constructor lists its parameters."""
    init = vars(cls)["__init__"]
    parameters = list(inspect.signature(init).parameters)[1:]

    @functools.wraps(init)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> None:
        tokenizer, loss_only = (kwargs.pop(name, None) for name in _KEYWORDS)
        given = dict(zip(parameters, args)) | kwargs
        if tokenizer is not None:
            if given.get("processing_class") is None:
                args, kwargs = args[len(parameters) :], given | {"processing_class": tokenizer}
            elif given["processing_class"] is not tokenizer:
                raise ValueError("`tokenizer` and `processing_class` differ. Pass only `processing_class`.")
        if loss_only is False and getattr(given.get("args"), "prediction_loss_only", False):
            raise ValueError("`prediction_loss_only` disagrees with that of `args`. Set it only in `args`.")
        advice = [text for text, value in zip(_KEYWORDS.values(), (tokenizer, loss_only)) if value is not None]
        if advice:
            warn(*advice)
        init(self, *args, **kwargs)
        if loss_only:
            self.args.prediction_loss_only = True

    cls.__init__ = wrapper  # type: ignore[misc]
    return cls


def _taking_model_path(train: Method) -> Method:
    @functools.wraps(train)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        path = kwargs.pop("model_path", None)
        if path is None:
            return train(self, *args, **kwargs)
        path = os.fspath(path)
        resume = args[0] if args else kwargs.pop("resume_from_checkpoint", None)
        if resume is not None and str(resume) != path:
            raise ValueError("`model_path` and `resume_from_checkpoint` differ. Pass only `resume_from_checkpoint`.")
        advice = "`train(model_path=)` is now `train(resume_from_checkpoint=)`."
        # Scripts pass the folder that the model came from, whether or not it is a checkpoint.
        if resume is None and os.path.isdir(path) and not os.path.isfile(os.path.join(path, "trainer_state.json")):
            warn(
                advice, f"{path} has no trainer_state.json, so nothing is read from it and training starts at step 0."
            )
            return train(self, None, *args[1:], **kwargs)
        warn(advice)
        return train(self, path, *args[1:], **kwargs)

    return wrapper


def _fits(signature: inspect.Signature, *args: Any, **kwargs: Any) -> bool:
    try:
        signature.bind_partial(None, *args, **kwargs)
    except TypeError:
        return False
    return True


def _lacking(method: Method, name: str) -> list[str]:
    """The newer parameters that the override `method` cannot take in the way that Trainer passes them."""
    signature, (positional, added) = inspect.signature(method), _GROWN[name]
    return [
        each
        for each in added
        if not (_fits(signature, *positional) if each in positional else _fits(signature, **{each: None}))
    ]


def _without_new_parameters(method: Method, name: str, current: Method) -> Method:
    positional, lacking = _GROWN[name][0], _lacking(method, name)
    count = len([each for each in positional if each not in lacking])
    advice = f"`{method.__qualname__}` should also take `{'` and `'.join(lacking)}`, and is called without."
    if name == "training_step":
        advice += " If it calls `backward` itself, it must first divide the loss by `gradient_accumulation_steps`."

    @functools.wraps(method)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        is_cut = count < len(positional) and len(args) > count
        if not is_cut and not kwargs.keys() & lacking:
            return method(self, *args, **kwargs)
        warn_once(advice)
        if "return_outputs" in lacking and kwargs.get("return_outputs"):
            # In the releases without that parameter, evaluation took the model's own loss.
            return current(self, *args, **kwargs)
        kept = {key: value for key, value in kwargs.items() if key not in lacking}
        return method(self, *(args[:count] if is_cut else args), **kept)

    wrapper.drops_parameters = True  # type: ignore[attr-defined]
    return wrapper


def pass_tokenizer_to(callback: type) -> None:
    """Gives `tokenizer` to the events of a `TrainerCallback` subclass that ask for it and not for `processing_class`."""
    for name, method in list(vars(callback).items()):
        if name.startswith("on_") and inspect.isfunction(method):
            parameters = inspect.signature(method).parameters
            takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
            # `kwargs["tokenizer"]` shows only as a constant.
            code = getattr(inspect.unwrap(method), "__code__", method.__code__)
            asked = {*parameters, *(code.co_consts if takes_any else ())}
            if "tokenizer" in asked and "processing_class" not in asked:
                setattr(callback, name, _with_tokenizer(method, "tokenizer" in parameters, takes_any))


def _with_tokenizer(method: Method, is_named: bool, takes_any: bool) -> Method:
    @functools.wraps(method)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        if "processing_class" in kwargs:
            # A constant may be anything, such as a folder's name, so it earns no warning.
            if is_named:
                warn_once(f"`{method.__qualname__}` takes `tokenizer`, which is now `processing_class`.")
            tokenizer = kwargs["processing_class"] if takes_any else kwargs.pop("processing_class")
            kwargs.setdefault("tokenizer", tokenizer)
        return method(self, *args, **kwargs)

    return wrapper
