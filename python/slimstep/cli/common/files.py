"""Reads, replaces and locks the file in which a command keeps its run."""

import contextlib
import fcntl
import os
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from slimstep.cli.common import integrity, ranks
from slimstep.cli.common.errors import CommandError, failing_as, first_line


def read_file(path: Path) -> object:
    with failing_as(f"cannot resume from {path}", OSError):
        path.open("rb").close()
    damaged = CommandError(f"{path} is cut off, damaged or not a checkpoint")
    if not integrity.is_whole(path):
        raise damaged
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            # Mapped, so that a run which barely fits needs no room for a second copy of itself.
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        except Exception:  # torch.load raises almost any type, by where the damage is.
            raise damaged from None


def replace_file(contents: dict[str, Any], path: Path) -> None:
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as file:
            torch.save(contents, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:
        # torch reports a full disk as a RuntimeError of its own, raised over the real one.
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise CommandError(f"cannot write {path}: {first_line(cause)}") from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


@contextlib.contextmanager
def claim(path: Path, resumed_from: Path | None) -> Iterator[None]:
    """Makes sure that this run can write `path`, and that no other run loses by it."""
    with contextlib.ExitStack() as release:
        ranks.by_first(lambda: release.enter_context(_lock(path, resumed_from)))
        require_shared(path.parent)
        yield


def require_shared(folder: Path) -> None:
    """Shards on the disks of separate machines would save well, and never load."""
    with contextlib.ExitStack() as remove:
        name = ranks.by_first(
            lambda: Path(remove.enter_context(tempfile.NamedTemporaryFile(dir=folder)).name).name
        )
        with ranks.failing_together():
            if not (folder / name).exists():
                raise CommandError(f"{folder} must be on a file system that all ranks share")


@contextlib.contextmanager
def _lock(path: Path, resumed_from: Path | None) -> Iterator[None]:
    folder = path.parent
    with contextlib.ExitStack() as release:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
            descriptor = os.open(folder, os.O_RDONLY)
        except FileExistsError:
            raise CommandError(f"--out {folder} is a file, and must be a folder") from None
        except OSError as error:
            raise CommandError(
                f"cannot write to {folder}: {first_line(error)}; choose another --out"
            ) from None
        release.callback(os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CommandError(f"another run is using {folder}: choose another --out") from None
        except OSError:
            pass  # Some network file systems have no locks, which is no reason not to train.
        if path.exists() and not (resumed_from and path.samefile(resumed_from)):
            raise CommandError(
                f"{folder} already holds a run: go on with it by --resume, or choose another --out"
            )
        yield
