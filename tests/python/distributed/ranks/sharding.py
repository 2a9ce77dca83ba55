"""`DTensor` parameters on three ranks, where shards are uneven and some are empty."""

import copy
import math

import pytest
import torch
import torch.distributed as dist
from common import (
    Net,
    all_reduces,
    assert_follows_one_process,
    assert_missing_shards_count_as_zeros,
    assert_same_changes,
    assert_same_on_all_ranks,
    assert_steps_and_reloads,
    batch,
    distributed,
    every_exact_method,
    loss_of,
    optimizer,
    own_part,
    run_sharded,
    sharded_and_plain,
    train,
    whole,
    with_fsdp,
    with_tensor_parallelism,
)
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.debug import CommDebugMode

from helpers import METHODS, assert_identical, noise, params_of, run, set_grads

MATRICES = [(40, 25), (17, 53), (2, 31), (31, 2)]


@pytest.fixture(scope="module")
def mesh():
    return init_device_mesh("cpu", (3,))


@every_exact_method
def test_fsdp2_follows_one_process(mesh, method):
    model = with_fsdp(Net(), mesh)
    train(model, optimizer(method, model), **own_part())
    assert_follows_one_process(model, method)


@every_exact_method
def test_tensor_parallelism_follows_one_process(mesh, method):
    model = with_tensor_parallelism(Net(inners=(45, 6)), mesh)
    train(model, optimizer(method, model))
    assert_follows_one_process(model, method, inners=(45, 6))


@pytest.mark.parametrize("method", [name for name in METHODS if name.endswith("8")])
def test_8_bit_state_matches_in_loss(mesh, method):
    def final_loss(model, **part):
        train(model, optimizer(method, model, min_8bit_size=0), 30, **part)
        inputs, targets = batch(0)
        return loss_of(model(inputs), targets).item()

    alone = final_loss(Net())
    assert final_loss(with_fsdp(Net(), mesh), **own_part()) == pytest.approx(alone, abs=0.01)
    assert alone < math.log(13) - 0.3


@every_exact_method
@pytest.mark.parametrize("placement", [Shard(0), Shard(1), Replicate()], ids=str)
def test_matrices(mesh, method, placement):
    assert_steps_and_reloads(method, MATRICES, mesh, [placement])


@every_exact_method
def test_convolutions_and_vectors(mesh, method):
    assert_steps_and_reloads(method, [(7, 3, 3, 3), (2, 6, 5), (19,), (1,)], mesh, [Shard(0)])
    assert_steps_and_reloads(method, [(7, 6, 2, 2)], mesh, [Shard(1)])


@pytest.mark.parametrize("method", ["slim", "mini", "sketch", "svd", "galore", "adafactor"])
@pytest.mark.parametrize("dim", [0, 1, 2])
def test_stacks_of_experts(mesh, method, dim):
    assert_steps_and_reloads(method, [(4, 22, 10), (2, 10, 22)], mesh, [Shard(dim)], stacked=True)


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("galore", {"proj_type": "full", "eps": 1e-1}),
        ("galore", {"svd_method": "randomized", "lazy_renewal": True, "basis_bits": 4}),
        ("random", {"proj_type": "reverse_std", "scale_front": True}),
        ("adafactor", {"scale_parameter": True, "lr": 0.5}),
        ("adafactor", {"scale_parameter": True, "lr": 0.5, "proj_type": "full"}),
    ],
)
def test_options(mesh, method, options, dim):
    if options.get("proj_type") == "full" and method == "adafactor":
        options = options | {"eps": (1e-2, 1e-3)}
    assert_steps_and_reloads(method, MATRICES, mesh, [Shard(dim)], **options)


@pytest.mark.filterwarnings("ignore:.*projects nothing")
@pytest.mark.parametrize("dim", [0, 1])
def test_adafactor_without_a_projection(mesh, dim):
    options = {"rank": None, "scale_parameter": True, "lr": 0.5}
    shapes = [*MATRICES, (4, 2, 3, 5), (200, 190)]
    assert_steps_and_reloads("adafactor", shapes, mesh, [Shard(dim)], **options)


