"""The names of what a run writes, in its folder and in the cache."""

import os
import re
from collections.abc import Callable
from pathlib import Path

import datasets


RECORD_NAME = "run_flags.json"
CARD_NAME = "README.md"
PLOT_NAME = "loss.png"
STATE_NAME = "trainer_state.json"
RESULT_NAMES = ("train_results.json", "eval_results.json", "test_results.json", "all_results.json")
WORK_NAME = "_run"
EARLIER_NAME = "_earlier"
# In `_run`, the folder of one of a fine-tuning run's trainings.
TRIAL_PREFIX = "trial-"
PREDICTION_NAMES = {split: f"{split}_predictions.jsonl" for split in ("validation", "test")}
# How the names of the modules begin that are saved with a class of the user's own.
CODE_NAME = "carried"

_CHECKPOINT = re.compile(r"(?:_replaced-)?checkpoint-(\d+)")
_MODEL_FILE = re.compile(
    r"(generation_)?config\.json|(model|pytorch_model).*\.(safetensors|bin)(\.index\.json)?|training_args\.bin"
    rf"|tokenizer(_config)?\.json|added_tokens\.json|{CODE_NAME}(_\w+)?\.py"
)


def checkpoint_name(step: int) -> str:
    return f"checkpoint-{step}"


def checkpoint_step(name: str) -> int | None:
    match = _CHECKPOINT.fullmatch(name)
    return int(match[1]) if match else None


def checkpoints_in(folder: Path) -> dict[Path, int]:
    """Each checkpoint in `folder`, whole or not, with its step, oldest first."""
    found = [(step, path) for path in folder.glob("*") if (step := checkpoint_step(path.name)) is not None]
    return {path: step for step, path in sorted(found)}


def files_in(folder: Path) -> list[str]:
    """At any depth."""
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def relative_path(path: str | Path, start: str | Path = os.curdir) -> str:
    """`path` as it is from `start`. No relative path leads to another drive."""
    try:
        return os.path.relpath(path, start)
    except ValueError:
        return os.path.abspath(path)


def is_output_file(name: str) -> bool:
    """Whether a run that ends may put a file of this name into its folder."""
    fixed = (CARD_NAME, PLOT_NAME, STATE_NAME, *RESULT_NAMES, *PREDICTION_NAMES.values())
    return name in fixed or bool(_MODEL_FILE.fullmatch(name))


def is_written_by_a_run(path: Path) -> bool:
    """Whether `path` is, or lies in, something that this or another run wrote into its folder."""
    for entry in (path, *path.parents):
        name = entry.name
        # TensorBoard writes into `runs`.
        is_named_so = name in (RECORD_NAME, WORK_NAME, EARLIER_NAME, "runs") or checkpoint_step(name) is not None
        if is_named_so or is_output_file(name.removeprefix("run_")):
            if (entry.parent / RECORD_NAME).is_file() or (entry.parent / WORK_NAME).is_dir():
                return True
    return False


def cache_folder(cache_dir: str | None) -> Path:
    return Path(cache_dir or datasets.config.HF_DATASETS_CACHE).expanduser().resolve()


def corpus_filter(cache_dir: str | None) -> Callable[[str], bool]:
    """A test for the paths that a folder or a glob must not bring into a corpus."""
    cache = cache_folder(cache_dir)

    def is_cached(path: Path) -> bool:
        return path.is_relative_to(cache) and str(path.relative_to(cache)).startswith(("text_corpus", "models--"))

    return lambda path: is_written_by_a_run(Path(path)) or is_cached(Path(path).resolve())
