"""DistTGL: link prediction in event streams, with a node memory, on one process or many."""

from slimstep.temporal._events import Events
from slimstep.temporal._model import Model
from slimstep.temporal._reader import read_events
from slimstep.temporal._trainer import Progress, Trainer

__all__ = ["Events", "Model", "Progress", "Trainer", "read_events"]
