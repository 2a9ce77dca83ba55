"""slimstep's classes, for programs that import galore-torch by name."""

from slimstep import GaLoreAdafactor, GaLoreAdamW, GaLoreAdamW8bit

__all__ = ["GaLoreAdafactor", "GaLoreAdamW", "GaLoreAdamW8bit"]
