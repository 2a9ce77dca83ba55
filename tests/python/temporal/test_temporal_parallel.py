"""Several temporal trainers, in real processes with gloo on loopback."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from slimstep.temporal._batches import cut
from temporal_ranks import BATCH_SIZE, EPOCHS, EVENTS, RESUMED_AT

VARIABLES = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}


def python(*arguments):
    command = [sys.executable, *arguments]
    done = subprocess.run(command, env=os.environ | VARIABLES, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout), done.stderr


def play(scene, folder):
    return python(Path(__file__).with_name("temporal_ranks.py"), scene, folder)


def last_events(start, end):
    """Each node's last event from the time of `start` until before that of `end`, or -1."""
    start, end = (int((EVENTS.times < EVENTS.times[it]).sum()) for it in (start, end))
    last = torch.full((EVENTS.nodes,), -1)
    for event in range(start, end):
        last[EVENTS.sources[event]] = last[EVENTS.destinations[event]] = event
    return last


def test_2x2x2_reads_and_writes_in_order_and_exchanges_only_gradients(tmp_path):
    statuses, errors = play("order", tmp_path)
    assert statuses == [0] * 8, errors[-3000:]
    seen = [torch.load(tmp_path / f"{rank}.pt") for rank in range(8)]
    spans = cut(EVENTS._split()[0], 2 * BATCH_SIZE)
    assert len(spans[-1]) == 1
    steps = EPOCHS * len(spans) // 4
    assert steps > len(spans)  # So both groups wrap round.

    for rank, own in enumerate(seen):
        group, shift = rank // 4, rank % 4 // 2
        assert list(own["unbroken_reads"]) == list(range(shift, steps, 2))
        # A resumed run's reads are those of an unbroken one, since it rebuilds its memory.
        resumed = [it for it in own["reads"].items() if it[0] >= RESUMED_AT]
        assert [step for step, _ in resumed] == list(range(RESUMED_AT + shift, steps, 2))
        for step, uses in [*own["unbroken_reads"].items(), *resumed]:
            # A read sees all of its group's earlier batches of this pass, and nothing else.
            first = group * len(spans) // 2
            start = spans[first].start if first + step < len(spans) else 0
            expected = last_events(start, spans[(first + step) % len(spans)].start)
            assert len(uses) >= min(2, steps - step)
            for nodes, mail_events in uses:
                assert torch.equal(mail_events, expected[nodes]), (rank, step)
        gradients = ("gloo:all_reduce", [[len(own["weights"])]])
        assert own["collectives"] == [gradients] * (steps - 1)
        assert torch.equal(own["weights"], seen[0]["weights"])
        assert own["averaged"] == [(1 + 2 + 5 + 6) / 4, (1 + 8) / 2]
        assert own["test"] == seen[0]["test"]
        assert own["traversed"] == pytest.approx(EPOCHS * spans[-1].stop, rel=0.1)


@pytest.mark.parametrize("parallelism", ["2x1x1", "1x2x1", "1x1x2"])
def test_a_dead_trainer_makes_the_other_fail_and_leaves_no_shared_memory(parallelism, tmp_path):
    before = set(os.listdir("/dev/shm"))
    statuses, errors = play(parallelism, tmp_path)
    assert statuses == [-signal.SIGKILL, 1]
    assert "RuntimeError" in errors
    assert parallelism != "2x1x1" or "this node memory has died" in errors
    # Other tests' semaphores and torch's own files may come and go there.
    made = set(os.listdir("/dev/shm")) - before
    assert not [name for name in made if not name.startswith(("sem.", "torch_"))]


def test_torchrun_prefers_memory_parallelism_and_one_process_resumes_it(tmp_path, command):
    columns = (it.tolist() for it in (EVENTS.sources, EVENTS.destinations, EVENTS.times))
    Path("events.txt").write_text(
        "".join(f"{s} {d} {t}\n" for s, d, t in zip(*columns, strict=True))
    )
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "-m", "slimstep"]
    flags = "temporal events.txt --width 8 --batch 20 --static-memory --epochs 2 --out run --json"
    result, _ = python(*torchrun, *flags.split())
    assert result["parallelism"] == [1, 1, 2]
    alone = json.loads(command("temporal events.txt --resume run --json")[1])
    assert alone["test_mrr"] == pytest.approx(result["test_mrr"], abs=1e-3)
