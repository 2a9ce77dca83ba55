"""A training run on disk: one file of tensors and plain values, which torch.load opens.

A run on several ranks keeps its tensors in a folder of shards, which that file names.
"""

import contextlib
import os
import re
import secrets
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from slimstep.cli.common import files, integrity, ranks
from slimstep.cli.common.errors import CommandError, failing_as
from slimstep.cli.common.layout import ONE_RANK, RankLayout
from slimstep.cli.common.machine import DTYPES
from slimstep.cli.common.optimizers import OPTIMIZERS
from slimstep.cli.common.settings import Settings
from slimstep.cli.train.training import Training

FILE_NAME = "checkpoint.pt"
# A run in one process still writes format 1, which holds the tensors itself.
FORMAT_VERSION = 2
CHECKPOINT_SECONDS = 300.0
_SHARDS_NAME = re.compile(r".*-\d+-[0-9a-f]{8}\.shards")
# A file that names shards holds little else than 4 bytes for each step's loss.
_LARGEST_INDEX = 256 << 20


@dataclass
class Checkpoint:
    path: Path
    settings: Settings
    step: int
    text_digest: str
    states: dict[str, Any]
    losses: list[float]
    layout: RankLayout
    # Holds the tensors, if `states` does not.
    shards: Path | None

    def move_into(self, training: Training) -> None:
        """Gives the tensors up, so that the run does not hold a second copy of its weights."""
        misfits = KeyError, RuntimeError, TypeError, ValueError
        with ranks.failing_together(), failing_as(f"cannot resume from {self.path}", *misfits):
            if self.shards is None:
                training.load_whole(self.states.pop("model"), self.states.pop("optimizer"))
            else:
                from slimstep.cli.train import shard_files

                shard_files.load(training, self.shards, self.layout.size)
            training.batch_size.load_state_dict(self.states.pop("batch_size"))
        training.step, training.losses = self.step, self.losses


def load(folder_or_file: Path) -> Checkpoint:
    path = folder_or_file / FILE_NAME if os.path.isdir(folder_or_file) else folder_or_file
    contents = files.read_file(path)
    foreign = CommandError(f"{path} is not a checkpoint of slimstep train")
    if not isinstance(contents, dict) or not isinstance(contents.get("format_version"), int):
        raise foreign
    if contents["format_version"] > FORMAT_VERSION:
        raise CommandError(
            f"{path} has format {contents['format_version']}, and this slimstep reads up to "
            f"{FORMAT_VERSION}: upgrade slimstep"
        )
    try:
        # Before --embedding-lr, a run had one rate.
        settings = Settings(**{"embedding_lr": contents["settings"]["lr"]} | contents["settings"])
        if contents["format_version"] == 1:
            states = {name: contents[name] for name in ("model", "optimizer")}
            layout, shards = ONE_RANK, None
        else:
            states = {}
            layout, shards = RankLayout(**contents["layout"]), path.with_name(contents["shards"])
        states["batch_size"] = contents["batch_size"]
        step, losses = contents["step"], contents["losses"].tolist()
        digest = contents["text_digest"]
    except (AttributeError, KeyError, TypeError, ValueError):
        raise foreign from None
    if shards and not (shards / ".metadata").is_file():
        raise CommandError(
            f"cannot resume from {path}: its tensors are in {shards}, which is missing or not whole"
        )
    if shards and contents.get("index_digest") not in (None, integrity.index_digest(shards)):
        raise CommandError(f"cannot resume from {shards}: its index is damaged")
    for name, known in (("optimizer", OPTIMIZERS), ("dtype", DTYPES)):
        if (value := getattr(settings, name)) not in known:
            raise CommandError(f"{path} needs --{name} {value}, which this slimstep lacks")
    return Checkpoint(path, settings, step, digest, states, losses, layout, shards)


def save(training: Training, path: Path) -> None:
    """Replaces `path` in one move: a crash leaves the previous checkpoint whole."""
    contents = {
        "settings": asdict(training.settings),
        "step": training.step,
        "losses": torch.tensor(training.losses),
        "batch_size": training.batch_size.state_dict(),
        "text_digest": training.corpus.digest,
    }
    if training.layout.size > 1 or training.radius is not None:
        _save_in_shards(training, path, contents)
        return
    contents |= {
        "format_version": 1,
        "model": training.model.state_dict(),
        "optimizer": training.optimizer.state_dict(),
    }
    _commit(contents, path)


def _save_in_shards(training: Training, path: Path, contents: dict[str, Any]) -> None:
    """Into a new folder, which counts only once every rank is done and `path` names it."""
    from slimstep.cli.train import shard_files

    ranks.by_first(lambda: _remove_unnamed_shards(path.parent))
    name = ranks.by_first(lambda: f"{path.stem}-{training.step}-{secrets.token_hex(4)}.shards")
    contents |= {"format_version": 2, "layout": asdict(training.layout), "shards": name}
    try:
        shard_files.save(training, path.with_name(name))
        ranks.by_first(lambda: _commit(contents, path))
    except CommandError:
        if ranks.is_first():
            shutil.rmtree(path.with_name(name), ignore_errors=True)
        raise


def _commit(contents: dict[str, Any], path: Path) -> None:
    if "shards" in contents:
        shards = path.with_name(contents["shards"])
        with failing_as(f"cannot write {shards}", OSError):
            contents["index_digest"] = integrity.index_digest(shards)
        _sync(shards)
        _sync(path.parent)
    files.replace_file(contents, path)
    _sync(path.parent)
    _remove_unnamed_shards(path.parent)


def _sync(folder: Path) -> None:
    """So that after a power cut, no later change is on the disk without the earlier ones."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as close:  # Not all file systems can.
        descriptor = os.open(folder, os.O_RDONLY)
        close.callback(os.close, descriptor)
        os.fsync(descriptor)


def _remove_unnamed_shards(parent: Path) -> None:
    """Those of replaced checkpoints and of saves that were cut short, but not those of copies."""
    unnamed = {it for it in parent.glob("*.shards") if _SHARDS_NAME.fullmatch(it.name)}
    try:
        for file in parent.iterdir() if unnamed else ():
            if file.is_file() and file.stat().st_size < _LARGEST_INDEX:
                stored = file.read_bytes()
                unnamed = {it for it in unnamed if it.name.encode() not in stored}
    except OSError:
        return  # A file that cannot be read may name any of them.
    for folder in unnamed:
        shutil.rmtree(folder, ignore_errors=True)
