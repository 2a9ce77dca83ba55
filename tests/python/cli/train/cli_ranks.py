"""Under torchrun, takes each rank through the runs of `slimstep train` that a JSON file lists.

One launch serves many runs, since a process takes far longer to import than to train.
"""

import contextlib
import dataclasses
import errno
import io
import json
import os
import signal
import sys
from pathlib import Path
from unittest.mock import patch

import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.checkpoint import FileSystemWriter

from slimstep.cli import main
from slimstep.cli.common import launch
from slimstep.cli.train import checkpoint, parallel
from slimstep.cli.train import main as train

write_data = FileSystemWriter.write_data


def stop_in_step_4(record):
    return stop_in_step_3(record, steps_before=3)


def stop_in_step_3(_, steps_before=2):
    gradients = parallel._Parallel._gradients

    def interrupted(self, sequences):
        if self.step == steps_before:
            signal.raise_signal(signal.SIGTERM)
        return gradients(self, sequences)

    return patch.object(parallel._Parallel, "_gradients", interrupted)


def fast_clock(_):
    return patch.object(train, "CHECKPOINT_SECONDS", 0.0)


def full_disk(_):
    error = OSError(errno.ENOSPC, "No space left on device")
    return patch.object(FileSystemWriter, "write_data", side_effect=error)


def die_in_save(_):
    def write_half(self, plan, planner):
        write_data(self, dataclasses.replace(plan, items=plan.items[::2]), planner)
        os.kill(os.getpid(), signal.SIGKILL)

    return patch.object(FileSystemWriter, "write_data", write_half)


def other_text(_):
    load = train.load_corpus
    return patch.object(train, "load_corpus", lambda text, *rest: load("valid.txt", *rest))


def own_disk(_):
    Path("elsewhere").mkdir()
    previous = contextlib.ExitStack()
    previous.callback(os.chdir, Path.cwd())
    os.chdir("elsewhere")
    return previous


def count_reductions(record):
    prepare = parallel._Replicated._prepare
    record["reduced_elements"] = 0

    def count(group, bucket):
        record["reduced_elements"] += bucket.buffer().numel()
        return allreduce_hook(group, bucket)

    def prepare_and_count(self):
        prepare(self)
        self._wrapped.register_comm_hook(None, count)

    return patch.object(parallel._Replicated, "_prepare", prepare_and_count)


def run(flags, on_last_rank):
    record, out, err = {"saved_steps": []}, io.StringIO(), io.StringIO()
    save = checkpoint.save

    def watched_save(training, path):
        record["saved_steps"].append(training.step)
        save(training, path)

    with contextlib.ExitStack() as stack:
        if on_last_rank and dist.get_rank() == dist.get_world_size() - 1:
            stack.enter_context(globals()[on_last_rank](record))
        stack.enter_context(patch.object(checkpoint, "save", watched_save))
        stack.enter_context(contextlib.redirect_stdout(out))
        stack.enter_context(contextlib.redirect_stderr(err))
        record["status"] = main(["train", *flags, "--json"])
    return record | {"out": out.getvalue(), "err": err.getvalue()}


if __name__ == "__main__":
    launch._PATIENCE_SECONDS = 0.0  # No rank exits here.
    dist.init_process_group("gloo")
    for name, (flags, on_last_rank) in json.loads(Path(sys.argv[1]).read_text()).items():
        record = run(flags, on_last_rank)
        Path(f"{name}.{dist.get_rank()}.json").write_text(json.dumps(record))
        dist.barrier()
    dist.destroy_process_group()
