"""Under torchrun, measures what each rank sends and holds in steps of `slimstep train`'s loop."""

import gc
import json
import weakref
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _resolve_process_group
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from slimstep.cli.common.layout import RankLayout, require_supported
from slimstep.cli.common.models import MODELS, Llama
from slimstep.cli.common.optimizers import OPTIMIZERS
from slimstep.cli.common.settings import Settings
from slimstep.cli.train import parallel
from slimstep.cli.train.text import load_corpus

# The small LLaMA, with a layer for each of four stages.
DEEP = Llama(128, 344, heads=4, layers=4, vocabulary=256)

# The argument that holds a rank's input, and how many times a ring of n ranks has it send that.
COLLECTIVES = {
    "allreduce_": (0, lambda n: 2 * (n - 1) / n),
    "all_reduce": (0, lambda n: 2 * (n - 1) / n),
    "allgather_": (1, lambda n: n - 1),
    "_allgather_base_": (1, lambda n: n - 1),
    "all_gather_into_tensor": (0, lambda n: n - 1),
    "_reduce_scatter_base_": (1, lambda n: (n - 1) / n),
    "broadcast_": (0, lambda n: 1),
    "gather_": (1, lambda n: 1),
    "send": (0, lambda n: 1),
}
SILENT = {"recv_", "wait_tensor", "_wrap_tensor_autograd"}


class Meter(TorchDispatchMode):
    """Sees every call to c10d, from C++ too, and fails on one that it does not know."""

    def __init__(self):
        super().__init__()
        self.sent = self.peak = 0
        self.storages = weakref.WeakSet()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # Its local operations and collectives come back here.
        name = func.overloadpacket.__name__
        if "c10d" in func.namespace and name not in SILENT:
            position, times = COLLECTIVES[name]
            payload = sum(tensor.nbytes for tensor in tree_leaves(args[position]))
            self.sent += payload * times(group_of(args).size())
        result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if type(tensor) is torch.Tensor and tensor.is_cpu:
                self._watch(tensor.untyped_storage())
        return result

    def _watch(self, storage):
        if storage not in self.storages:
            self.storages.add(storage)
            # FSDP frees a storage by resizing it, so a running total would not do.
            self.peak = max(self.peak, sum(each.nbytes() for each in self.storages))


def group_of(args):
    for arg in args:
        if isinstance(arg, torch.ScriptObject):
            return dist.ProcessGroup.unbox(arg)
    return _resolve_process_group(args[-1]) if isinstance(args[-1], str) else args[-1]


def measure(layout, settings):
    require_supported(layout, settings)
    recipe, corpus = OPTIMIZERS[settings.optimizer], load_corpus(None, None, settings.seq_len)
    sent = []
    with Meter() as meter:
        training = parallel.start(settings, recipe, corpus, torch.device("cpu"), None, layout)
        for group in training.optimizer.param_groups:
            if "update_proj_gap" in group:
                group["update_proj_gap"] = 2
        for _ in training.remaining_steps():
            if not sent:
                gc.collect()
                meter.peak = 0
            sent.append(meter.sent)
    return {
        "sent": sent[1] - sent[0],
        "sent_with_renewal": sent[2] - sent[1],
        "peak": meter.peak,
        "state": training.optimizer.memory_report().state_bytes,
    }


if __name__ == "__main__":
    MODELS["deep"] = DEEP
    dist.init_process_group("gloo")
    results = {
        name: measure(
            RankLayout(**layout),
            Settings(model="deep", steps=3, radius_start=0, radius_interval=100, **settings),
        )
        for name, (layout, settings) in json.loads(Path("runs.json").read_text()).items()
    }
    Path(f"{dist.get_rank()}.json").write_text(json.dumps(results))
    dist.destroy_process_group()
