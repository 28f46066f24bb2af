"""Says which files go to the Hub. They are copied into a folder of their own, so nothing else can go along."""

import json
import shutil
import tempfile
from collections.abc import Container, Iterable
from pathlib import Path

from ..trainer_resume.saving.checksums import CHECKSUMS_NAME
from .outputs import RECORD_NAME
from .record import RunRecord


# A pickle, with the paths of this machine.
_ARGUMENTS_NAME = "training_args.bin"


def model_files(saved: Iterable[str]) -> dict[str, str]:
    """Of the files that the run `saved`, each one's name on the Hub and in its folder."""
    names = sorted(name for name in saved if name != _ARGUMENTS_NAME)
    # The card and the plot are `run_README.md` and `run_loss.png` if the user has files of their names.
    return {name if name == RECORD_NAME else name.removeprefix("run_"): name for name in names}


def result_files(record: RunRecord) -> dict[str, str]:
    return model_files([*record.files, RECORD_NAME])


def checkpoint_files(saved: Iterable[str], is_streamed: bool) -> dict[str, str]:
    """A stream's position holds some of the corpus. Without it, a resume replays the stream."""
    return {name: name for name in saved if not (is_streamed and name.startswith("data_state_"))}


def fill_outbox(work: Path, folder: Path, files: dict[str, str], in_use: Container[Path]) -> Path:
    """A new folder in `work`, with copies of these `files` of `folder`. It lasts as long as it is `in_use`."""
    for earlier in work.glob("upload-*"):
        if earlier not in in_use:
            shutil.rmtree(earlier)
    outbox = Path(tempfile.mkdtemp(prefix="upload-", dir=work))
    for name, source in files.items():
        (outbox / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(folder / source, outbox / name)
    if CHECKSUMS_NAME in files:
        content = json.loads((outbox / CHECKSUMS_NAME).read_bytes())
        content["xxh3_128"] = {name: each for name, each in content["xxh3_128"].items() if name in files}
        (outbox / CHECKSUMS_NAME).write_text(json.dumps(content, indent=2), encoding="utf-8")
    return outbox
