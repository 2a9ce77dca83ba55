"""GaLoreAdamW and GaLoreAdafactor against the fp64 reference and the published packages."""

import pytest
import torch
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import slimstep
from helpers import (
    assert_follows,
    assert_identical,
    build,
    change_error,
    error_against,
    make_model,
    make_params,
    resumed,
    run,
    set_grads,
    snapshot,
    weights,
)
from slimstep import _reference as reference

SIDES = ["std", "reverse_std", "left", "right"]
RULES = {
    "GaLoreAdamW": reference.GaLore,
    "GaLoreAdafactor": reference.GaLoreAdafactor,
}
ADAFACTOR_SETTINGS = {
    "defaults": {},
    "momentum": {"beta1": 0.9, "weight_decay": 2.0, "decay_rate": -0.5},
    "fixed-lr": {"lr": 0.05, "relative_step": False, "scale_parameter": False, "weight_decay": 2.0},
    "clipped": {"lr": 0.5, "relative_step": False, "clip_threshold": 0.5},
    "warm-up": {"warmup_init": True, "eps": (1e-2, 1e3)},
}

every_class = pytest.mark.parametrize("name", RULES)
every_matrix = pytest.mark.parametrize("shape", [(40, 24), (24, 40), (32, 32)], ids=str)
every_adafactor_setting = pytest.mark.parametrize(
    "options", ADAFACTOR_SETTINGS.values(), ids=ADAFACTOR_SETTINGS
)


def galore_error(name, shape, device, rank=5, dtype=torch.float32, steps=20, **options):
    (p,) = make_params([shape], device, dtype)
    # Either keeps the step well above the rounding of fp32 weights.
    options = ({"lr": 1e-2} if name == "GaLoreAdamW" else {"scale": 4.0}) | options
    if options.get("proj_type") == "full":
        # A renewing step's R is diagonal, and a small eps magnifies the noise off the diagonal.
        options["eps"] = 1e-2 if name == "GaLoreAdamW" else (1e-4, 1e-3)
    opt = getattr(slimstep, name)([{"params": [p]}], rank=rank, update_proj_gap=6, **options)
    return error_against(RULES[name](p, **options), opt, steps)


@every_class
@pytest.mark.parametrize("proj_type", [*SIDES, "full"])
@pytest.mark.parametrize(
    ("shape", "stacked"),
    [
        ((96, 32), False),
        ((32, 96), False),
        ((48, 48), False),
        ((67, 131), False),
        ((12, 5, 3, 3), False),
        ((3, 33, 18), True),
        ((4, 18, 33), True),
    ],
    ids=str,
)
def test_every_shape_and_side_follows_the_reference(device, name, shape, stacked, proj_type):
    assert galore_error(name, shape, device, proj_type=proj_type, stacked=stacked) < 1e-4


@every_class
@pytest.mark.parametrize("rank", [1, 16, 1000])
def test_any_rank_follows_the_reference(device, name, rank):
    assert galore_error(name, (259, 37), device, rank) < 1e-4


@pytest.mark.parametrize(
    "options",
    [{"scale": 2.0, "weight_decay": 2.0}, {"correct_bias": False}, {"betas": (0.5, 0.9), "eps": 1}],
    ids=lambda options: "-".join(options),
)
def test_adamw_options_follow_the_reference(device, options):
    assert galore_error("GaLoreAdamW", (37, 22), device, **options) < 1e-4


@every_adafactor_setting
@pytest.mark.parametrize("shape", [(37, 22), (22, 37), (3, 20, 9)], ids=str)
def test_adafactor_options_follow_the_reference(device, shape, options):
    stacked = len(shape) == 3
    assert galore_error("GaLoreAdafactor", shape, device, stacked=stacked, **options) < 1e-4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize("proj_type", ["left", "right", "full"])
def test_16_bit_weights_of_many_tiles_follow_the_reference(device, dtype, proj_type):
    options = {"dtype": dtype, "steps": 3, "lr": 0.1, "scale": 1.0, "proj_type": proj_type}
    assert galore_error("GaLoreAdamW", (1031, 259), device, 64, **options) < 0.05


def projected_groups(shape, proj_type):
    matrix, vector = make_params([shape, (19,)])
    projection = {"rank": 4, "scale": 0.5, "update_proj_gap": 10, "proj_type": proj_type}
    return [{"params": [vector]}, {"params": [matrix], **projection}]


