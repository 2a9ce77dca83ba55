"""Saves a run somewhere else when its own folder fails, as a full disk or a lost mount does."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from slimstep.cli.common import files, ranks
from slimstep.cli.common.errors import CommandError, failing_as
from slimstep.cli.common.formatting import note


class Saver:
    """Every rank must call it alike. `write` raises a CommandError on all of them, or on none."""

    def __init__(self, write: Callable[[Path], None], wanted: Path | None, name: str) -> None:
        self._write, self._wanted, self._name = write, wanted, name
        #: The last save, if it did not go to the wanted path.
        self.spare: Path | None = None

    def save(self) -> Path:
        """Returns where it went: the wanted path if that works, and else a new folder."""
        failures: list[CommandError] = []
        for place in self._places():
            path = None
            try:
                path = place()
                self._write(path)
            except CommandError as error:
                failures.append(error)
                if path and path not in (self._wanted, self.spare):
                    _remove_folder_of(path)
                continue
            if failures:
                note(f"warning: {failures[0]}; the run is saved as {path} instead")
            if self.spare and self.spare != path:
                _remove_folder_of(self.spare)
            self.spare = None if path == self._wanted else path
            return path
        raise failures[0]

    def _places(self) -> Iterator[Callable[[], Path]]:
        for known in filter(None, (self._wanted, self.spare)):
            yield partial(Path, known)
        for parent in (os.getcwd, partial(os.path.expanduser, "~"), tempfile.gettempdir):
            yield partial(self._fresh_path, parent)

    def _fresh_path(self, parent: Callable[[], str]) -> Path:
        def make_folder() -> Path:
            with failing_as("cannot make a folder to save in", OSError):
                return Path(tempfile.mkdtemp(prefix="slimstep-run-", dir=parent()))

        path = ranks.by_first(make_folder) / self._name
        with contextlib.ExitStack() as undo:
            undo.callback(_remove_folder_of, path)
            files.require_shared(path.parent)
            undo.pop_all()
        return path


def _remove_folder_of(path: Path) -> None:
    if ranks.is_first():
        shutil.rmtree(path.parent, ignore_errors=True)
