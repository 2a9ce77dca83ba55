"""slimstep's classes, for programs that import galore-torch by name."""

import warnings

from slimstep import GaLoreAdafactor, GaLoreAdamW, GaLoreAdamW8bit

__all__ = ["GaLoreAdafactor", "GaLoreAdamW", "GaLoreAdamW8bit"]

# Layer-wise trainers also make an optimizer for each parameter that is not to be projected.
warnings.filterwarnings("ignore", ".* projects nothing here")
