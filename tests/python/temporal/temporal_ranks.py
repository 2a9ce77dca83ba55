"""Forks temporal trainers, with no launcher to end them: temporal_ranks.py SCENE FOLDER.

Each rank leaves what it saw in FOLDER, and the ranks' exit statuses are printed.
"""

import json
import multiprocessing
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from slimstep.temporal import _training
from temporal_streams import random_events, small_trainer

# 141 events to train on: 7 batches of 2 × 10, and a last one with fewer events than parts.
EVENTS, BATCH_SIZE, EPOCHS = random_events(0, count=200, nodes=30), 10, 6
RESUMED_AT = 2


def averaged_gradients():
    """Of a gradient that is the rank plus 1, in the first step, which only the first shift takes,
    and in the second."""
    trainer, seen = small_trainer(EVENTS, batch_size=BATCH_SIZE, parallelism=(2, 2, 2)), []
    weight = trainer.model.score.weight
    weight.register_hook(lambda gradient: torch.full_like(gradient, dist.get_rank() + 1))
    for _ in trainer._training.steps(trainer.model, trainer.optimizer, range(2)):
        seen.append(weight.grad.mean().item())
    return seen


def watch_order():
    trainer = small_trainer(EVENTS, batch_size=BATCH_SIZE, parallelism=(2, 2, 2))
    seen = {"reads": {}, "averaged": averaged_gradients()}
    read = _training.with_memories

    def watched_read(questions, memory, number):
        batches = read(questions, memory, number)
        seen["reads"][number] = [(it.sample.nodes, it.mail_events) for it in batches]
        return batches

    _training.with_memories = watched_read
    steps = range(trainer._training.steps_by(EPOCHS))
    taken = trainer._training.steps(trainer.model, trainer.optimizer, steps)
    traversed = next(taken).events  # The first also sets the shared memory up.
    with torch.profiler.profile(record_shapes=True) as profile:
        traversed += sum(step.events for step in taken)
    seen["unbroken_reads"], seen["reads"] = seen["reads"], {}
    resumed = trainer._training.steps(trainer.model, trainer.optimizer, steps[RESUMED_AT:])
    assert sum(1 for _ in resumed) == len(steps) - RESUMED_AT
    seen["collectives"] = [
        (event.name, event.input_shapes) for event in profile.events() if "gloo:" in event.name
    ]
    _training.with_memories = read
    trainer.fit(2)
    weights = torch.cat([param.detach().flatten() for param in trainer.model.parameters()])
    return seen | {"weights": weights, "traversed": traversed, "test": trainer.test()}


def die(parallelism):
    """Rank 0 is killed between a read and its write, for which rank 1 may be waiting."""
    trainer = small_trainer(EVENTS, batch_size=BATCH_SIZE, parallelism=parallelism)
    write = trainer._training._write

    def write_or_die(memory, number, *rest):
        if dist.get_rank() == 0 and number == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        write(memory, number, *rest)

    trainer._training._write = write_or_die
    trainer.fit(EPOCHS)


def run(scene, folder, rank, size):
    store = dist.FileStore(str(folder / "store"), size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    seen = watch_order() if scene == "order" else die(tuple(map(int, scene.split("x"))))
    torch.save(seen, folder / f"{rank}.pt")
    dist.barrier()


if __name__ == "__main__":
    scene, folder = sys.argv[1], Path(sys.argv[2])
    size, fork = 8 if scene == "order" else 2, multiprocessing.get_context("fork")
    small_trainer(EVENTS).fit(1)  # So that the ranks inherit what torch imports on first use.
    ranks = [
        fork.Process(target=run, args=(scene, folder, i, size), daemon=True) for i in range(size)
    ]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(timeout=200)
    print(json.dumps([process.exitcode for process in ranks]))
