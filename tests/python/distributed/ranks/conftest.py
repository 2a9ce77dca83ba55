"""test_distributed.py runs these files. Every rank runs every test, and they meet in each."""

import datetime
import os
from pathlib import Path

import pytest
import torch.distributed as dist


@pytest.fixture(scope="session", autouse=True)
def _process_group():
    dist.init_process_group("gloo", timeout=datetime.timedelta(minutes=5))
    yield
    dist.barrier()
    dist.destroy_process_group()


@pytest.fixture
def folder(request):
    """The same on all ranks."""
    return Path(os.environ["SHARED_FOLDER"]) / request.node.name
