"""Memory-efficient optimizers on fused CPU and CUDA kernels."""

from pathlib import Path as _Path

from slimstep import distributed, hf
from slimstep._optim.grouping import param_groups
from slimstep._optim.sampler import AdaptiveSampler
from slimstep._optimizers import (
    AdamW,
    AdamW8bit,
    APOLLOAdamW,
    APOLLOMini,
    GaLoreAdafactor,
    GaLoreAdamW,
    GaLoreAdamW8bit,
    QAPOLLOAdamW,
    QGaLoreAdamW8bit,
    SCSAdamW,
    Slim,
)
from slimstep._quantize import dequantize_weights, quantize_weights

__version__ = "0.2.0"

#: For `CMAKE_PREFIX_PATH`, so that `find_package(slimstep)` finds this installation.
cmake_prefix_path = str(_Path(__file__).parent / "share" / "cmake")

__all__ = [
    "APOLLOAdamW",
    "APOLLOMini",
    "AdamW",
    "AdamW8bit",
    "AdaptiveSampler",
    "GaLoreAdafactor",
    "GaLoreAdamW",
    "GaLoreAdamW8bit",
    "QAPOLLOAdamW",
    "QGaLoreAdamW8bit",
    "SCSAdamW",
    "Slim",
    "cmake_prefix_path",
    "dequantize_weights",
    "distributed",
    "hf",
    "param_groups",
    "quantize_weights",
]
