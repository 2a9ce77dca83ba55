"""What the kernels compute, in plain fp64 PyTorch: the definition that they are held to.

Nothing here is fast or saves memory, and nothing calls the extension. The tests and
`slimstep check` use it; the optimizers never do.
"""

from slimstep._reference.attention import attended, time_code
from slimstep._reference.formats import basis_values, exact_moment, int8_values, moment_values
from slimstep._reference.galore import GaLore, GaLoreAdafactor
from slimstep._reference.generator import philox, random_projection, sketch_projection
from slimstep._reference.masks import mask_values, update_sizes
from slimstep._reference.rules import Adam, AdamW, Apollo, SCSAdamW, side, svd_basis
from slimstep._reference.slim import Slim

__all__ = [
    "Adam",
    "AdamW",
    "Apollo",
    "GaLore",
    "GaLoreAdafactor",
    "SCSAdamW",
    "Slim",
    "attended",
    "basis_values",
    "exact_moment",
    "int8_values",
    "mask_values",
    "moment_values",
    "philox",
    "random_projection",
    "side",
    "sketch_projection",
    "svd_basis",
    "time_code",
    "update_sizes",
]
