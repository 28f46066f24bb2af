"""Sends a run's own files to the Hub. They are copied into a folder of their own, so nothing else can go along."""

import json
import shutil
import tempfile
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from huggingface_hub.errors import HfHubHTTPError, LocalTokenNotFoundError

from ...trainer_resume.saving.checksums import CHECKSUMS_NAME
from ...trainer_utils import HubStrategy
from ...utils import hf_api
from .names import RECORD_NAME, files_in
from .record import RunRecord
from .run_folder import RunFolder


# A pickle, with the paths of this machine.
_ARGUMENTS_NAME = "training_args.bin"


def open_repository(flags: Mapping[str, Any], folder: Path) -> str:
    """The one that the run in `folder` is uploaded to. It is made if need be, which shows that the login may write."""
    name, token = flags.get("hub_model_id") or folder.name, flags.get("hub_token")
    try:
        if flags.get("dry_run"):
            hf_api().whoami(token)
            return name
        return hf_api().create_repo(name, token=token, private=flags.get("hub_private_repo"), exist_ok=True).repo_id
    except (HfHubHTTPError, LocalTokenNotFoundError) as error:
        if isinstance(error, HfHubHTTPError) and error.response.status_code not in (401, 403):
            raise
        raise ValueError(
            f"The Hub does not let you write to {name}. Run `hf auth login` with a token that may write, or pass one in "
            "--hub_token, and check --hub_model_id. Without --push_to_hub, the run can be uploaded later."
        ) from None


def _model_files(saved: Iterable[str]) -> dict[str, str]:
    """Of the files that the run `saved`, each one's name on the Hub and in its folder."""
    names = sorted(name for name in saved if name != _ARGUMENTS_NAME)
    # The card and the plot are `run_README.md` and `run_loss.png` if the user has files of their names.
    return {name if name == RECORD_NAME else name.removeprefix("run_"): name for name in names}


class Uploads:
    """The uploads of the run in `folder` to the repository `repo_id`, which go on in the background."""

    def __init__(self, folder: RunFolder, repo_id: str, flags: Mapping[str, Any]) -> None:
        self.folder, self.repo_id, self.flags = folder, repo_id, flags
        self._jobs: dict[Path, Future] = {}

    @property
    def running(self) -> list[Future]:
        return [job for job in self._jobs.values() if not job.done()]

    def send_checkpoint(self, checkpoint: Path, model_files: list[str], step: int, is_streamed: bool) -> None:
        """Its model and, if `--hub_strategy` says so, all that a resume needs."""
        message, strategy = f"Step {step:,} of pretraining", self.flags.get("hub_strategy", HubStrategy.EVERY_SAVE)
        self._send(checkpoint, _model_files(model_files), message)
        if strategy != HubStrategy.EVERY_SAVE:
            # A stream's position holds some of the corpus. Without it, a resume replays the stream.
            names = [name for name in files_in(checkpoint) if not (is_streamed and name.startswith("data_state_"))]
            place = checkpoint.name if strategy == HubStrategy.ALL_CHECKPOINTS else "last-checkpoint"
            self._send(checkpoint, dict(zip(names, names)), f"{message}, to resume from", place)

    def send_result(self, record: RunRecord, amend: Callable[[Path], None] | None = None) -> None:
        """The files that `record` lists, whose copies `amend` may change. It waits until they have arrived."""
        names = [name for name in (*record.files, RECORD_NAME) if (self.folder.path / name).is_file()]
        try:
            self._send(self.folder.path, _model_files(names), "Pretraining is finished", amend=amend).result()
        finally:
            self._clear_outboxes()

    def _send(
        self,
        folder: Path,
        files: dict[str, str],
        message: str,
        place: str | None = None,
        amend: Callable[[Path], None] | None = None,
    ) -> Future:
        self._clear_outboxes()
        outbox = Path(tempfile.mkdtemp(prefix="upload-", dir=self.folder.work))
        for name, source in files.items():
            (outbox / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(folder / source, outbox / name)
        if amend:
            amend(outbox)
        if CHECKSUMS_NAME in files:
            content = json.loads((outbox / CHECKSUMS_NAME).read_bytes())
            content["xxh3_128"] = {name: each for name, each in content["xxh3_128"].items() if name in files}
            (outbox / CHECKSUMS_NAME).write_text(json.dumps(content, indent=2), encoding="utf-8")
        self._jobs[outbox] = hf_api().upload_folder(
            repo_id=self.repo_id,
            folder_path=str(outbox),
            path_in_repo=place,
            commit_message=message,
            token=self.flags.get("hub_token"),
            revision=self.flags.get("hub_revision"),
            run_as_future=True,
        )
        return self._jobs[outbox]

    def _clear_outboxes(self) -> None:
        self._jobs = {outbox: job for outbox, job in self._jobs.items() if not job.done()}
        for earlier in set(self.folder.work.glob("upload-*")) - self._jobs.keys():
            shutil.rmtree(earlier)
