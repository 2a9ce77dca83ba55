"""This process's place among those that torchrun has started, and which of them speaks."""

import os
import time
from dataclasses import dataclass

from slimstep.cli.common.formatting import note

# Longer than the ranks of one machine take to reach the same check.
_PATIENCE_SECONDS = 20.0


@dataclass(frozen=True)
class Launch:
    """The defaults are those of a process that was started by itself."""

    by_torchrun: bool = False
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1


def current() -> Launch:
    try:
        rank, size, local_rank = (int(os.environ[n]) for n in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
        return Launch(True, rank, size, local_rank, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    except (KeyError, ValueError):
        return Launch()


def report_failure(message: str) -> None:
    """Once on each machine, where all ranks fail alike.

    torchrun ends every rank when one exits, so the others wait for the first to have its say.
    A rank that outlives the wait has failed alone.
    """
    launch = current()
    if launch.local_rank:
        time.sleep(_PATIENCE_SECONDS)
    note(on_this_rank(message))


def on_this_rank(message: str) -> str:
    rank = current().rank
    return f"{message} (on rank {rank})" if rank else message
