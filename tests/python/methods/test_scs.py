"""SCSAdamW against its definition. The tests of `every_method` cover the rest."""

import pytest
import torch

import slimstep
from helpers import build, change_error, error_against, make_params, noise, run
from slimstep import _reference as reference


@pytest.mark.parametrize("shape", [(), (19,), (17, 53), (300, 257)])
@pytest.mark.parametrize(
    "options", [{}, {"max_lambda": 1.0}, {"max_lambda": 0.0}, {"beta2": 0.9, "eps": 0.1}], ids=str
)
def test_follows_the_reference(device, shape, options):
    (p,) = make_params([shape], device)
    options = {"lr": 1e-2, "weight_decay": 0.1, **options}
    assert error_against(reference.SCSAdamW(p, **options), slimstep.SCSAdamW([p], **options)) < 1e-4


def test_lambda_meets_both_bounds_and_an_unchanged_gradient(device):
    (p,) = make_params([(40, 24)], device)
    start, model, opt = p.detach().clone(), reference.SCSAdamW(p), slimstep.SCSAdamW([p])
    for size in (1, 1, 3, 0.1, -0.2, 0, 2):
        p.grad = size * noise(p.shape, 5).to(device)
        opt.step()
        model.step(p.grad)
    assert model.lambdas[:4] == [0, 0, 0.9, 0] and 0 < model.lambdas[4] < 0.9
    assert change_error(p, model.weight, start) < 1e-4


@pytest.mark.parametrize(("state_bits", "tolerance"), [(16, 0.01), (8, 0.05)])
def test_narrow_state_stays_near_the_reference(device, state_bits, tolerance):
    (p,) = make_params([(70, 301)], device)
    opt = slimstep.SCSAdamW([p], state_bits=state_bits)
    assert 1e-4 < error_against(reference.SCSAdamW(p), opt) < tolerance


@pytest.mark.parametrize(
    ("option", "value"), [("max_lambda", 1.5), ("max_lambda", -0.1), ("beta2", 1.0)]
)
def test_an_option_out_of_range_is_named(option, value):
    with pytest.raises(ValueError, match=f"{option} must be"):
        build("scs", make_params(), **{option: value})


def test_adams_options_and_checkpoints_are_refused():
    with pytest.raises(TypeError, match="betas"):
        build("scs", make_params(), betas=(0.9, 0.99))
    for other in (build("adamw", make_params()), torch.optim.AdamW(make_params())):
        with pytest.raises(ValueError, match="another method"):
            build("scs", make_params()).load_state_dict(run(other, 1).state_dict())
