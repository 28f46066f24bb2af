"""
Saves the code of a class of the user's own beside its weights.

The Auto classes build the library's class for a `model_type` that they know, whatever `auto_map` says, unless they are
told to trust the code. So the saved config has no such `model_type`, which leaves them only a question or an error.
"""

import ast
import inspect
import json
import os
import re
import sys
from dataclasses import dataclass, field
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ...dynamic_module_utils import get_relative_imports
from ...models.auto.configuration_auto import CONFIG_MAPPING_NAMES
from ...utils import CONFIG_NAME
from ..distributed.fsdp import own_class
from ..families import LIBRARY_TYPE_KEY, built_anew, family_of_config, is_classifier, type_of
from ..folder.code_digest import is_foreign_module
from ..folder.names import CODE_NAME


# The Auto classes mark the config class that they load, so it cannot be the library's, nor have its name.
_ENTRY = '''\
"""What the Auto classes load with `trust_remote_code=True`."""

from {config_module} import {config} as _Config
from {model_module} import {model} as _Model


class CarriedConfig(_Config):
    pass


class {model}(_Model):
    config_class = CarriedConfig
'''
_SCRIPT = re.compile(rb"""["']__main__["']|\b(pretrain|finetune|\w*Trainer|login)\(""")


@dataclass(frozen=True)
class Code:
    """The `files` that a class needs, by their names in a folder, or the `obstacle` to saving them."""

    files: dict[str, bytes] = field(default_factory=dict)
    obstacle: str | None = None


def _is_librarys(kind: Any) -> bool:
    return kind.__module__.startswith("transformers.")


def _add_module(path: Path, files: dict[str, bytes], is_shared: bool) -> str:
    """
    Adds it and those that it imports relatively, and returns its new name. That has a prefix, so that a run never
    takes the user's own file for one that it wrote. Code that `is_shared` came from a model's folder.
    """
    name, source = f"{CODE_NAME}_{path.stem.removeprefix(f'{CODE_NAME}_')}", path.read_bytes()
    content = re.sub(rf"(?m)^(\s*from\s+\.)(?!{CODE_NAME}_)".encode(), rf"\1{CODE_NAME}_".encode(), source)
    if files.get(f"{name}.py") == content:
        return f".{name}"
    if files.setdefault(f"{name}.py", content) != content or not name.isidentifier():
        raise ValueError(f"the name {path.name} cannot be used for it")
    is_main = Path(getattr(sys.modules["__main__"], "__file__", None) or "").resolve() == path.resolve()
    if not is_shared and (is_main or _SCRIPT.search(source)):
        raise ValueError(f"{path.name} looks like a script, which may hold secrets")
    imported = []
    for node in ast.walk(ast.parse(source)):
        imported += [each.name for each in node.names] if isinstance(node, ast.Import) else []
        imported += ["." * node.level + (node.module or "")] if isinstance(node, ast.ImportFrom) else []
    for module in imported:
        if module[0] == "." and module[1:].isidentifier() and module[1:] in get_relative_imports(path):
            _add_module(path.with_name(f"{module[1:]}.py"), files, is_shared)
        elif module[0] == "." or not (is_shared or _is_at_hand(module.partition(".")[0])):
            raise ValueError(f"{path.name} imports {module}, and only `from .module import name` can be followed")
    return f".{name}"


def _is_at_hand(package: str) -> bool:
    """Whether it is installed, or is not to be had here either."""
    spec = find_spec(package)
    places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
    return spec is None or any(is_foreign_module(package, place) for place in places)


@cache
def code_of(model_class: Any, config_class: Any) -> Code:
    """It is read once, since a file may be edited while its class trains."""
    files: dict[str, bytes] = {}
    names = {}
    for role, given in (("model", model_class), ("config", config_class)):
        kind: Any = given.__base__ if given.__module__.endswith(f".{CODE_NAME}") and given.is_remote_code() else given
        module, names[role] = sys.modules.get(kind.__module__), kind.__name__
        file = getattr(module, "__file__", None)
        if not file or getattr(module, kind.__name__, None) is not kind:
            return Code(obstacle=f"{kind.__name__} is not defined at the top of a module's file")
        try:
            is_shared = kind.__module__.startswith("transformers_modules.")
            names[f"{role}_module"] = (
                kind.__module__ if _is_librarys(kind) else _add_module(Path(file), files, is_shared)
            )
        except (OSError, SyntaxError, ValueError) as error:
            return Code(obstacle=str(error))
    return Code(files | {f"{CODE_NAME}.py": _ENTRY.format(**names).encode()})


def _layout(model: Any) -> list[Any]:
    """The class of each layer and, where that is the user's own, the numbers that it holds."""
    layout = []
    for name, layer in model.named_modules():
        held = {} if type(layer).__module__.startswith(("transformers.", "torch.")) else vars(layer)
        numbers = {key: each for key, each in held.items() if type(each) in (int, float) and key[0] != "_"}
        layout.append((name, own_class(layer), numbers))
    return layout


def read_code(model: Any, is_object: bool = False) -> Code | None:
    """
    The code of `model`, or `None` if it is a plain one of the library's. If it `is_object` of the user's making, it may
    differ from what its class builds from the config.
    """
    kind = own_class(model)
    if is_object:
        anew, arguments = built_anew(kind, model.config), inspect.signature(kind).parameters.values()
        has_options = not _is_librarys(kind) and sum(each.kind < each.VAR_POSITIONAL for each in arguments) > 1
        if has_options or anew is None or _layout(anew) != _layout(model):
            return Code(obstacle="its class and its config may not be all that it is made from")
    return None if _is_librarys(kind) else code_of(kind, model.config.__class__)


def carry_code(model: Any, folder: str | os.PathLike, code: Code | None = None) -> None:
    """
    Follows `model.save_pretrained(folder)`. The Auto classes then build the model's own class or none.

    Args:
        model ([`PreTrainedModel`]): The model. It is not changed.
        folder (`str` or `os.PathLike`): Where it was saved.
        code (`Code`, *optional*): What `read_code` gave before the training. By default it is read now.
    """
    code, path = code or read_code(model), Path(folder, CONFIG_NAME)
    if not path.is_file():  # Only adapters were saved.
        return
    saved = json.loads(path.read_bytes())
    if code is None and LIBRARY_TYPE_KEY not in saved:
        return
    # These may have come with the config, from a model of another class.
    config = {key: value for key, value in saved.items() if key not in ("auto_map", LIBRARY_TYPE_KEY)}
    if code:
        config[LIBRARY_TYPE_KEY] = type_of(model.config)
        if config.get("model_type") in CONFIG_MAPPING_NAMES:
            config[LIBRARY_TYPE_KEY] = config.pop("model_type")
    if code and code.files:
        for name, content in code.files.items():
            Path(folder, name).write_bytes(content)
        auto_class = family_of_config(model.config).architecture.auto_class.__name__
        auto_class = "AutoModelForSequenceClassification" if is_classifier(type(model)) else auto_class
        classes = {"AutoConfig": "CarriedConfig", auto_class: own_class(model).__name__}
        config["auto_map"] = {auto: f"{CODE_NAME}.{name}" for auto, name in classes.items()}
    path.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n", encoding="utf-8")