@every_matrix
@pytest.mark.parametrize("proj_type", [*SIDES, "full"])
def test_adamw_follows_galore_torch_up_to_a_renewal(shape, proj_type):
    galore_torch = pytest.importorskip("galore_torch")
    options = {"lr": 1e-2, "weight_decay": 0.5, "no_deprecation_warning": True}
    options["eps"] = 1e-3 if proj_type == "full" else 1e-6
    ours = slimstep.GaLoreAdamW(projected_groups(shape, proj_type), svd_method="exact", **options)
    theirs = galore_torch.GaLoreAdamW(projected_groups(shape, proj_type), **options)
    assert_follows(ours, theirs, 10, 5e-3)


@every_matrix
@every_adafactor_setting
@pytest.mark.parametrize("proj_type", SIDES)
def test_adafactor_follows_galore_torch_up_to_a_renewal(shape, proj_type, options):
    galore_torch = pytest.importorskip("galore_torch")
    groups = projected_groups(shape, proj_type)
    ours = slimstep.GaLoreAdafactor(groups, svd_method="exact", **options)
    theirs = galore_torch.GaLoreAdafactor(projected_groups(shape, proj_type), **options)
    assert_follows(ours, theirs, 10, 5e-3)


@every_adafactor_setting
@pytest.mark.filterwarnings("ignore:.*saves no memory")
def test_unprojected_adafactor_follows_transformers(device, options):
    optimization = pytest.importorskip("transformers.optimization")
    shapes = [(37,), (21, 13), (13, 300), (3, 20, 9), (6, 4, 3, 5)]
    groups = [{"params": make_params(shapes, device), "rank": None}]
    theirs = optimization.Adafactor(make_params(shapes, device), **options)
    assert_follows(slimstep.GaLoreAdafactor(groups, **options), theirs, 20, 1e-4)


@every_matrix
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("GaLoreAdamW", {"lr": 1e-2, "eps": 1e-2, "weight_decay": 2.0}),
        *(("GaLoreAdafactor", options) for options in ADAFACTOR_SETTINGS.values()),
    ],
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_reference_is_galore_torchs(shape, name, options):
    galore_torch = pytest.importorskip("galore_torch")
    group = projected_groups(shape, "std")[1]
    (p,) = group["params"]
    start = p.detach().clone()
    peer, model = (
        getattr(galore_torch, name)([group], **options),
        RULES[name](p, scale=0.5, **options),
    )
    for step in range(10):
        set_grads(peer, step)
        if step == 0:
            basis = reference.svd_basis(p.grad, 4, reference.side(*shape))
        model.step(p.grad, basis)
        peer.step()
    assert change_error(p, model.weight, start) < 1e-4


@every_adafactor_setting
def test_reference_adafactor_without_a_projection_is_transformers(options):
    optimization = pytest.importorskip("transformers.optimization")
    (p,) = make_params([(21, 13)], dtype=torch.float64)
    start = p.detach().clone()
    peer = optimization.Adafactor([p], **options)
    model = reference.GaLoreAdafactor(p, scale=1.0, **options)
    for step in range(10):
        run(peer, step + 1, start=step)
        model.step(p.grad, torch.eye(13))
    assert change_error(p, model.weight, start) < 1e-5


@pytest.mark.parametrize("method", ["galore", "galore8", "adafactor"])
def test_both_bases_of_a_full_projection_resume_with_the_same_bits(device, method):
    opt = run(build(method, make_params(device=device), proj_type="full"), 2)
    left, right = opt.projection(opt.param_groups[0]["params"][0])
    assert (left.shape, right.shape) == ((40, 4), (24, 4))
    restart = resumed(opt, method, proj_type="full")
    assert_identical(snapshot(run(restart, 6, start=2)), snapshot(run(opt, 6, start=2)))


def test_adafactor_without_an_lr_survives_distributed_checkpoints_fake_step(device):
    model = make_model(device)
    opt = slimstep.GaLoreAdafactor(model, rank=4, weight_decay=0.1)
    start = weights(opt)
    get_optimizer_state_dict(model, opt)
    assert_identical(weights(opt), start)
    assert opt.param_groups[0]["lr"] is None
