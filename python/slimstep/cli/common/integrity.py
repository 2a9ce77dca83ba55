"""Reads checkpoints only once they are known to be whole, and runs no code from them."""

import hashlib
import io
import pickle
import zipfile
from pathlib import Path
from typing import IO, Any

# All that the index of a torch.distributed.checkpoint folder is made of.
_INDEX_MODULE = "torch.distributed.checkpoint.metadata"
_INDEX_NAMES = {
    *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
    *("TensorStorageMetadata", "ChunkStorageMetadata", "BytesStorageMetadata"),
}
_OTHER_NAMES = {
    ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
    ("torch.serialization", "_get_layout"),
    ("pathlib", "PosixPath"),
    ("pathlib._local", "PosixPath"),
}
_TORCH_NAMES = {"Size", "float64", "float32", "float16", "bfloat16", "bool"}
_TORCH_NAMES |= {"int64", "int32", "int16", "int8", "uint8"}


def is_whole(archive: Path | IO[bytes]) -> bool:
    """`torch.save` writes a checksum for each part, which `torch.load` does not compare."""
    try:
        with zipfile.ZipFile(archive) as parts:
            # torch would take a part that is marked as a folder to be empty.
            return parts.testzip() is None and not any(it.external_attr for it in parts.infolist())
    except Exception:  # zipfile raises almost any type, by where the damage is.
        return False


def index_digest(folder: Path) -> str:
    """The index is the one file of a folder of shards that has no checksum of its own."""
    return hashlib.sha256((folder / ".metadata").read_bytes()).hexdigest()


def read_index(folder: Path) -> Any:
    with (folder / ".metadata").open("rb") as file:
        return _IndexUnpickler(file).load()


def damaged_shard(folder: Path, rank: int = 0, ranks: int = 1) -> str | None:
    """The name of a damaged file, if this rank's share of the folder's tensors has one."""
    for place in list(read_index(folder).storage_data.values())[rank::ranks]:
        try:
            with (folder / place.relative_path).open("rb") as file:
                file.seek(place.offset)
                if is_whole(io.BytesIO(file.read(place.length))):
                    continue
        except OSError:
            pass
        return str(place.relative_path)
    return None


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        is_known = name in {_INDEX_MODULE: _INDEX_NAMES, "torch": _TORCH_NAMES}.get(module, ())
        if not is_known and (module, name) not in _OTHER_NAMES:
            raise pickle.UnpicklingError(f"it names {module}.{name}")
        found = super().find_class(module, name)
        return _without_later_fields(found) if name == "TensorProperties" else found


def _without_later_fields(properties: Any) -> Any:
    """A later torch adds the strides at the end, which would stop an earlier one from resuming."""
    count = len(properties().__getstate__())

    def set_state(self: object, state: tuple[Any, ...]) -> None:
        properties.__setstate__(self, state[:count])

    return type(properties.__name__, (properties,), {"__setstate__": set_state})
