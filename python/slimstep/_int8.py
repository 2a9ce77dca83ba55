"""The tensor subclass that stands in for int8 weights. Saved models name this module and class."""

import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from slimstep import _torch_compat as compat
from slimstep._native import _C

aten = torch.ops.aten
FORMAT_VERSION = 2
_PARTS = ["codes", "ranges", "outlier_places", "outlier_values"]

_INITIALIZERS = (aten.normal_, aten.uniform_, aten.fill_, aten.zero_)
_ADDITIONS = (aten.add_, aten.sub_)
_SPLITS = (aten.split, aten.split_with_sizes, aten.chunk, aten.tensor_split)
_DEQUANTIZE = "call slimstep.dequantize_weights(model) first"
_NO_MEMORY = f"int8 weights have no float memory to read or export; {_DEQUANTIZE}"
# Marks the codes of a `deepcopy`, which is how averages of weights are kept.
_IS_COPY = "slimstep_is_copy"
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


@torch.library.custom_op("slimstep::dequantize", mutates_args=())
def _dequantize(parts: list[Tensor], dtype: torch.dtype, first_row: int, rows: int) -> Tensor:
    """An operator, so that torch.compile and fake tensors see it."""
    out = _blank(parts, dtype, first_row, rows)
    _C.Int8Matrix(parts).decode_into(out, first_row)
    return out


def _blank(parts: list[Tensor], dtype: torch.dtype, first_row: int, rows: int) -> Tensor:
    return parts[0].new_empty((rows, parts[0].shape[1]), dtype=dtype)


_dequantize.register_fake(_blank)


class _Encoded(Tensor):
    """A tensor without memory, which is decoded whenever an operation reads it."""

    __torch_function__ = compat.NO_TORCH_FUNCTION  # type: ignore[assignment]

    def decoded(self) -> Tensor:
        raise NotImplementedError

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        keywords = kwargs or {}
        if args and isinstance(args[0], Int8Weight):
            result = args[0]._in_int8(func, args[1:], keywords)
            if result is not None:
                return result
        _refuse_writes(func, args, keywords)
        if func.overloadpacket in _SPLITS:
            raise RuntimeError(f"int8 weights cannot be sharded or split; {_DEQUANTIZE}")
        if (
            func is aten.select.int
            and isinstance(args[0], Int8Weight)
            and args[1] % args[0].dim() == 0
            and args[0].dim() == 3
        ):
            return args[0]._matrix(args[2])
        if func.is_view:
            return _view(args[0], lambda base: func(base, *args[1:], **keywords))
        args, keywords = compat.tree_map_only(_Encoded, lambda it: it.decoded(), (args, keywords))
        return func(*args, **keywords)

    def data_ptr(self) -> int:
        raise RuntimeError(_NO_MEMORY)


class _View(_Encoded):
    """A transpose or the like. Autograd saves this and not the floats, and writing to it raises."""

    _decode: Callable[[], Tensor]

    def decoded(self) -> Tensor:
        return self._decode()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"a view of int8 weights: {self.decoded()}"


