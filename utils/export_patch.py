"""Exports one patch as a local branch in a clone of transformers, and prints a draft description. Never pushes."""

import argparse
import sys
from pathlib import Path

from composer.errors import ComposeError
from composer.patches import exported_patches
from exporter.branch import export
from exporter.commands import ExportError
from exporter.description import describe


ROOT = Path(__file__).resolve().parents[1]


def main(argv: list[str] | None = None, root: Path = ROOT) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("feature", nargs="?", metavar="FEATURE", help="the stem of a file in patches/")
    parser.add_argument("checkout", nargs="?", metavar="CHECKOUT", type=Path, help="a clean clone of transformers")
    parser.add_argument("--list", action="store_true", help="show the features")
    args = parser.parse_args(argv)
    if args.feature is not None if args.list else args.checkout is None:
        parser.error("give FEATURE and CHECKOUT, or --list alone")
    try:
        if args.list:
            for name, patch in sorted(exported_patches(root).items()):
                needs = f" (needs {', '.join(patch.needs)})" if patch.needs else ""
                print(f"{name:34} {patch.kind:8} {patch.title}{needs}")
        else:
            print(describe(export(args.feature, root, args.checkout.resolve()), root), end="")
            print(f"\n{args.checkout} is now on the new branch {args.feature}. Nothing was pushed.", file=sys.stderr)
    except (ComposeError, ExportError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
