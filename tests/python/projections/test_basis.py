"""The SVD basis that GaLore and APOLLO share: its quality, signs, fallbacks and storage."""

import math

import pytest
import torch

from helpers import (
    assert_identical,
    build,
    error_against,
    make_params,
    noise,
    relative_error,
    resumed,
    run,
    snapshot,
)
from slimstep import _reference as reference

both_users = pytest.mark.parametrize("method", ["galore", "svd"])
every_solver = pytest.mark.parametrize("svd_method", ["exact", "randomized", "auto"])


def basis_after(opt, grad):
    (p,) = opt.param_groups[0]["params"]
    p.grad = grad.to(p)
    opt.step()
    return opt.projection(p).cpu().double()


def with_spectrum(shape, values, seed=0):
    left, right = (torch.linalg.qr(noise((size, len(values)), seed + size)).Q for size in shape)
    return left * values @ right.T


def energy_share(grad, basis, which="right"):
    """The energy that the basis keeps, over what the best basis of its rank keeps."""
    best = reference.svd_basis(grad, basis.shape[1], which)
    grad = grad.double() if which == "right" else grad.double().T
    return ((grad @ basis).square().sum() / (grad @ best).square().sum()).item()


def assert_orthonormal(basis):
    assert relative_error(basis.T @ basis, torch.eye(basis.shape[1])) < 1e-3


@every_solver
@pytest.mark.parametrize("which", ["left", "right"])
@pytest.mark.parametrize("shape", [(384, 256), (256, 384)], ids=str)
@pytest.mark.parametrize("rank", [1, 16, 64])
def test_basis_keeps_nearly_all_the_energy_that_it_could(device, svd_method, which, shape, rank):
    grad = with_spectrum(shape, 1 / torch.arange(1.0, 257))
    options = {"rank": rank, "proj_type": which, "svd_method": svd_method}
    basis = basis_after(build("galore", make_params([shape], device), **options), grad)
    assert_orthonormal(basis)
    assert energy_share(grad, basis, which) > (0.9999 if svd_method == "exact" else 0.995)


@every_solver
@pytest.mark.parametrize(
    "values",
    [[1e12, 5e11, 1e11, 1e10, 1e9], [1e-20, 5e-21, 1e-21, 1e-22], [1.0], [1.0, 1e-3, 1e-6, 1e-9]],
    ids=["huge", "tiny", "rank-one", "steep"],
)
@pytest.mark.parametrize("which", ["left", "right"])
def test_awkward_spectra_give_an_orthonormal_basis(device, svd_method, values, which):
    grad = with_spectrum((96, 64), torch.tensor(values))
    opt = build("galore", make_params([grad.shape], device), svd_method=svd_method, proj_type=which)
    basis = basis_after(opt, grad)
    assert_orthonormal(basis)
    assert energy_share(grad, basis, which) > 0.999


@both_users
@every_solver
def test_new_vectors_point_the_way_of_those_they_replace(device, method, svd_method):
    opt = build(method, make_params([(96, 64)], device), update_proj_gap=1, svd_method=svd_method)
    old = basis_after(opt, noise((96, 64), 0))
    for seed in range(1, 10):
        new = basis_after(opt, noise((96, 64), seed))
        assert not torch.equal(new, old)
        assert ((new * old).sum(dim=0) > -1e-6).all()
        old = new


@both_users
@pytest.mark.parametrize("fill", [0.0, math.nan, math.inf])
@pytest.mark.parametrize("good_steps", [0, 3], ids=["first", "later"])
@pytest.mark.filterwarnings("ignore:.*non-finite")
def test_useless_gradient_puts_the_renewal_off_by_a_step(device, method, fill, good_steps):
    (p,) = make_params([(40, 24)], device)
    opt = run(build(method, [p], svd_method="exact"), good_steps)
    old = opt.projection(p).cpu().double() if good_steps else None

    kept = basis_after(opt, torch.full(p.shape, fill))
    assert_orthonormal(kept)
    assert old is None or torch.equal(kept, old)

    grad = noise(p.shape, 7)
    renewed = basis_after(opt, grad)
    assert energy_share(grad, renewed) > 0.9999
    assert torch.equal(basis_after(opt, noise(p.shape, 8)), renewed)


@both_users
def test_idle_expert_keeps_its_basis_while_the_others_renew(device, method):
    opt = build(method, make_params([(2, 40, 24)], device), stacked=True, svd_method="exact")
    for seed in range(3):
        old = basis_after(opt, noise((2, 40, 24), seed))
    grad = noise((2, 40, 24), 3)
    grad[0] = 0
    new = basis_after(opt, grad)
    assert torch.equal(new[0], old[0])
    assert energy_share(grad[1], new[1]) > 0.9999