@pytest.mark.parametrize("dim", [0, 1])
def test_stochastic_rounding_does_not_depend_on_the_cut(mesh, dim):
    sharded, plain, _ = sharded_and_plain("adamw", MATRICES, mesh, [Shard(dim)], torch.bfloat16)
    run_sharded(sharded, 5), run(plain, 5)
    assert_identical([whole(p) for p in params_of(sharded)], params_of(plain))


def test_all_ranks_have_one_basis_and_show_the_whole_projection(mesh):
    for method in ("galore", "random", "sketch"):
        sharded, plain, _ = sharded_and_plain(method, [(17, 53)], mesh, [Shard(0)])
        ours, theirs = (
            it.projection(*params_of(it)) for it in (run_sharded(sharded, 4), run(plain, 4))
        )
        assert_same_on_all_ranks(ours)
        torch.testing.assert_close(ours, theirs)


@pytest.mark.filterwarnings("ignore:.*non-finite")
@every_exact_method
@pytest.mark.parametrize("dim", [0, 1])
def test_a_non_finite_gradient_on_one_rank_is_skipped_on_all(mesh, method, dim):
    def spoil(step, gradient):
        if step in (2, 3, 6, 7, 8):  # 3 and 6 renew.
            gradient[0, 0] = math.inf if step % 2 else math.nan

    options = {"max_consecutive_skips": 3}
    sharded, plain, starts = sharded_and_plain(method, MATRICES, mesh, [Shard(dim)], **options)
    for opt in (sharded, plain):
        with pytest.raises(RuntimeError, match="3 steps in a row"):
            run_sharded(opt, 10, spoil=spoil)
    assert sharded.skipped_updates == plain.skipped_updates == 5 * len(MATRICES)
    assert_same_changes(sharded, plain, starts)


@pytest.mark.parametrize("dim", [0, 1])
def test_mini_sends_under_a_hundredth_of_the_gradients_bytes(mesh, dim):
    shapes = [(128, 128)] * 4 + [(344, 128)] * 2 + [(128, 344)]  # A layer of the small LLaMA.
    opt, _, starts = sharded_and_plain("mini", shapes, mesh, [Shard(dim)])
    with all_reduces() as sizes:
        run_sharded(opt, 1)
    assert 0 < sum(sizes) < 0.01 * sum(start.nbytes for start in starts)


def test_under_row_shards_slim_sends_only_its_columns_sums_once(mesh):
    opt, _, _ = sharded_and_plain("slim", [(344, 128)], mesh, [Shard(0)])
    run_sharded(opt, 1)
    with all_reduces() as sizes:
        run_sharded(opt, 2, 1)
    # Beside them go which gradients there are, and the flag of a skip.
    assert sizes == [2, 4 * 128, 4]


@pytest.mark.parametrize("dim", [0, 1])
def test_slims_shards_agree_on_zero_and_huge_gradients(mesh, dim):
    def spoil(step, gradient):
        gradient[1:] *= 0 if step < 3 else 1
        gradient *= {0: 0, 1: 0, 2: 1e8}.get(step, 1)

    sharded, plain, starts = sharded_and_plain("slim", MATRICES, mesh, [Shard(dim)])
    assert_same_changes(*(run_sharded(it, 16, spoil=spoil) for it in (sharded, plain)), starts)


@every_exact_method
def test_max_grad_norm_counts_each_element_once(mesh, method):
    placements = [[Shard(0)], [Shard(1)], [Replicate()], None]
    starts = [0.02 * noise(shape, seed) for seed, shape in enumerate(MATRICES + MATRICES[::-1])]
    params = [
        nn.Parameter(distributed(it.clone(), mesh, how) if how else it.clone())
        for it, how in zip(starts, placements * 2, strict=True)
    ]
    sharded = run_sharded(optimizer(method, [{"params": params}], max_grad_norm=80.0), 5)
    plain = optimizer(method, [{"params": [nn.Parameter(it.clone()) for it in starts]}])
    for step in range(5):
        set_grads(plain, step)
        norm = nn.utils.clip_grad_norm_(params_of(plain), 80.0)
        plain.step()
    assert sharded.grad_norm == pytest.approx(norm.item(), rel=1e-6)
    assert_same_on_all_ranks(sharded.grad_norm)
    assert_same_changes(sharded, plain, starts)


