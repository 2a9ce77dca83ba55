"""What `opt.projection(p)` returns: its shape, distribution, structure and renewal."""

import math

import pytest
import torch

import slimstep
from helpers import (
    assert_identical,
    build,
    every_projected_method,
    make_model,
    make_params,
    relative_error,
    run,
)
from slimstep import _reference as reference

generated = pytest.mark.parametrize("method", ["mini", "random", "sketch"])


def first_projection(method, shape, device="cpu", dtype=torch.float32, **options):
    (p,) = make_params([shape], device, dtype)
    return run(build(method, [p], **options), 1).projection(p).cpu()


@pytest.mark.parametrize("method", ["random", "sketch", "svd"])
@pytest.mark.parametrize(
    ("shape", "options", "expected"),
    [
        ((40, 24), {}, (24, 4)),
        ((24, 40), {}, (24, 4)),
        ((40, 24), {"proj_type": "reverse_std"}, (40, 4)),
        ((40, 24), {"proj_type": "left"}, (40, 4)),
        ((24, 40), {"proj_type": "right"}, (40, 4)),
        ((40, 3, 3, 3), {}, (27, 4)),
        ((3, 40, 24), {"stacked": True}, (3, 24, 4)),
        ((40, 6), {"rank": 100}, (6, 6)),
        ((40, 6), {"rank": 100, "proj_type": "left"}, (40, 6)),
    ],
    ids=str,
)
def test_projection_is_fp32_and_reduced_side_by_rank(device, method, shape, options, expected):
    projection = first_projection(method, shape, device, torch.bfloat16, **options)
    assert projection.shape == expected
    assert projection.dtype == torch.float32


def test_there_is_no_projection_before_a_step_or_for_a_vector():
    matrix, vector = make_params([(40, 24), (19,)])
    opt = build("random", [matrix, vector])
    with pytest.raises(ValueError):
        opt.projection(matrix)
    assert not opt.state
    with pytest.raises(ValueError):
        run(opt, 1).projection(vector)


@pytest.mark.parametrize("rank", [1, 7, 32])
def test_random_entries_are_independent_normals_of_variance_one_over_rank(device, rank):
    shape = (65_536 // rank, 32)
    projection = first_projection("random", shape, device, rank=rank, proj_type="left")
    z = projection.double() * math.sqrt(rank)
    flat = z.flatten()
    limit = 4.5 / math.sqrt(flat.numel())  # in standard errors of a mean
    assert flat.mean().abs() < limit
    assert (flat.var() - 1).abs() < limit * math.sqrt(2)
    assert (flat.pow(4).mean() - 3).abs() < limit * math.sqrt(96)
    quantiles = torch.linspace(0, 1, flat.numel())
    assert (torch.special.ndtr(flat.sort().values) - quantiles).abs().max() < limit / 2
    for lag in {1, 2, 4, rank}:
        assert (flat[lag:] * flat[:-lag]).mean().abs() < limit
    assert (z.T @ z / len(z) - torch.eye(rank)).abs().max() < 7 / math.sqrt(len(z))


@pytest.mark.parametrize("rank", [1, 5, 16])
@pytest.mark.parametrize("which", ["left", "right"])
def test_sketch_sends_each_run_of_inputs_to_rotated_outputs(device, rank, which):
    inputs = 4099
    shape = (inputs, 16) if which == "left" else (16, inputs)
    sketch = first_projection("sketch", shape, device, rank=rank, proj_type=which)
    assert (sketch.count_nonzero(dim=1) == 1).all()

    signs = sketch.sum(dim=1)
    assert (signs.abs() == 1).all()
    assert signs.mean().abs() < 4.5 / math.sqrt(inputs)
    assert (signs[1:] * signs[:-1]).mean().abs() < 4.5 / math.sqrt(inputs)

    position = torch.arange(inputs)
    shifts = (sketch.abs().argmax(dim=1) - position) % rank
    assert torch.equal(shifts, shifts[position // rank * rank])
    assert len(shifts.unique()) == rank


@pytest.mark.parametrize("which", ["left", "right"])
@pytest.mark.parametrize("shape", [(40, 24), (24, 40)], ids=str)
def test_svd_basis_spans_the_top_singular_vectors(device, shape, which):
    (p,) = make_params([shape], device)
    opt = run(build("svd", [p], proj_type=which, svd_method="exact"), 4)
    basis, exact = opt.projection(p), reference.svd_basis(p.grad, 4, which)
    assert relative_error(basis.T @ basis, torch.eye(4)) < 1e-4
    assert relative_error(basis @ basis.T, exact @ exact.T) < 1e-3


@every_projected_method
def test_projection_is_renewed_before_steps_one_plus_multiples_of_the_gap(device, method):
    (p,) = make_params([(40, 24)], device)
    opt = build(method, [p])
    seen = [run(opt, step + 1, start=step).projection(p).clone() for step in range(8)]
    renewed = [step + 1 for step in range(1, 8) if not torch.equal(seen[step], seen[step - 1])]
    assert renewed == [4, 7]
    assert not torch.equal(seen[0], seen[6])


@generated
def test_seed_alone_decides_the_projection(method):
    first = first_projection(method, (40, 24), seed=1)
    torch.manual_seed(123)
    assert_identical(first_projection(method, (40, 24), seed=1), first)
    assert not torch.equal(first_projection(method, (40, 24), seed=2), first)


@generated
def test_projection_is_the_same_on_any_device_and_for_any_weight_type(device, method):
    projection = first_projection(method, (131, 67), device, torch.bfloat16)
    torch.testing.assert_close(projection, first_projection(method, (131, 67)), rtol=0, atol=1e-4)


@generated
def test_parameters_and_experts_each_have_their_own_projection(method):
    a, b, stack = make_params([(40, 24), (40, 24), (2, 40, 24)])
    opt = run(build(method, [a, b, stack], stacked=True), 1)
    projections = torch.stack([opt.projection(a), opt.projection(b), *opt.projection(stack)])
    assert len(projections.unique(dim=0)) == 4


def test_named_parameter_keeps_its_projection_in_a_partition_of_the_model():
    whole, part = make_model(), make_model()
    opt = run(slimstep.APOLLOMini(whole), 1)
    slimstep.param_groups(part)
    partition = run(slimstep.APOLLOMini([{"params": [part[2].weight]}]), 1)
    assert_identical(partition.projection(part[2].weight), opt.projection(whole[2].weight))
