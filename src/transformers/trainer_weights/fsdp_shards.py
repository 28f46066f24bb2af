"""Reads the folders that `torch.distributed.checkpoint` writes. Its own reader would run any code in their pickles."""

import io
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.distributed import checkpoint
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata


_RECORDS = {
    "torch.distributed.checkpoint.metadata": (
        "BytesStorageMetadata ChunkStorageMetadata Metadata MetadataIndex StorageMeta TensorProperties "
        "TensorStorageMetadata _MEM_FORMAT_ENCODING"
    ),
    "torch.distributed.checkpoint.filesystem": "_StorageInfo",
    "torch.serialization": "_get_layout",
    "torch": "Size",
}


class _RecordsOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("pathlib") and name in ("PosixPath", "WindowsPath"):
            return Path
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not is_dtype and name not in _RECORDS.get(module, "").split():
            raise pickle.UnpicklingError(f"it names {module}.{name}, which could run code")
        return super().find_class(module, name)


class _Reader(checkpoint.FileSystemReader):
    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        path = Path(self.path, ".metadata")
        try:
            return _RecordsOnly(io.BytesIO(path.read_bytes())).load()
        except (EOFError, pickle.UnpicklingError) as error:
            raise ValueError(f"{path} cannot be read: {error}. Resume from another checkpoint.") from None


class _Planner(checkpoint.DefaultLoadPlanner):
    def load_bytes(self, read_item: Any, value: io.BytesIO) -> None:
        self.state_dict[read_item.dest_index.fqn] = torch.load(value, weights_only=True)


def read_sharded(folder: Path, like: Callable[[tuple, torch.Size], Any]) -> dict[tuple, Any]:
    """
    Each value in `folder`, by its keys in the nested dicts and lists that were saved.

    If `like(keys, shape)` gives a DTensor, only this process's part of that tensor is read. No process waits for another.
    """
    metadata = _Reader(folder).read_metadata()
    values: dict[str, Any] = dict.fromkeys(metadata.state_dict_metadata)
    for name, entry in metadata.state_dict_metadata.items():
        if isinstance(entry, TensorStorageMetadata):
            model, dtype = like(metadata.planner_data[name], entry.size), entry.properties.dtype
            values[name] = (
                torch.empty(entry.size, dtype=dtype) if model is None else torch.empty_like(model, dtype=dtype)
            )
    planner = _Planner(flatten_state_dict=False, flatten_sharded_tensors=False)
    try:
        checkpoint.load(values, storage_reader=_Reader(folder), planner=planner, no_dist=True)
    except checkpoint.CheckpointException as error:  # It is no `Exception`.
        causes = "; ".join(repr(cause) for cause, _ in error.failures.values())
        raise ValueError(f"{folder} cannot be read: {causes:.300}. Resume from another checkpoint.") from None
    return {tuple(metadata.planner_data[name]): value for name, value in planner.state_dict.items()}
