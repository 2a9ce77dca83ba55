import gc
import os
from collections.abc import Iterator

import pytest
import torch

from slimstep import _C

pytest.register_assert_rewrite("helpers", "cli_fixtures")

from cli_fixtures import command, during_step, plan, refusal, run, scratch_folder  # noqa: E402, F401

# Left out of `scripts/test --quick`: they start processes, compile, or trace large models.
SLOW_FILES = {"test_distributed", "test_cli_distributed", "test_temporal_parallel"}
SLOW_FILES |= {"test_cli_cluster", "test_cli_cluster_runs", "test_cli_plan", "test_cli_quality"}
SLOW_FILES |= {"test_cli_fine_tuning", "test_examples", "test_import", "test_machine_code"}


def pytest_itemcollected(item):
    if item.path.stem in SLOW_FILES:
        item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    gc.freeze()  # Optimizers look for modules among all objects, and need not pass the imports'.


def _failed_for_a_missing_package(report):
    """CI installs every package, so there such a skip is a test that has silently stopped."""
    if os.environ.get("SLIMSTEP_CI") and report.skipped and isinstance(report.longrepr, tuple):
        reason = report.longrepr[2]
        if "could not import" in reason or "is not installed" in reason:
            report.outcome, report.longrepr = "failed", reason
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _failed_for_a_missing_package((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _failed_for_a_missing_package((yield))


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request: pytest.FixtureRequest) -> torch.device:
    """Each device that this machine has and this build supports."""
    if request.param == "cuda" and not _C.has_cuda():
        pytest.skip("slimstep was built without CUDA")
    return torch.device(request.param)


@pytest.fixture(params=[False, True], ids=["prompt", "late"])
def late_flags(request):
    """Runs a test a second time with a CPU's skip flags counted as a GPU's are: one step late."""
    _C.delay_cpu_flags(request.param)
    yield request.param
    _C.delay_cpu_flags(False)


@pytest.fixture(autouse=True)
def _isolate_torch() -> Iterator[None]:
    """Every test starts from the same seed and without TF32, and restores the thread count."""
    torch.manual_seed(0)
    torch.set_float32_matmul_precision("highest")
    torch.backends.cudnn.allow_tf32 = False
    torch.set_autocast_cache_enabled(True)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def _process_group(backend, folder, monkeypatch):
    for library in ("GLOO", "NCCL"):
        monkeypatch.setenv(f"{library}_SOCKET_IFNAME", "lo")
    store = torch.distributed.FileStore(str(folder / "store"), 1)
    torch.distributed.init_process_group(backend, store=store, rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.fixture
def one_rank(tmp_path, monkeypatch):
    """A process group of this process alone."""
    yield from _process_group("gloo", tmp_path, monkeypatch)


@pytest.fixture
def one_rank_on_device(device, tmp_path, monkeypatch):
    """The same, with NCCL for a GPU."""
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    yield from _process_group(backend, tmp_path, monkeypatch)
