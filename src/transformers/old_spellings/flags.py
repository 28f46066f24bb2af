"""The old arguments as `HfArgumentParser` meets them: on a command line, or as keys of a file."""

import argparse
import sys
from collections.abc import Callable, Sequence
from typing import Any

from .argument_table import OLD_ARGUMENTS, Renamed, Values
from .arguments import agrees, old_names


class OldFlags:
    """
    Takes the old flags out of a command line, and leaves the others in `rest`.

    They are never added to `parser`, so its help stays, and a flag that the script declares is the script's.
    """

    def __init__(self, parser: Any, args: Sequence[str] | None, to_bool: Callable[[str], bool]) -> None:
        self.parser = parser
        self.words = list(sys.argv[1:] if args is None else args)
        ours = argparse.ArgumentParser(
            parser.prog, argparse.SUPPRESS, add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS
        )
        for name in {name for dtype in parser.dataclass_types for name in old_names(dtype)}:
            row = OLD_ARGUMENTS[name]
            options: dict[str, Any] = {"type": row.kind}
            if row.kind is bool:
                options = {"type": to_bool, "nargs": "?", "const": True}
                if row.default is True and (flags := self._free_flags(f"no_{name}")):
                    ours.add_argument(*flags, dest=name, action="store_false")
            if flags := self._free_flags(name):
                ours.add_argument(*flags, dest=name, **options)
        found, self.rest = ours.parse_known_args(self.words)
        self.values = vars(found)

    def _free_flags(self, name: str) -> list[str]:
        # The start of a flag is an abbreviation of it.
        declared = self.parser._option_string_actions
        flags = {f"--{name}", f"--{name.replace('_', '-')}"}
        return [flag for flag in sorted(flags) if not any(each.startswith(flag) for each in declared)]

    def add_to(self, dtype: type, inputs: dict[str, Any]) -> dict[str, Any]:
        """The arguments of `dtype`'s constructor. A default in `inputs` gives way to an old flag."""
        old = {name: self.values[name] for name in old_names(dtype) if name in self.values}
        typed = {word[2:].partition("=")[0].replace("-", "_") for word in self.words if word.startswith("--")}
        outdated = {
            row.new
            for name, value in old.items()
            if isinstance(row := OLD_ARGUMENTS[name], Renamed)
            and row.new not in typed
            and row.read(inputs[row.new]) == row.read(self.parser.get_default(row.new))
            and not agrees(row, value, inputs[row.new])
        }
        if "logging_dir" in old and "report_to" not in typed and inputs["report_to"] == "none":
            outdated.add("report_to")
        return {name: value for name, value in inputs.items() if name not in outdated} | old


def old_keys(dtypes: Sequence[Any], dtype: type, values: Values) -> dict[str, Any]:
    """The old arguments of `dtype` among `values`, without those that another of `dtypes` declares."""
    declared = {name for each in dtypes for name in each.__dataclass_fields__}
    return {name: values[name] for name in old_names(dtype) if name in values and name not in declared}
