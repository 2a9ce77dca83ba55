"""`check`'s cases for Radius's kernels, which need no process group."""

from collections.abc import Iterator
from functools import partial

import torch

import slimstep
from slimstep import _C
from slimstep import _reference as reference
from slimstep.cli.check.comparison import (
    ARITHMETIC,
    STATE_BITS,
    Case,
    compare,
    exact,
    noise,
    parameter,
    placed,
    rounding,
    set_gradient,
)
from slimstep.cli.common.machine import DTYPES

# Less than one of the kernels' chunks, whole ones, and many with a ragged end.
_COUNTS = (37, 4096, 20_011)


def cases() -> Iterator[Case]:
    for (name, dtype), bits in zip(DTYPES.items(), STATE_BITS, strict=True):
        yield Case(f"Radius's mask, {name} weights, {bits}-bit state", partial(_select, name, bits))
        yield Case(f"Radius's packing, {name} gradients", partial(_pack_and_unpack, dtype))


def _select(weights: str, state_bits: int, device: torch.device) -> None:
    steps, betas, eps, decay = 2, (0.8, 0.9), 0.1, 0.3
    for count in _COUNTS:
        param = parameter(noise((count,), 0), weights, device)
        optimizer = slimstep.AdamW([param], betas=betas, state_bits=state_bits, min_8bit_size=0)
        for step in range(steps):
            set_gradient(param, noise((count,), 1 + step))
            optimizer.step()
        state, kept = optimizer.state[param], 2 * count // 5
        mask = _C.SparseMask(count, kept, device)
        mask.select(_C.AdamWUpdate(param.detach(), state, *betas, eps, decay))

        moments = (
            reference.exact_moment(state, "exp_avg"),
            reference.exact_moment(state, "exp_avg_sq"),
        )
        sizes = reference.update_sizes(param, moments, steps, betas, eps, decay)
        is_kept = reference.mask_values(mask.bits, count)
        compare(f"the number kept of {count}", is_kept.sum(), torch.tensor(kept))
        # By size and not by place, since rounding may order two near-equal sizes either way.
        chosen, best = sizes[is_kept].sort().values, sizes.sort().values[-kept:]
        compare(f"the sorted updates kept of {count}", chosen, best, ARITHMETIC * best)


def _pack_and_unpack(dtype: torch.dtype, device: torch.device) -> None:
    scale = 0.5
    masks, keeps = [], []
    for count in _COUNTS:
        bits = (256 * torch.special.ndtr(noise((-(-count // 8),), 0))).clamp(max=255).byte()
        bits[-1] &= 255 >> -count % 8
        keeps.append(reference.mask_values(bits, count))
        masks.append(_C.SparseMask(count, int(keeps[-1].sum()), device))
        masks[-1].load(bits, noise(masks[-1].residual.shape, 1))
    gradients = [placed(noise((count,), 2), dtype, device) for count in _COUNTS]

    def residuals() -> torch.Tensor:
        return torch.cat([mask.residual for mask in masks])

    is_kept, dense = torch.cat(keeps), exact(torch.cat(gradients))
    held_back = exact(residuals()) + dense[~is_kept]
    bucket = _C.MaskedGradients(gradients, masks)
    packed = bucket.packed_buffer()
    bucket.pack(packed, scale)
    sent = scale * dense[is_kept]
    compare("the packed gradient", packed, sent, rounding(sent, packed))
    compare("the residual", residuals(), held_back, rounding(held_back, residuals()))

    bucket.unpack(packed)
    dense = torch.zeros_like(dense).masked_scatter(is_kept, exact(packed))
    compare("the unpacked gradient", torch.cat(gradients), dense)

    dense[~is_kept] = exact(residuals())
    bucket.release_residuals()
    compare("the released gradient", torch.cat(gradients), dense, rounding(dense, packed))
