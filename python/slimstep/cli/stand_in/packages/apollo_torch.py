"""slimstep's classes, for programs that import apollo-torch by name."""

from slimstep import APOLLOAdamW

__all__ = ["APOLLOAdamW"]
