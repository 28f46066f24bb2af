"""Applies patches to a pristine package. The wheel, the editable install and the export all start here."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from .edits import KINDS, check_keys, drop_unused_imports
from .errors import ComposeError
from .nearest import nearest_file
from .patches import PACKAGE, Patch
from .source import Source


def compose(patches: Iterable[Patch], root: Path, upstream: Path) -> dict[str, str | Path]:
    """
    Works out how `patches` change the `transformers` package folder `upstream`. Writes nothing.

    Returns:
        For each path in the package that differs, the file's new text or the `Path` of a module of ours.
    """
    steps = list(compose_in_steps(patches, root, upstream))
    return steps[-1] if steps else {}


def compose_in_steps(patches: Iterable[Patch], root: Path, upstream: Path) -> Iterator[dict[str, str | Path]]:
    """What `compose` would return for the first patch, for the first two, and so on."""
    edited: dict[str, Source] = {}
    added: dict[str, str | Path] = {}
    for patch in patches:
        for module in patch.modules:
            # Patches that put modules into the same new package each bring its `__init__.py`.
            if (upstream / module).exists() or (module in added and not module.endswith("/__init__.py")):
                raise ComposeError(f"{patch.path} adds {module}, which exists already. Rename it.")
            added[module] = root / PACKAGE / module
            if not (root / PACKAGE / module).is_file():
                raise ComposeError(f"{patch.path} lists {PACKAGE}{module}, which does not exist.")
        earlier_imports = {file: list(source.added_imports) for file, source in edited.items()}
        for number, edit in enumerate(patch.edit, 1):
            file = edit.get("file", "__init__.py")
            try:
                check_keys(edit)
                if file not in edited:
                    if not (upstream / file).is_file():
                        raise ComposeError(f"there is no such file.{nearest_file(upstream, file)}")
                    edited[file] = Source((upstream / file).read_text("utf-8"))
                KINDS[edit["kind"]][0](edited[file], edit, root / PACKAGE)
            except (ComposeError, FileNotFoundError) as error:
                kind = type(error) if isinstance(error, ComposeError) else ComposeError
                raise kind(f"{patch.path}, edit {number} ({file}): {error}") from None
        for file in earlier_imports.keys() & {edit["file"] for edit in patch.edit if edit["kind"] == "replace"}:
            drop_unused_imports(edited[file], earlier_imports[file])
        yield {**{file: source.text for file, source in edited.items()}, **added}
