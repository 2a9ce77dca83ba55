"""`check`'s cases for what the step cases take on trust: `P`, conversions and unbiased rounding."""

from collections.abc import Iterator
from functools import partial
from itertools import permutations

import torch
from torch import Tensor

import slimstep
from slimstep import _reference as reference
from slimstep._int8 import Int8Weight
from slimstep._optim.base import Optimizer
from slimstep.cli.check.comparison import (
    ARITHMETIC,
    STATE_BITS,
    Case,
    compare,
    exact,
    label,
    noise,
    parameter,
    placed,
    rounding,
    set_gradient,
)
from slimstep.cli.common.machine import DTYPES

_GENERATORS = {"random": reference.random_projection, "sketch": reference.sketch_projection}
_SHAPE = (67, 301)


def cases() -> Iterator[Case]:
    for proj in _GENERATORS:
        for rank in (1, 13):
            yield Case(f"the {proj} projection, rank {rank}", partial(_generate, proj, rank))
    for method in ("exact", "randomized"):
        yield Case(f"the {method} SVD basis", partial(_find_the_basis, method))
    yield Case("a 4-bit basis", _decode_the_basis)
    for name, dtype in DTYPES.items():
        yield Case(f"int8 weights from and to {name}", partial(_quantize, dtype))
    for saved, loaded in permutations(STATE_BITS, 2):
        yield Case(f"{saved}-bit state loaded as {loaded}-bit", partial(_recode, saved, loaded))
    for weights in ("bf16", "fp16", "int8"):
        yield Case(f"stochastic rounding of {weights} weights", partial(_round_weights, weights))
    for bits in (16, 8):
        yield Case(f"stochastic rounding of {bits}-bit state", partial(_round_state, bits))


def _generate(proj: str, rank: int, device: torch.device) -> None:
    matrices, rows = 2, 531
    param = parameter(noise((matrices, rows, 13), 0), "fp32", device)
    set_gradient(param, noise(param.shape, 1))
    optimizer = slimstep.APOLLOAdamW(
        [{"params": [param]}],
        rank=rank,
        proj=proj,
        proj_type="left",
        stacked=True,
        update_proj_gap=1,
    )
    for step in (1, 2):
        optimizer.step()
        key, renewal = (int(optimizer.state[param][name]) for name in ("key", "renewals"))
        expected = [_GENERATORS[proj](rows, rank, key, renewal, it) for it in range(matrices)]
        compare(f"P of step {step}", _projection(optimizer, param), torch.stack(expected), 2e-5)


def _projection(optimizer: Optimizer, p: Tensor) -> Tensor:
    projection = optimizer.projection(p)
    assert isinstance(projection, Tensor)
    return exact(projection)


def _find_the_basis(method: str, device: torch.device) -> None:
    rank, (rows, columns) = 5, _SHAPE
    param = parameter(noise(_SHAPE, 0), "fp32", device)
    # A clear gap after the leading singular values makes their span well defined.
    gradient = noise((rows, rank), 1) @ noise((rank, columns), 2) + 0.01 * noise(_SHAPE, 3)
    set_gradient(param, gradient)
    optimizer = slimstep.GaLoreAdamW([{"params": [param]}], rank=rank, svd_method=method)
    optimizer.step()
    basis, best = _projection(optimizer, param), reference.svd_basis(gradient, rank, "left")
    compare("the projector onto the basis", basis @ basis.T, best @ best.T, 1e-3)


def _decode_the_basis(device: torch.device) -> None:
    rank = 11
    param = parameter(noise(_SHAPE, 0), "fp32", device)
    set_gradient(param, noise(_SHAPE, 1))
    optimizer = slimstep.GaLoreAdamW([{"params": [param]}], rank=rank, basis_bits=4)
    optimizer.step()
    state = optimizer.state[param]
    expected = reference.basis_values(state["basis"][0], state["basis_ranges"][0], _SHAPE[0], rank)
    compare("P", _projection(optimizer, param), expected, 1e-6)


def _quantize(dtype: torch.dtype, device: torch.device) -> None:
    for shape in (_SHAPE, (40, 512)):
        floats = placed(noise(shape, 0), dtype, device)
        floats[3, 5] = 40  # An outlier, which is kept apart.
        weight = Int8Weight.like(floats, device, dtype).copy_(floats)
        assert isinstance(weight, Int8Weight)
        original, levels = exact(floats), exact(weight)
        nearest = 0.51 * rounding(original, weight)
        compare(f"the code of {label(floats)}", levels, original, nearest)
        allowed = rounding(levels, floats) + 1e-6 * levels.abs().max()
        compare(f"the decoded {label(floats)}", weight.decoded(), levels, allowed)


def _recode(saved_bits: int, loaded_bits: int, device: torch.device) -> None:
    param = parameter(noise(_SHAPE, 0), "fp32", device)
    saved, loaded = (slimstep.AdamW([param], state_bits=it) for it in (saved_bits, loaded_bits))
    set_gradient(param, noise(_SHAPE, 1))
    saved.step()
    loaded.load_state_dict(saved.state_dict())
    for key in ("exp_avg", "exp_avg_sq"):
        expected, state = reference.exact_moment(saved.state[param], key), loaded.state[param]
        allowed = rounding(expected, state[key]) + 1e-6 * expected.abs()
        compare(key, reference.exact_moment(state, key), expected, allowed)


def _compare_means(what: str, actual: Tensor, expected: Tensor) -> None:
    """Unbiased errors cancel, to within a few standard errors."""
    spread = (actual - expected).std() / actual.numel() ** 0.5
    allowed = 6 * spread + ARITHMETIC * expected.abs().mean()
    compare(f"the mean of {what}", actual.mean(), expected.mean(), allowed)


def _round_weights(weights: str, device: torch.device) -> None:
    """An update of a fraction of one code, which rounding to nearest would drop."""
    values, gradient = 1 + noise(_SHAPE, 0).sigmoid(), torch.ones(_SHAPE)
    # Each block's least and largest weight stay, or int8's levels would move with the update.
    for first, extreme in enumerate((1, 2)):
        values[:, first::256], gradient[:, first::256] = extreme, 0
    param = parameter(values, weights, device)
    start = exact(param)
    lr = 0.2 * float(rounding(start, param).min())
    rule = reference.AdamW(start, lr=lr, weight_decay=0.0)
    rule.step(set_gradient(param, gradient))
    slimstep.AdamW([param], lr=lr, weight_decay=0.0).step()
    _compare_means("the update", exact(param) - start, rule.weight - start)


def _round_state(bits: int, device: torch.device) -> None:
    """Nearly all moments are one value between two codes, so only chance gets the mean right."""
    param = parameter(noise((256, 256), 0), "fp32", device)
    gradient = torch.full(param.shape, 0.3)
    gradient[:, 0], gradient[:, 1] = 1, 1e-3  # Each block's largest and least.
    rule, optimizer = reference.AdamW(param), slimstep.AdamW([param], state_bits=bits)
    rule.step(set_gradient(param, gradient))
    optimizer.step()
    for key in ("exp_avg", "exp_avg_sq"):
        _compare_means(key, reference.exact_moment(optimizer.state[param], key), getattr(rule, key))