@every_exact_method
def test_the_number_of_collectives_does_not_grow_with_the_tensors(mesh, method):
    def collectives(copies):
        opt, _, _ = sharded_and_plain(method, MATRICES * copies, mesh, [Shard(0)])
        run_sharded(opt, 1)
        with CommDebugMode() as counter:
            opt.step()
        return counter.get_total_counts()

    assert 2 <= collectives(1) == collectives(10) <= 5


@every_exact_method
@pytest.mark.parametrize("dim", [0, 1])
def test_a_shard_without_a_gradient_counts_as_zeros(mesh, method, dim):
    assert_missing_shards_count_as_zeros(method, mesh, [Shard(dim)])


def test_a_partial_gradient_that_a_rank_lacks_raises_on_all(mesh):
    sharded, _, _ = sharded_and_plain("adamw", [(6, 9)], mesh, [Replicate()])
    if dist.get_rank() > 0:
        params_of(sharded)[0].grad = DTensor.from_local(torch.ones(6, 9), mesh, [Partial()])
    with pytest.raises(ValueError, match="only some ranks"):
        sharded.step()


def test_partial_and_transposed_gradients_are_taken_and_left_unchanged(mesh):
    sharded, plain, starts = sharded_and_plain("random", [(6, 9)], mesh, [Replicate()])
    part = noise((9, 6), 1).t()
    (p,), (q,) = params_of(sharded), params_of(plain)
    p.grad, q.grad = DTensor.from_local(part.clone(), mesh, [Partial()]), 3 * part
    sharded.step(), plain.step()
    assert_same_changes(sharded, plain, starts)
    assert_identical(p.grad.to_local(), part)


def test_a_copy_goes_on_alike_and_memory_is_counted_for_this_rank(mesh):
    sharded, plain, _ = sharded_and_plain("adamw8", [(96, 256)], mesh, [Shard(0)])
    twin = copy.deepcopy(run_sharded(sharded, 2))
    ours, twins = (whole(*params_of(run_sharded(it, 4, 2))) for it in (sharded, twin))
    assert_identical(ours, twins)
    assert 3 * sharded.memory_report().state_bytes == plain.memory_report().state_bytes


def test_an_optimizer_made_on_the_meta_device_follows_its_empty_shards_too(mesh):
    with torch.device("meta"):
        model = with_fsdp(Net(), mesh)
    opt = optimizer("mini", model)
    model.to_empty(device="cpu")
    set_model_state_dict(model, Net().state_dict(), options=StateDictOptions(full_state_dict=True))
    assert_follows_one_process(train(model, opt, **own_part()), "mini")


def test_what_cannot_work_is_refused_before_anything_changes(mesh):
    opt, _, starts = sharded_and_plain("mini", [(4, 4, 6), (4, 4, 6)], mesh, [Shard(2)])
    with pytest.raises(ValueError, match="sharded along dimension 2"):
        run_sharded(opt, 1)
    assert_identical([whole(p) for p in params_of(opt)], starts)
    partial = nn.Parameter(DTensor.from_local(torch.ones(4, 4), mesh, [Partial()]))
    with pytest.raises(ValueError, match="one block"):
        optimizer("adamw", [partial])
    opt = optimizer("adamw", [nn.Parameter(distributed(torch.ones(5, 4), mesh, [Shard(0)]))])
    other = run(optimizer("adamw", [nn.Parameter(torch.ones(7, 4))]), 1)
    with pytest.raises(ValueError, match="another shape"):
        opt.load_state_dict(other.state_dict())
    dist.barrier()
