"""Runs each file of ranks/ under pytest in real processes, with gloo on loopback."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.mark.parametrize(
    ("file", "ranks"),
    [
        ("sharding", 3),
        ("two_axes", 4),
        ("three_axes", 8),
        ("replicas", 2),
        ("radius", 2),
        ("resharding", 3),
        ("trainer", 2),
        ("in_backward", 2),
    ],
)
def test_on_ranks(file, ranks, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = ["-m", "pytest", "-xq", "-p", "no:cacheprovider", HERE / "ranks" / f"{file}.py"]
    variables = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    variables |= {"SHARED_FOLDER": str(tmp_path), "PYTHONPATH": str(HERE.parent)}
    done = subprocess.run(
        torchrun + command, env=os.environ | variables, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-3000:]
