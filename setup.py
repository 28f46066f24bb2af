"""Builds the fork: upstream's pinned release, a build requirement, with our patches laid over it."""

import shutil
import sys
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path

from setuptools import Command, Distribution, setup
from setuptools.command.build import build


ROOT = Path(__file__).resolve().parent
sys.path.insert(0, str(ROOT / "utils"))

from composer import editable  # noqa: E402
from composer.compose import compose  # noqa: E402
from composer.patches import load_patches, pinned_version  # noqa: E402
from composer.tree import write_package  # noqa: E402


FORK_RELEASE = 1
# What the example needs beyond upstream's own requirements and the `requires` of the patches.
REQUIRED_EXTRAS = ("torch", "sentencepiece")
EXAMPLE_REQUIRES = ["datasets>=5.2"]
# Upstream allows 1.1, which its own Trainer cannot run with. FSDP2 can save whole weights from 1.7.
ACCELERATE = "accelerate>=1.7"
DEVELOPMENT = [
    "build",
    "hypothesis",
    "ipykernel",
    "mypy",
    "nbclient",
    "parameterized",
    "peft",
    "pip",
    "pytest",
    "pytest-timeout",
    "pytest-xdist",
    "ruff==0.14.10",
    "torchdata",
    "trackio",
    "wandb",
]
UPSTREAM_TESTS = ["httpx", "pytest-asyncio", "pytest-env", "pytest-order", "timeout-decorator"]

VERSION = pinned_version(ROOT)
try:
    UPSTREAM = distribution("transformers")
except PackageNotFoundError:
    sys.exit(f"The build needs transformers {VERSION} from PyPI. Leave build isolation on, or install it first.")
if UPSTREAM.version != VERSION:
    sys.exit(f"The build needs transformers {VERSION} from PyPI, not {UPSTREAM.version}. Leave build isolation on.")
PRISTINE = Path(str(UPSTREAM.locate_file("transformers")))
PATCHES = load_patches(ROOT).values()


def requirements() -> tuple[list[str], dict[str, list[str]]]:
    """Upstream's requirements with ours, and its extras with `fork-dev` and `fork-upstream`."""
    from packaging.requirements import Requirement

    required = [*EXAMPLE_REQUIRES, ACCELERATE, *(name for patch in PATCHES for name in patch.requires)]
    extras: dict[str, list[str]] = {name: [] for name in UPSTREAM.metadata.get_all("Provides-Extra") or []}
    for line in UPSTREAM.requires or []:
        head, found, extra = line.rpartition("extra == ")
        if found:
            extras[extra.strip('"')].append(str(Requirement(head.removesuffix("and ").rstrip("; "))))
        else:
            required.append(line)
    required += [line for extra in REQUIRED_EXTRAS for line in extras[extra]]
    judging = [*DEVELOPMENT, *extras["quality"], *UPSTREAM_TESTS]
    return sorted(set(required)), {**extras, "fork-dev": DEVELOPMENT, "fork-upstream": judging}


class Compose(Command):
    """The build step that makes the `transformers` package."""

    editable_mode = False

    def initialize_options(self) -> None:
        self.build_lib = ""

    def finalize_options(self) -> None:
        self.build_lib = self.get_finalized_command("build").build_lib

    def run(self) -> None:
        if self.editable_mode:
            self.install_hook(Path(self.get_finalized_command("install").install_lib))
            return
        changes = compose(PATCHES, ROOT, PRISTINE)
        edited = sorted(name for name in changes if (PRISTINE / name).exists())
        added = sorted(changes.keys() - set(edited))
        # The Apache licence asks that upstream's copy of it goes along, and that changed files are named.
        licence = UPSTREAM.read_text("licenses/LICENSE") or ""
        notice = [f"This is a modified transformers {VERSION}.", "", "Changed:", *edited, "", "Added:", *added, ""]
        legal = {"LICENSE.upstream": licence, "NOTICE": "\n".join(notice)}
        write_package(PRISTINE, changes | legal, Path(self.build_lib, "transformers"))

    def install_hook(self, site_packages: Path) -> None:
        editable.install(ROOT, PRISTINE)
        shutil.copyfile(ROOT / "utils/composer/hook.py", site_packages / "_transformers_fork_hook.py")
        hook = f"import _transformers_fork_hook; _transformers_fork_hook.install({str(ROOT)!a})"
        lines = f"{editable.composed_package(ROOT).parent}\n{hook}\n"
        (site_packages / "_transformers_fork.pth").write_text(lines, encoding="locale")


class Build(build):
    sub_commands = [("compose", None)]


class ComposedDistribution(Distribution):
    def has_pure_modules(self) -> bool:
        # No package is listed, since none exists before `compose` runs. Setuptools would then install nothing.
        return True


install_requires, extras_require = requirements()
setup(
    version=f"{VERSION}+fork.{FORK_RELEASE}",
    install_requires=install_requires,
    extras_require=extras_require,
    entry_points={"console_scripts": [f"{point.name} = {point.value}" for point in UPSTREAM.entry_points]},
    cmdclass={"build": Build, "compose": Compose},
    distclass=ComposedDistribution,
)