@both_users
def test_put_off_renewal_survives_a_checkpoint(device, method):
    opt = run(build(method, make_params([(40, 24)], device)), 3)
    basis_after(opt, torch.zeros(40, 24))
    restart = resumed(opt, method)
    assert_identical(snapshot(run(restart, 8, start=4)), snapshot(run(opt, 8, start=4)))


@both_users
@pytest.mark.parametrize(
    ("dtype", "basis_bits", "stored_bits", "tolerance"),
    [
        (torch.float32, None, 32, 1e-6),
        (torch.bfloat16, None, 16, 1e-2),
        (torch.bfloat16, 32, 32, 1e-6),
        (torch.float32, 16, 16, 1e-2),
        (torch.float32, 4, 4, 0.2),
    ],
    ids=str,
)
def test_basis_bits_set_size_and_precision(
    device, method, dtype, basis_bits, stored_bits, tolerance
):
    def stored(bits):
        opt = build(method, make_params([(200, 131)], device, dtype), rank=33, basis_bits=bits)
        return basis_after(opt, noise((200, 131), 0)), opt.memory_report().state_bytes

    (exact, exact_bytes), (basis, state_bytes) = stored(32), stored(basis_bits)
    assert relative_error(basis, exact) < tolerance
    saved_bits = 8 * (exact_bytes - state_bytes) / exact.numel()
    assert saved_bits == pytest.approx(32 - stored_bits, abs=0.5)


@pytest.mark.parametrize("basis_bits", [16, 4])
def test_step_uses_the_basis_as_it_is_stored(device, basis_bits):
    (p,) = make_params([(67, 131)], device)
    opt = build("galore", [p], basis_bits=basis_bits, scale=0.25, eps=1e-3)
    assert error_against(reference.GaLore(p, lr=1e-2, eps=1e-3), opt) < 1e-4


@pytest.mark.parametrize(("saved", "wanted"), [(32, 4), (4, 32), (16, 32), (4, 4)])
def test_loading_converts_the_basis_to_the_constructors_bits(device, saved, wanted):
    opt = run(build("galore", make_params([(200, 131)], device), basis_bits=saved), 2)
    restart = resumed(opt, "galore", basis_bits=wanted)
    before, after = (o.projection(o.param_groups[0]["params"][0]) for o in (opt, restart))
    assert relative_error(after, before) <= (0.2 if wanted < saved else 0)
    fresh = build("galore", make_params([(200, 131)]), basis_bits=wanted)
    assert restart.memory_report().state_bytes == fresh.memory_report().state_bytes


def steady_gradient(step):
    signal = with_spectrum((96, 64), torch.tensor([16.0, 8.0, 4.0, 2.0]))
    return signal + 0.01 * noise((96, 64), step)


def renewing_steps(opt, gradient, steps):
    bases = [basis_after(opt, gradient(step)) for step in range(steps)]
    return [1] + [t + 1 for t in range(1, steps) if not torch.equal(bases[t], bases[t - 1])]


@both_users
def test_lazy_renewal_doubles_the_gap_of_a_steady_basis(device, method):
    opt = build(method, make_params([(96, 64)], device), update_proj_gap=2, lazy_renewal=True)
    gaps = torch.tensor(renewing_steps(opt, steady_gradient, 60)).diff()
    assert gaps[:4].tolist() == [2, 2, 2, 2]
    assert gaps[-1] >= 8
    assert set((gaps[1:] / gaps[:-1]).tolist()) == {1, 2}
    assert opt.param_groups[0]["update_proj_gap"] == 2


@pytest.mark.parametrize(
    ("lazy", "gradient"),
    [(True, lambda step: noise((96, 64), step)), (False, steady_gradient)],
    ids=["moving-basis", "not-lazy"],
)
def test_gap_stays_otherwise(device, lazy, gradient):
    opt = build("galore", make_params([(96, 64)], device), update_proj_gap=2, lazy_renewal=lazy)
    assert renewing_steps(opt, gradient, 30) == list(range(1, 31, 2))


@pytest.mark.parametrize("stop", [7, 16])
def test_lazy_randomized_4_bit_basis_resumes_with_the_same_bits(device, stop):
    options = {"lazy_renewal": True, "basis_bits": 4, "svd_method": "randomized"}
    opt = build("galore", make_params([(96, 64)], device), update_proj_gap=2, **options)
    renewing_steps(opt, steady_gradient, stop)
    restart = resumed(opt, "galore", **options)
    for each in (opt, restart):
        renewing_steps(each, steady_gradient, 20)
    assert_identical(snapshot(restart), snapshot(opt))