class Int8Weight(_Encoded):
    """Reports a float type and a shape, and has an ordinary `.grad`, but holds only int8 codes."""

    # The weight that this is an alias of, such as its `.data`.
    _alias_of: "Int8Weight | None" = None

    def __new__(
        cls, parts: Sequence[Tensor], dtype: torch.dtype, shape: Sequence[int]
    ) -> "Int8Weight":
        """In `parts`, the matrices of a stack lie one above the other."""
        self = compat.tensor_without_memory(cls, shape, dtype, parts[0].device)
        _C.attach_int8(self, _C.Int8Matrix(parts))
        # safetensors goes for the memory, and torch's own message would not say what to do.
        compat.explain_missing_memory(self, _NO_MEMORY)
        return self

    def __init__(self, parts: Sequence[Tensor], dtype: torch.dtype, shape: Sequence[int]) -> None:
        pass

    @classmethod
    def like(cls, tensor: Tensor, device: torch.device, dtype: torch.dtype) -> "Int8Weight":
        """Zeros of the tensor's shape."""
        *rows, cols = tensor.shape
        return cls(_C.Int8Matrix.zeros(math.prod(rows), cols, device).parts(), dtype, tensor.shape)

    def blank_on(self, device: torch.device) -> "Int8Weight":
        """Zeros that round what is copied into them as this weight's kind does."""
        blank = Int8Weight.like(self, device, self.dtype)
        if hasattr(self.codes, _IS_COPY):
            setattr(blank.codes, _IS_COPY, True)
        return blank

    @property
    def parts(self) -> list[Tensor]:
        """The tensors that it is stored in. The next four are these, by name."""
        return _C.int8_of(self).parts()

    @property
    def codes(self) -> Tensor:
        return self.parts[0]

    @property
    def ranges(self) -> Tensor:
        return self.parts[1]

    @property
    def outlier_places(self) -> Tensor:
        return self.parts[2]

    @property
    def outlier_values(self) -> Tensor:
        return self.parts[3]

    def decoded(self) -> Tensor:
        rows = math.prod(self.shape[:-1])
        return cast(Tensor, _dequantize(self.parts, self.dtype, 0, rows)).reshape(self.shape)

    def _matrix(self, index: int) -> Tensor:
        """One expert of a stack, which is decoded without the others."""
        count, rows, cols = self.shape
        first = range(count)[index] * rows
        view = compat.tensor_without_memory(_View, (rows, cols), self.dtype, self.device)
        view._decode = lambda: _dequantize(self.parts, self.dtype, first, rows)
        return view

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Int8Weight({self.decoded()}, requires_grad={self.requires_grad})"

    def __tensor_flatten__(self) -> tuple[list[str], torch.dtype]:
        return list(_PARTS), self.dtype

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], dtype: torch.dtype, shape: Sequence[int], _: Any
    ) -> "Int8Weight":
        return Int8Weight([inner[name] for name in _PARTS], dtype, shape)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return restore, self._stored(self.parts)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        memo[id(self)] = copy = restore(*self._stored([part.clone() for part in self.parts]))
        setattr(cast(Int8Weight, copy).codes, _IS_COPY, True)
        return copy

    def _stored(self, parts: list[Tensor]) -> tuple[Any, ...]:
        kind = (self.dtype, isinstance(self, nn.Parameter), self.requires_grad)
        return FORMAT_VERSION, parts[0].view(self.shape), parts[1], *kind, *parts[2:]

    @classmethod
    @compat.disable_dynamo
    def __torch_function__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with compat.without_subclass_functions():
            if func is nn.functional.linear:
                return _linear(*args, **(kwargs or {}))
            if func == compat.SET_DATA and isinstance(args[0], Int8Weight) != isinstance(
                args[1], Int8Weight
            ):
                raise RuntimeError(
                    "assigning to .data cannot change int8 weights. Use copy_, train them with one "
                    f"of slimstep's optimizers, or {_DEQUANTIZE}."
                )
            return func(*args, **(kwargs or {}))

    def _in_int8(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        """The result of an operation that keeps the weights in int8, and None for the others."""
        operation = func.overloadpacket
        device, dtype = kwargs.get("device") or self.device, kwargs.get("dtype") or self.dtype
        if operation in (aten.detach, aten.alias):
            alias = Int8Weight(self.parts, self.dtype, self.shape)
            alias._alias_of = self
            return alias
        if operation in (aten.clone, compat.TO_COPY) and dtype in _FLOATS:
            parts = [part.to(device, copy=True) for part in self.parts]
            if hasattr(self.codes, _IS_COPY):
                setattr(parts[0], _IS_COPY, True)
            return Int8Weight(parts, dtype, self.shape)
        if operation is compat.TO_COPY and dtype.is_floating_point:
            raise RuntimeError(f"int8 weights cannot become {dtype}; {_DEQUANTIZE}")
        if operation is aten.empty_like and "device" in kwargs and dtype in _FLOATS:
            return Int8Weight.like(self, device, dtype)  # `Module.to_empty`
        if operation is aten.copy_:
            # This may be another optimizer's step, or one of an average.
            is_step = any(it.is_leaf and it.grad is not None for it in self._aliased())
            return self._overwrite(args[0], is_step or hasattr(self.codes, _IS_COPY))
        if operation in _ADDITIONS and not any(it.requires_grad for it in self._aliased()):
            # As when LoRA is merged into frozen weights.
            values = _C.Int8Matrix(self.parts).decoded(torch.float32).view(self.shape)
            return self._overwrite(func(values, *args, **kwargs), is_small_change=True)
        if operation in _INITIALIZERS:
            blank = torch.empty(self.shape, device=self.device)
            return self._overwrite(func(blank, *args, **kwargs))
        return None

    def _overwrite(self, values: Tensor, is_small_change: bool = False) -> Tensor:
        if isinstance(values, Int8Weight) and values.shape == self.shape:
            for own, part in zip(self.parts, values.parts, strict=True):
                (own if own.shape == part.shape else own.resize_(part.shape)).copy_(part)
        elif not self.is_meta:
            values = values.decoded() if isinstance(values, _Encoded) else values
            values = values.expand(self.shape).flatten(0, -2)
            # Nearest rounding would undo whatever is less than half a level.
            seed = int(torch.randint(2**32, ())) if is_small_change else None
            _C.int8_of(self).encode(values if values.dtype in _FLOATS else values.float(), seed)
        return self

    def _aliased(self) -> list["Int8Weight"]:
        # `Module.to` may swap a parameter with its own alias.
        if self._alias_of is None or isinstance(self, nn.Parameter):
            return [self]
        return [self, *self._alias_of._aliased()]


def restore(
    version: int,
    codes: Tensor,
    ranges: Tensor,
    dtype: torch.dtype,
    is_parameter: bool,
    requires_grad: bool,
    *outliers: Any,
) -> Tensor:
    """Called by `torch.load`, so its name and arguments are part of the stored format."""
    if version > FORMAT_VERSION:
        raise ValueError(
            f"these int8 weights have format version {version}, which is newer than this "
            f"slimstep's {FORMAT_VERSION}; upgrade slimstep"
        )
    if version == 1:
        outliers = tuple(_C.Int8Matrix.zeros(0, 0, codes.device).parts()[2:])
    # Copied, since they change their size, which memory that is mapped from a file cannot.
    rows = codes.flatten(0, 1) if codes.dim() == 3 else codes
    parts = [rows, ranges, *(part.clone() for part in outliers)]
    _C.Int8Matrix(parts).check_stored()
    weight = Int8Weight(parts, dtype, codes.shape)
    if is_parameter:
        return as_parameter(weight, requires_grad)
    return weight.requires_grad_(requires_grad)


torch.serialization.add_safe_globals([restore])


def as_parameter(weight: Tensor, requires_grad: bool) -> Tensor:
    parameter: Any = nn.Parameter(weight, requires_grad)
    parameter._alias_of = None
    return parameter  # type: ignore[no-any-return]


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    is_real = isinstance(weight, Int8Weight) and type(weight.codes) is Tensor and not weight.is_meta
    if is_real and not isinstance(input, _Encoded):
        return _C.linear(input, weight, bias)
    return nn.functional.linear(input, weight, bias)


def _view(base: _Encoded, take: Callable[[Tensor], Any]) -> Any:
    outline = take(torch.empty_strided(base.shape, base.stride(), dtype=base.dtype, device="meta"))
    if not isinstance(outline, Tensor):
        return [_view(base, lambda it, i=i: take(it)[i]) for i in range(len(outline))]  # type: ignore[misc]
    view = compat.tensor_without_memory(
        _View, outline.shape, outline.dtype, base.device, outline.stride()
    )
    view._decode = lambda: take(base.decoded())
    return view


def _refuse_writes(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    written = compat.tree_leaves(compat.written_arguments(func, args, kwargs))
    if any(isinstance(leaf, _Encoded) for leaf in written):
        raise RuntimeError(
            f"{func} cannot change int8 weights in place. To train them, use one of slimstep's "
            "optimizers. To average them (EMA), keep the average in fp32, by calling "
            f"slimstep.dequantize_weights(copy).float(). For anything else, {_DEQUANTIZE}."
        )
