"""How `slimstep train` chooses a layout of ranks, and refuses one that cannot work."""

import shlex
from pathlib import Path

import pytest
import torch
from source_models import save_sources

from slimstep.cli import main
from slimstep.cli.common import launch
from slimstep.cli.common.errors import CommandError
from slimstep.cli.common.layout import RankLayout, choose
from slimstep.cli.common.settings import Settings
from slimstep.cli.train import main as train
from slimstep.cli.train import preflight

pytest.importorskip("rich")


@pytest.fixture(scope="module", autouse=True)
def folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("layouts"))
        save_sources()
        yield


@pytest.fixture
def refusal(capsys, monkeypatch):
    """The one line from rank 0 of `size`. It has no one to join, so it must stop before that."""

    def refusal(flags, size=None):
        if size:
            place = launch.Launch(by_torchrun=True, size=size, local_size=size)
            monkeypatch.setattr(launch, "current", lambda: place)
        capsys.readouterr()
        try:
            status = main(["train", *shlex.split(flags)])
        except SystemExit as stop:
            status = stop.code
        out, err = capsys.readouterr()
        assert (status != 0, out, len(err.splitlines())) == (True, "", 1), err
        return err

    return refusal


@pytest.mark.parametrize(
    ("size", "flags", "cause"),
    [
        (4, "--fsdp 3", "--fsdp 3 takes 3 ranks, and torchrun started 4"),
        (4, "--dp 1 --tp 2", "--dp 1 --tp 2 takes 2 ranks, and torchrun started 4"),
        (1, "--pp 2", "--pp 2 takes 2 ranks, and torchrun started 1"),
        (2, "--tp 0", "--tp: '0'"),
        (3, "--tp 3", "--tp 3 does not divide the 4 attention heads of small"),
        (2, "--tp 2 --model llama-1b", "the 5461 feed-forward units of llama-1b"),
        (4, "--tp 4 --model llama-source", "the 2 key-value heads"),
        (3, "--pp 3", "--pp 3 does not divide the 2 layers"),
        (6, "--fsdp 2", "--batch 16 does not divide among the 6 ranks of --dp 3 --fsdp 2"),
        (4, "--pp 2 --batch 2", "--pp 2 needs 2 micro-batches"),
        (2, "--tp 2 --model gpt2-source", "is a gpt2 model: use --fsdp"),
        (2, "--pp 2 --model gpt2-source", "--pp 2 can split only a LLaMA"),
        (2, "--pp 2 --model tied-source", "the head that is tied"),
        (2, "--int8-weights", "--int8-weights works in one process only, and not with --dp 2"),
        (2, "--step-in-backward", "or with --fsdp or --tp, and not with --dp 2"),
        (2, "--pp 2 --step-in-backward", "or with --fsdp or --tp, and not with --pp 2"),
        (None, "--no-hold-gradients", "needs --step-in-backward"),
        (1, "--radius --optimizer adamw --step-in-backward", "and not with --radius"),
        (2, "--radius", "give --optimizer adamw or adamw-8bit, not apollo-mini"),
        (4, "--radius --optimizer adamw --fsdp 2", "--dp alone, and not with --fsdp 2"),
        (2, "--radius 0", "'0' is not a number above 0"),
        (2, "--radius 40", "'40' is not a number above 0 and at most 1"),
        (2, "--radius-interval 5", "need --radius"),
        (2, "--device cuda:0", "would put 2 ranks on one GPU"),
        (
            None,
            "--tp 2 --pp 2 --text 'a b'",
            "-node 4 -m slimstep train --tp 2 --pp 2 --text 'a b'",
        ),
        (None, "--radius", "torchrun --nproc-per-node 2 -m slimstep train --radius"),
    ],
)
def test_a_layout_that_cannot_work_is_named(refusal, size, flags, cause):
    assert cause in refusal(f"{flags} --out refused", size)
    assert not Path("refused").exists()


def test_dp_takes_the_ranks_that_are_left_and_a_resumed_run_keeps_its_layout():
    assert choose({"fsdp": 2, "tp": 2}, 8) == RankLayout(dp=2, fsdp=2, tp=2)
    assert choose({}, 4, RankLayout(fsdp=4)) == RankLayout(fsdp=4)
    assert choose({}, 2, RankLayout(fsdp=4)) == RankLayout(dp=2)


def test_each_rank_takes_the_gpu_of_its_local_rank(monkeypatch):
    monkeypatch.setattr(train.machine, "available_device", torch.device)
    place = launch.Launch(True, rank=11, size=16, local_rank=3, local_size=8)
    assert train.machine.own_device("cuda", place) == torch.device("cuda:3")


def test_the_memory_check_counts_one_ranks_share():
    settings, free = Settings("adamw", "llama-1b", batch=8), 6 * 10**9
    for layout in (RankLayout(fsdp=8), RankLayout(fsdp=2, pp=4)):
        preflight.require_fit(settings, free, layout=layout)
    with pytest.raises(CommandError, match="each rank needs at least .*--fsdp in place of --dp"):
        preflight.require_fit(settings, free, layout=RankLayout(dp=8))
    with pytest.raises(CommandError, match="each rank needs at least"):
        preflight.require_fit(settings, free, layout=RankLayout(fsdp=2))
