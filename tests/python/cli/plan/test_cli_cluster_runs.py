"""`slimstep plan --devices`, beside what four real ranks send and hold."""

import contextlib
import io
import json
import os
import subprocess
import sys
from functools import cache
from unittest.mock import patch

import pytest

import cluster_ranks
from slimstep.cli import main
from slimstep.cli.common import configs

pytest.importorskip("transformers")

RANKS = 4
STEP = {"batch": 4, "accumulate": 2, "seq_len": 32}
RUNS = {
    "dp": ({"dp": 4}, {"optimizer": "adamw"}),
    "radius": ({"dp": 4}, {"optimizer": "adamw", "radius": 0.4}),
    "fsdp": ({"fsdp": 4}, {"optimizer": "apollo"}),
    "fsdp-adafactor": ({"fsdp": 4}, {"optimizer": "galore-adafactor", "accumulate": 1}),
    "tp": ({"tp": 4}, {"optimizer": "apollo", "batch": 1, "accumulate": 1}),
    "pp": ({"pp": 4}, {"optimizer": "apollo-mini", "batch": 6, "accumulate": 1, "seq_len": 64}),
    "pp-recomputed": (
        {"pp": 4},
        {"optimizer": "apollo-mini", "accumulate": 16, "checkpoint_activations": True},
    ),
    "dp-fsdp": ({"dp": 2, "fsdp": 2}, {"optimizer": "galore", "dtype": "bf16"}),
    "dp-tp": ({"dp": 2, "tp": 2}, {"optimizer": "adamw-8bit", "checkpoint_activations": True}),
    "dp-pp": ({"dp": 2, "pp": 2}, {"optimizer": "adamw"}),
    "fsdp-tp": ({"fsdp": 2, "tp": 2}, {"optimizer": "galore"}),
    "fsdp-pp": ({"fsdp": 2, "pp": 2}, {"optimizer": "apollo-mini", "accumulate": 3}),
    "tp-pp": ({"tp": 2, "pp": 2}, {"optimizer": "apollo-svd"}),
}


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    """The largest of each figure over the ranks, from one launch."""
    folder = tmp_path_factory.mktemp("cluster")
    runs = {name: (layout, STEP | settings) for name, (layout, settings) in RUNS.items()}
    (folder / "runs.json").write_text(json.dumps(runs))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    done = subprocess.run(
        [*torchrun, "--local-addr=127.0.0.1", f"--nproc-per-node={RANKS}", cluster_ranks.__file__],
        cwd=folder,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=1200,
    )
    assert done.returncode == 0, done.stderr
    ranks = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(RANKS)]
    return {
        name: {figure: max(rank[name][figure] for rank in ranks) for figure in ranks[0][name]}
        for name in RUNS
    }


@cache
def predicted(name):
    layout, settings = RUNS[name]
    flags = [
        f"--{key.replace('_', '-')}" + ("" if value is True else f"={value}")
        for key, value in (STEP | settings).items()
    ]
    with (
        patch.dict(configs.PRESETS, deep=cluster_ranks.DEEP),
        contextlib.redirect_stdout(io.StringIO()) as out,
    ):
        assert main(["plan", "--model=deep", f"--devices={RANKS}", *flags, "--json"]) == 0
    rows = json.loads(out.getvalue())["predictions"][0]["layouts"]
    (row,) = [row for row in rows if layout.items() <= row.items()]
    return row


@pytest.mark.parametrize("name", RUNS)
def test_bytes_sent_are_those_counted_at_the_collectives(measured, name):
    row, real = predicted(name), measured[name]
    # The plan leaves out a few numbers, such as the loss.
    assert abs(row["bytes_sent"] - real["sent"]) < min(500, 0.001 * real["sent"])
    in_renewal = real["sent_with_renewal"] - real["sent"]
    assert row["extra_bytes_sent_in_renewal"] == pytest.approx(in_renewal, rel=0.001)


@pytest.mark.parametrize("name", RUNS)
def test_memory_is_what_the_fullest_rank_holds(measured, name):
    row, real = predicted(name), measured[name]
    assert row["state_bytes"] == pytest.approx(real["state"], rel=0.01)
    assert row["peak_bytes"] == pytest.approx(real["peak"], rel=0.1)
