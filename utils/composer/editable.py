"""Keeps an editable install's package, in `.composed/site`, in step with the checkout."""

import hashlib
from pathlib import Path

from .errors import ComposeError
from .patches import PACKAGE, load_patches, pinned_version
from .tree import package_files, write_atomically, write_package


def pristine_package(root: Path) -> Path:
    return root / ".composed" / "upstream" / "transformers"


def composed_package(root: Path) -> Path:
    return root / ".composed" / "site" / "transformers"


def install(root: Path, upstream: Path) -> None:
    """Keeps a copy of the pristine package `upstream`, which leaves with the build's environment, and composes."""
    write_package(upstream, {}, pristine_package(root))
    write_atomically(root / ".composed" / "version", pinned_version(root).encode())
    (root / ".composed" / "stamp").unlink(missing_ok=True)
    refresh(root)


def _stamp(root: Path) -> bytes:
    inputs = [root / "pyproject.toml"]
    for folder in ("patches", PACKAGE, "utils/composer"):
        inputs += sorted(path for path in package_files(root / folder).values() if path.suffix in (".py", ".toml"))
    contents = (bytes(path.relative_to(root)) + path.read_bytes() for path in inputs)
    return hashlib.sha256(b"".join(contents)).hexdigest().encode()


def refresh(root: Path) -> None:
    """Recomposes from the pristine copy if the checkout has changed. Many processes may call this at once."""
    folder = root / ".composed"
    stamp, stamp_file = _stamp(root), folder / "stamp"

    def is_fresh() -> bool:
        try:
            return stamp_file.read_bytes() == stamp and (composed_package(root) / "__init__.py").exists()
        except FileNotFoundError:
            return False

    if is_fresh():
        return
    version = pinned_version(root)
    if not pristine_package(root).is_dir() or (folder / "version").read_text() != version:
        raise ComposeError(f"{folder} does not hold transformers {version}. Run `pip install -e .` in {root}.")

    # Imported late, because the check above runs on every `import transformers`.
    from filelock import FileLock

    from .compose import compose

    with FileLock(folder / "lock"):
        if not is_fresh():
            changes = compose(load_patches(root).values(), root, pristine_package(root))
            stamp_file.unlink(missing_ok=True)
            write_package(pristine_package(root), changes, composed_package(root), link=True)
            write_atomically(stamp_file, stamp)
