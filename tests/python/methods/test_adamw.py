"""AdamW against the fp64 reference and torch's own."""

import pytest
import torch

import slimstep
from helpers import SHAPES, assert_follows, error_against, make_params
from slimstep import _reference as reference

every_setting = pytest.mark.parametrize(
    "options",
    [
        {},
        {"lr": 1e-2, "weight_decay": 2.0},
        {"lr": 1e-2, "betas": (0.5, 0.9), "eps": 0.1},
        {"lr": 1e-2, "betas": (0.0, 0.99), "weight_decay": 0.0},
    ],
    ids=["defaults", "decay", "large-eps", "no-momentum"],
)


@every_setting
@pytest.mark.parametrize("shape", [(), (1,), (255,), (257,), (67, 131), (70_001,)], ids=str)
def test_adamw_follows_the_reference(device, shape, options):
    (p,) = make_params([shape], device)
    assert error_against(reference.AdamW(p, **options), slimstep.AdamW([p], **options)) < 1e-4


@every_setting
def test_adamw_follows_torch(device, options):
    ours = slimstep.AdamW(make_params(SHAPES, device), **options)
    theirs = torch.optim.AdamW(make_params(SHAPES, device), **options)
    assert_follows(ours, theirs, 20, 1e-4)


def test_each_group_has_its_own_options(device):
    def make(cls):
        first, *rest = make_params(SHAPES, device)
        groups = [{"params": [first], "lr": 0.1, "betas": (0.5, 0.9)}, {"params": rest}]
        return cls(groups, lr=1e-2, weight_decay=1.0)

    assert_follows(make(slimstep.AdamW), make(torch.optim.AdamW), 10, 1e-4)


def test_hundreds_of_small_tensors_are_all_updated(device):
    shapes = [(8 + size,) for size in range(300)]
    ours = slimstep.AdamW(make_params(shapes, device), lr=1e-2)
    theirs = torch.optim.AdamW(make_params(shapes, device), lr=1e-2)
    assert_follows(ours, theirs, 2, 1e-4)
