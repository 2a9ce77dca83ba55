"""The tensors of a run on several ranks, through torch.distributed.checkpoint."""

import contextlib
import io
import warnings
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
)
from torch.distributed.checkpoint.state_dict_loader import load as dcp_load
from torch.distributed.checkpoint.state_dict_saver import save as dcp_save

from slimstep._optim.grouping import ROLE_KEY
from slimstep.cli.common import integrity, ranks
from slimstep.cli.common.errors import CommandError, first_line
from slimstep.cli.train.training import Training

# By name and not by group, since each stage of a pipeline has groups of its own.
_OPTIONS = StateDictOptions(flatten_optimizer_state_dict=True)


def save(training: Training, folder: Path) -> None:
    with _reported_as(f"cannot write {folder}"):
        dcp_save(_state_of(training), checkpoint_id=folder)


def load(training: Training, folder: Path, saved_ranks: int) -> None:
    stored = _stored_entries(folder)
    with ranks.failing_together():
        if damaged := integrity.damaged_shard(folder, training.rank, training.layout.size):
            raise CommandError(f"cannot resume from {folder}: {damaged} is cut off or damaged")
    roles = {key: "" for key in stored if key.endswith(f".{ROLE_KEY}")}
    _read(roles, folder, f"cannot resume from {folder}", alone=True)
    training.sort_as_saved({".".join(key.split(".")[2:-1]): role for key, role in roles.items()})
    state = _state_of(training)
    # What the checkpoint lacks is left out: an option then keeps its value, and the optimizer
    # converts state that is in another format, or says what is missing.
    state["optimizer"] = {
        key: _as_stored(value, stored[f"optimizer.{key}"])
        for key, value in state["optimizer"].items()
        if f"optimizer.{key}" in stored
    }
    if training.radius is not None:
        # Each of the earlier ranks' residuals goes to one of today's.
        (own,) = state["radius"]["ranks"].values()
        state["radius"]["ranks"] = {
            str(rank): own
            | {"residuals": {n: torch.empty_like(r) for n, r in own["residuals"].items()}}
            for rank in range(training.rank, saved_ranks, training.layout.size)
        }
    _read(state, folder, f"cannot resume from {folder}", alone=not dist.is_initialized())
    set_model_state_dict(training.model, state["model"], options=StateDictOptions(strict=False))
    training.optimizer.load_state_dict(_nested(state["optimizer"], training))
    if training.radius is not None:
        training.radius.load_state_dict(state["radius"])


def load_weights(whole_model: torch.nn.Module, folder: Path) -> None:
    """On this rank alone."""
    _read({"model": whole_model.state_dict()}, folder, f"cannot read {folder}", alone=True)


class _Reader(FileSystemReader):
    def read_metadata(self, *args: Any, **keywords: Any) -> Any:
        return integrity.read_index(Path(self.path))


class _Planner(DefaultLoadPlanner):
    def load_bytes(self, read_item: Any, value: io.BytesIO) -> None:
        torch.load(value, weights_only=True)  # Raises for what torch's own call would execute.
        value.seek(0)
        super().load_bytes(read_item, value)


def _read(state: dict[str, Any], folder: Path, failure: str, alone: bool) -> None:
    with _reported_as(failure):
        dcp_load(state, storage_reader=_Reader(folder), planner=_Planner(), no_dist=alone)


def _nested(flat: dict[str, Any], training: Training) -> dict[str, Any]:
    """torch's own way back insists, up to 2.11 at least, on each key that the optimizer has now."""
    by_owner: dict[str, dict[str, Any]] = defaultdict(dict)
    for path, value in flat.items():
        owner, _, key = path.rpartition(".")
        by_owner[owner][key] = value
    names = {param: name for name, param in training.model.named_parameters()}
    members = [[names[it] for it in group["params"]] for group in training.optimizer.param_groups]
    return {
        "state": {name: by_owner[f"state.{name}"] for group in members for name in group},
        "param_groups": [by_owner[f"param_groups.{it[0]}"] | {"params": it} for it in members],
    }


def _as_stored(template: Any, entry: Any) -> Any:
    """torch would cast a tensor to the type of its template."""
    dtype = getattr(getattr(entry, "properties", None), "dtype", None)
    return template.to(dtype) if dtype and isinstance(template, torch.Tensor) else template


def _stored_entries(folder: Path) -> dict[str, Any]:
    try:
        return dict(integrity.read_index(folder).state_dict_metadata)
    except Exception:  # Unpickling raises almost any type, by where the damage is.
        raise CommandError(f"cannot resume from {folder}: its index is damaged") from None


def _state_of(training: Training) -> dict[str, Any]:
    model, optimizer = get_state_dict(training.model, training.optimizer, options=_OPTIONS)
    radius = {} if training.radius is None else {"radius": training.radius.state_dict()}
    return {"model": model, "optimizer": optimizer, **radius}


@contextlib.contextmanager
def _reported_as(message: str) -> Iterator[None]:
    """torch has already told every rank of any rank's failure."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            yield
    except CheckpointException as error:
        cause, _ = error.failures[min(error.failures)]
        raise CommandError(f"{message}: {first_line(cause)}") from None
