"""slimstep's classes, for programs that import apollo-torch by name."""

from slimstep import APOLLOAdamW, GaLoreAdafactor, GaLoreAdamW, GaLoreAdamW8bit, QAPOLLOAdamW

__all__ = ["APOLLOAdamW", "GaLoreAdafactor", "GaLoreAdamW", "GaLoreAdamW8bit", "QAPOLLOAdamW"]
