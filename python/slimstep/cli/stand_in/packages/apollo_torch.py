"""slimstep's classes, for programs that import apollo-torch by name."""

import warnings

from slimstep import APOLLOAdamW, GaLoreAdafactor, GaLoreAdamW, GaLoreAdamW8bit, QAPOLLOAdamW

__all__ = ["APOLLOAdamW", "GaLoreAdafactor", "GaLoreAdamW", "GaLoreAdamW8bit", "QAPOLLOAdamW"]

# Layer-wise trainers also make an optimizer for each parameter that is not to be projected.
warnings.filterwarnings("ignore", ".* projects nothing here")
