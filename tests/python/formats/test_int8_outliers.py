"""An outlier among int8 weights is kept apart, so its neighbours keep fine levels."""

import copy

import pytest
import torch
from torch import nn

import slimstep
from helpers import METHODS, assert_identical, every_method, noise, saved_and_loaded
from slimstep._int8 import restore

# The first group has one, the second three, and the short last one another.
OUTLIERS = {7: 2.0, 256: -1.0, 300: 30.0, 511: 0.5, 590: 1.0}
OTHERS = [column for column in range(600) if column not in OUTLIERS]


def layers(device="cpu", outliers=OUTLIERS, rows=8):
    """In int8, and in floats with the same values."""
    floats = nn.Linear(600, rows, bias=False)
    floats.weight.data = 0.02 * noise((rows, 600), 0)
    for column, value in outliers.items():
        floats.weight.data[:, column] = value
    int8 = slimstep.quantize_weights(copy.deepcopy(floats.to(device)))
    return int8, floats


def error(int8, floats):
    return (int8.weight.detach() - floats.weight.detach())[:, OTHERS].std().item()


def walk(pair, steps):
    opts = [slimstep.AdamW(layer, lr=1e-4, weight_decay=0) for layer in pair]
    for step in range(steps):
        for layer, opt in zip(pair, opts, strict=True):
            layer.weight.grad = noise((8, 600), step).to(layer.weight.device)
            opt.step()
    return error(*pair)


def test_neighbours_wander_at_most_twice_as_far_as_without_outliers(device):
    assert walk(layers(device), 400) < 2 * walk(layers(device, outliers={}), 400)


def test_many_in_one_group_are_all_kept_apart():
    graded = {column: 0.2 * (1 + column) for column in range(24)}
    assert layers(outliers=graded)[0].weight.outlier_places.numel() == 8 * 24


def test_normal_weights_have_none_and_outliers_are_exact_to_a_fine_level(device):
    assert layers(device, outliers={})[0].weight.outlier_places.numel() == 0
    int8, floats = layers(device)
    assert int8.weight.outlier_places.numel() == 8 * len(OUTLIERS)
    torch.testing.assert_close(int8.weight + 0, floats.weight, rtol=0, atol=4e-4)


def test_a_weight_that_grows_into_one_is_taken_out_and_the_run_resumes_alike(device):
    def grown(layer, opt, steps):
        layer.weight.grad = torch.zeros(8, 600, device=device)
        layer.weight.grad[:, 9] = -1
        for _ in range(steps):
            opt.step()
        return layer.weight + 0

    (layer, _), (twin, _) = layers(device, outliers={}), layers(device)
    opt, resumed = (slimstep.AdamW(it, lr=4e-3, weight_decay=0) for it in (layer, twin))
    grown(layer, opt, 500)
    twin.load_state_dict(saved_and_loaded(layer.state_dict()))
    resumed.load_state_dict(saved_and_loaded(opt.state_dict()))
    values = grown(layer, opt, 2)
    assert layer.weight.outlier_places.tolist() == list(range(9, 4800, 600))
    assert layer.weight.ranges[..., 0].max() < 1e-3
    assert values[:, 9].mean().item() == pytest.approx(502 * 4e-3, abs=0.05)
    assert_identical(grown(twin, resumed, 2), values)


@every_method
def test_outliers_learn_and_decay_as_floats_do(device, method):
    pair = layers(device)
    options = {"scale_parameter": True} if method == "adafactor" else {}
    for layer in pair:
        opt = METHODS[method](layer, lr=1e-2, weight_decay=5.0, **options)
        for step in range(3):
            layer.weight.grad = noise((8, 600), step).to(device)
            opt.step()
    ours, theirs = (layer.weight.detach()[:, [*OUTLIERS]] + 0 for layer in pair)
    assert theirs[:, 2].max() < 27
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=5e-3)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_forward_and_backward_see_them_in_every_band_of_rows(device, is_compiled):
    results = []
    for layer in layers(device, rows=1100):
        x = noise((3, 600), 1).to(device).requires_grad_()
        y = (torch.compile(layer, backend="aot_eager") if is_compiled else layer)(x)
        y.sum().backward()
        results.append((y, x.grad))
    torch.testing.assert_close(*results, rtol=0, atol=0.03)


def test_they_follow_the_weight_through_copies_and_loading():
    int8, floats = layers()
    with torch.device("meta"):
        empty = slimstep.quantize_weights(nn.Linear(600, 8, bias=False)).to_empty(device="cpu")
    alias = empty.weight.data
    empty.load_state_dict(floats.state_dict())
    for other in (alias, copy.deepcopy(int8).weight, saved_and_loaded(int8.weight)):
        assert_identical(other.detach() + 0, int8.weight.detach() + 0)
    nn.init.zeros_(empty.weight)
    assert not alias.any()


@pytest.mark.parametrize("places", [[5, 4800], [-1, 5], [5, 5], [5]])
def test_damaged_places_are_refused(places):
    codes, ranges, *_ = layers()[0].weight.parts
    with pytest.raises(ValueError, match="damaged"):
        restore(2, codes, ranges, torch.float32, False, False, torch.tensor(places), torch.ones(2))
