"""Event streams for the tests of slimstep.temporal."""

import torch

from slimstep.temporal import Events, Model, Trainer


def random_events(seed, count=200, nodes=12, features=0):
    """With many equal times, and some self-loops."""
    generator = torch.Generator().manual_seed(seed)
    sources, destinations = torch.randint(nodes, (2, count), generator=generator)
    times = 1_700_000_000 + 1000 * torch.randint(count // 3 + 1, (count,), generator=generator)
    values = torch.randn(count, features, generator=generator)
    return Events(sources, destinations, times, values, names=list(map(str, range(nodes))))


def loyal_events(count=1500, nodes=60):
    """Each node only ever writes to the one after it."""
    sources = torch.randint(nodes, (count,), generator=torch.Generator().manual_seed(0))
    return Events(sources, (sources + 1) % nodes, 60 * torch.arange(count))


def small_trainer(events, optimizer=None, batch_size=50, parallelism=None, **options):
    torch.manual_seed(0)
    model = Model(events, width=8, neighbours=3, **options)
    built = optimizer and optimizer(model)
    return Trainer(model, events, built, batch_size=batch_size, parallelism=parallelism)
