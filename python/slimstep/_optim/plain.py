"""Options as plain values, which `torch.load` opens and which drag no config object along."""

import enum
import numbers
from collections.abc import Collection, Mapping, Sequence
from decimal import Decimal
from typing import Any

from torch import Tensor


def plain(value: Any) -> Any:
    """Numbers, text and sequences of any type become Python's own. Anything else is left."""
    if value is None or type(value) in (bool, int, float, str, bytes) or isinstance(value, Tensor):
        return value
    if isinstance(value, enum.Enum):
        return plain(value.value)
    if hasattr(value, "tolist"):  # numpy's scalars and arrays.
        listed = value.tolist()
        return float(listed) if isinstance(listed, type(value)) else plain(listed)
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real | Decimal):
        return float(value)
    if isinstance(value, str):
        return str(value)
    if isinstance(value, Sequence):
        return (list if isinstance(value, list) else tuple)(map(plain, value))
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    return value


def make_plain(group: dict[str, Any], keys: Collection[str]) -> None:
    group.update({key: plain(value) for key, value in group.items() if key in keys})
