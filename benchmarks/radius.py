"""Radius beside dense DDP, PowerSGD and per-step top-k, on the small LLaMA over a slow link.

    sudo python benchmarks/radius.py TRAIN.txt VALID.txt --mbit 400

It makes two network namespaces, joined by a rate-limited link and nothing else, and runs a rank of
one thread in each. The methods take turns, a step each. "no exchange" gives the time without the
link. Times are means over the steps after the dense first fifth, Radius's dense ones included.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import debugging_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

from slimstep.cli.common.formatting import format_table
from slimstep.cli.common.optimizers import OPTIMIZERS
from slimstep.cli.common.settings import Settings
from slimstep.cli.train.text import load_corpus
from slimstep.cli.train.training import Training, cross_entropy
from slimstep.distributed import Radius

METHODS = ("no exchange", "dense", "Radius", "PowerSGD", "top-k")
POWER_SGD_RANK = 4
LINK = "link0"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("text")
    parser.add_argument("valid_text")
    parser.add_argument("--mbit", type=int, default=400, help="the link's rate each way")
    parser.add_argument("--density", type=float, default=0.4)
    parser.add_argument("--interval", type=int, default=50)
    parser.add_argument("--steps", type=int, default=Settings.steps)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--rank", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--store", help=argparse.SUPPRESS)
    return parser.parse_args()


class TopK:
    """Each rank sends its own largest elements and their indices, and keeps the rest for later."""

    def __init__(self, training: Training, density: float, start_step: int) -> None:
        self.training, self.density, self.start_step = training, density, start_step
        self.errors: dict[int, torch.Tensor] = {}

    def exchange(self, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        dense = bucket.buffer().div_(2)
        if self.training.step < self.start_step:
            done = dist.all_reduce(dense, async_op=True)
            return done.get_future().then(lambda _: dense)
        errors = self.errors[bucket.index()] = dense + self.errors.get(bucket.index(), 0)
        indices = errors.abs().topk(round(self.density * len(dense)), sorted=False).indices
        sent = torch.stack([errors[indices], indices.int().view(torch.float32)])
        errors[indices] = 0
        received = [torch.empty_like(sent) for _ in range(2)]

        def add_up(_: object) -> torch.Tensor:
            dense.zero_()
            for values, places in received:
                dense.index_add_(0, places.view(torch.int32), values)
            return dense

        return dist.all_gather(received, sent, async_op=True).get_future().then(add_up)


class Contender(Training):
    def connect(self, method: str, args: argparse.Namespace) -> None:
        # PowerSGD's chained collectives need a single bucket under gloo.
        buckets = {"bucket_cap_mb": 100} if method == "PowerSGD" else {}
        self.ddp = DistributedDataParallel(self.model, **buckets)
        self.seconds: list[float] = []
        start = args.steps // 5
        if method == "no exchange":
            self.ddp.register_comm_hook(None, debugging_hooks.noop_hook)
        elif method == "Radius":
            Radius(self.ddp, self.optimizer, args.density, start, args.interval)
        elif method == "PowerSGD":
            state = powerSGD_hook.PowerSGDState(None, POWER_SGD_RANK, start_powerSGD_iter=start)
            self.ddp.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        elif method == "top-k":
            # Half of the density sends as many bytes as Radius does, since indices travel too.
            self.ddp.register_comm_hook(TopK(self, args.density / 2, start), TopK.exchange)

    def _gradients(self, sequences: int) -> torch.Tensor:
        own = list(self._batches(range(sequences), sequences // 2))[dist.get_rank()]
        loss = cross_entropy(self.ddp(input_ids=own[:, :-1], use_cache=False).logits, own[:, 1:])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        return loss.detach()


def run_rank(args: argparse.Namespace) -> None:
    dist.init_process_group("gloo", f"file://{args.store}", rank=args.rank, world_size=2)
    settings = Settings("adamw", steps=args.steps, seed=args.seed)
    corpus = load_corpus(args.text, args.valid_text, settings.seq_len)
    contenders = {}
    for method in dict.fromkeys(["dense", *args.methods]):
        contenders[method] = Contender(settings, OPTIMIZERS["adamw"], corpus, torch.device("cpu"))
        contenders[method].connect(method, args)
    loops = {method: it.remaining_steps() for method, it in contenders.items()}
    for _ in range(args.steps):
        for method, contender in contenders.items():
            dist.barrier()
            started = time.perf_counter()
            next(loops[method])
            dist.barrier()  # Every method waits for its slower rank.
            contender.seconds.append(time.perf_counter() - started)
    if args.rank == 0:
        means = {
            method: statistics.fmean(it.seconds[args.steps // 5 :])
            for method, it in contenders.items()
        }
        rows = [["method", "ms a step", "over dense", "validation loss"]]
        for method, mean in means.items():
            loss = "" if method == "no exchange" else f"{contenders[method].validation_loss():.3f}"
            rows.append([method, f"{1e3 * mean:.1f}", f"{mean / means['dense']:.2f}", loss])
        print(format_table(rows))
    dist.barrier()
    dist.destroy_process_group()


@contextlib.contextmanager
def linked_namespaces(mbit: int) -> Iterator[list[str]]:
    def run(command: str) -> None:
        subprocess.run(command.split(), check=True)

    names = [f"slimstep-{os.getpid()}-{rank}" for rank in range(2)]
    with contextlib.ExitStack() as undo:
        for name in names:
            run(f"ip netns add {name}")
            undo.callback(run, f"ip netns delete {name}")
        run(f"ip -n {names[0]} link add name {LINK} type veth peer name {LINK} netns {names[1]}")
        for rank, name in enumerate(names):
            run(f"ip -n {name} address add 192.0.2.{rank + 1}/30 dev {LINK}")
            run(f"ip -n {name} link set {LINK} up")
            run(f"ip -n {name} link set lo up")
            run(f"tc -n {name} qdisc add dev {LINK} root tbf rate {mbit}mbit burst 72kb limit 8mb")
        yield names


def main() -> None:
    args = parse_arguments()
    if args.rank is not None:
        return run_rank(args)
    environment = os.environ | {"GLOO_SOCKET_IFNAME": LINK, "OMP_NUM_THREADS": "1"}
    with linked_namespaces(args.mbit) as names, tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, *sys.argv, "--store", f"{folder}/store", "--rank"]
        ranks = [
            subprocess.Popen(["ip", "netns", "exec", name, *command, str(rank)], env=environment)
            for rank, name in enumerate(names)
        ]
        sys.exit(max(abs(rank.wait()) for rank in ranks))


if __name__ == "__main__":
    main()
