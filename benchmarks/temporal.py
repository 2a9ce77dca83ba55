"""Measures slimstep.temporal beside torch-geometric's TGN, and on long synthetic streams.

python benchmarks/temporal.py speed EVENTS     events a second in training, the two in turn
python benchmarks/temporal.py peer EVENTS      the peer's MRR, at its best epoch by validation
python benchmarks/temporal.py growth COUNT     one epoch on COUNT random events
python benchmarks/temporal.py reading COUNT    reading a CSV file of COUNT random events
"""

import argparse
import random
import resource
import statistics
import tempfile
import time
from collections.abc import Callable

import torch

from slimstep.temporal import Events, Model, Trainer, read_events


def epoch_of(trainer: Trainer) -> Callable[[], object]:
    """Training alone, with no validation."""
    steps = range(trainer._training.steps_by(1))
    return lambda: sum(1 for _ in trainer._training.steps(trainer.model, trainer.optimizer, steps))


def seconds_of(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def speed(args: argparse.Namespace) -> None:
    from geometric_tgn import GeometricTGN

    events = read_events(args.input)
    epochs = {
        "slimstep": epoch_of(Trainer(Model(events), events, negatives=args.negatives)),
        "torch-geometric": GeometricTGN(events, args.lr, args.peer_negatives).train_epoch,
    }
    rounds = [{name: seconds_of(epoch) for name, epoch in epochs.items()} for _ in range(4)][1:]
    count = len(events._split()[0])
    rates = {name: count / statistics.median(it[name] for it in rounds) for name in epochs}
    for name, rate in rates.items():
        print(f"{name}: {rate:,.0f} events a second, {rate / rates['torch-geometric']:.2f}x")


def peer(args: argparse.Namespace) -> None:
    from geometric_tgn import GeometricTGN

    events = read_events(args.input)
    for seed in range(args.seeds):
        torch.manual_seed(seed)
        model, scores = GeometricTGN(events, args.lr, args.peer_negatives), []
        for _ in range(args.epochs):
            model.train_epoch()
            scores.append(model.validation_and_test_mrr())
        print("seed {}: validation MRR {:.3f}, test MRR {:.3f}".format(seed, *max(scores)))


def peak_bytes() -> int:
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def reading(args: argparse.Namespace) -> None:
    count, before, draw = int(float(args.input)), peak_bytes(), random.Random(0)
    with tempfile.NamedTemporaryFile("w", suffix=".csv") as file:
        file.write("source,destination,time,amount\n")
        for event in range(count):
            source, destination = (int(draw.random() ** 2 * count / 100) for _ in range(2))
            file.write(f"u{source},u{destination},{1_700_000_000 + event},{draw.random():.4f}\n")
        file.flush()
        seconds = seconds_of(lambda: read_events(file.name))
    print(f"{seconds:.1f} s, {(peak_bytes() - before) / 1e6:,.0f} MB above the interpreter's")


def growth(args: argparse.Namespace) -> None:
    count, before, started = int(float(args.input)), peak_bytes(), time.perf_counter()
    torch.manual_seed(0)
    # A node for each 100 events, and a few nodes have many of them.
    sources, destinations = (torch.rand(2, count).square() * (count // 100)).long()
    events = Events(sources, destinations, torch.arange(count))
    model = Model(events, width=args.width)
    epoch = epoch_of(Trainer(model, events, negatives=args.negatives))
    set_up, training = time.perf_counter() - started, seconds_of(epoch)
    print(
        f"{events}: {set_up:.1f} s to set up, {training:.1f} s an epoch, "
        f"{(peak_bytes() - before) / 1e6:,.0f} MB above the interpreter's"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parts = {part.__name__: part for part in (speed, peer, growth, reading)}
    parser.add_argument("part", choices=parts)
    parser.add_argument("input")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--negatives", type=int, default=3, help="ours, in training")
    parser.add_argument("--peer-negatives", type=int, default=1)
    parser.add_argument("--lr", type=float, default=1e-3, help="the peer's")
    parser.add_argument("--epochs", type=int, default=8, help="the peer's")
    parser.add_argument("--seeds", type=int, default=3, help="the peer's")
    parser.add_argument("--width", type=int, default=100, help="for growth")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    parts[args.part](args)


if __name__ == "__main__":
    main()
