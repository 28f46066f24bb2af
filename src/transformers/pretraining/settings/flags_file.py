"""Parses a file of flags, so that a value means what the same words mean on the command line."""

import json
import os
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from .flags import GROUPS, Flags, Groups, kinds_of


FILE_SUFFIXES = (".json", ".yaml", ".yml")


def _refuse_repeats(names: Iterable[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"{name} is given {count} times. Give it once, with a list if it takes several values.")


def _json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    _refuse_repeats(name for name, _ in pairs)
    return dict(pairs)


def _setting(node: yaml.Node) -> Any:
    """A value inside a mapping, which the command line would spell as JSON."""
    if isinstance(node, yaml.MappingNode):
        return {name: _setting(value) for name, value in _items(node)}
    if isinstance(node, yaml.SequenceNode):
        return [_setting(each) for each in node.value]
    if node.tag.endswith((":bool", ":null")):
        return yaml.safe_load(node.value)
    for number in () if getattr(node, "style", None) else (int, float):
        try:
            return number(node.value)
        except ValueError:
            pass
    return node.value


def _items(node: yaml.MappingNode) -> list[tuple[str, yaml.Node]]:
    _refuse_repeats(str(key.value) for key, _ in node.value)
    yaml.SafeLoader("").flatten_mapping(node)
    return [(str(key.value), value) for key, value in node.value]


def _words(name: str, node: yaml.Node, kinds: list[Any]) -> Any:
    """The value as it is written, for the flag's own type to read. YAML would make 34 of `042`, and false of `no`."""
    if isinstance(node, yaml.SequenceNode):
        return [each.value if isinstance(each, yaml.ScalarNode) else _setting(each) for each in node.value]
    if not isinstance(node, yaml.ScalarNode):
        return _setting(node)
    if not node.value and bool in kinds:
        raise ValueError(f"{name} has no value. Write `{name}: true` or `{name}: false`.")
    if node.tag.endswith(":null"):
        return None
    # A path may have a space in it.
    is_several = list in kinds and not node.style and not name.endswith("_file")
    return node.value.split() if is_several and " " in node.value else node.value


def _parse(content: bytes, is_json: bool, groups: Groups) -> Any:
    if is_json:
        return json.loads(content, object_pairs_hook=_json_object)
    if isinstance(root := yaml.compose(content, yaml.SafeLoader), yaml.MappingNode):
        return {name: _words(name, node, kinds_of(name, groups)) for name, node in _items(root)}
    return None


def read_flags_file(path: str | os.PathLike, groups: Groups = GROUPS) -> Flags:
    """The flags in a JSON or YAML file, for `normalize`."""
    file = Path(path).expanduser()
    try:
        content = _parse(file.read_bytes(), file.suffix.lower() == ".json", groups)
    except (RecursionError, ValueError, yaml.YAMLError) as error:
        raise ValueError(f"Cannot read the flags in {path}: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f'{path} must map each flag\'s name to its value, as in `"max_steps": 1000`.')
    return content
