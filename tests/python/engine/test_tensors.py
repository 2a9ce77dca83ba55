"""Awkward tensors work, and unsupported ones are refused before anything changes."""

import pytest
import torch
from torch import nn

import slimstep
from helpers import (
    SHAPES,
    assert_identical,
    build,
    change_error,
    every_dtype,
    every_method,
    make_model,
    make_params,
    noise,
    params_of,
    run,
    set_grads,
    snapshot,
    weights,
)


def transposed(tensor):
    return tensor.mT.contiguous().mT


def every_other_element(tensor):
    return torch.stack([tensor, tensor], dim=-1)[..., 0]


def channels_last(tensor):
    return tensor.contiguous(memory_format=torch.channels_last)


@every_method
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("strided", ["weight", "grad", "both"])
@pytest.mark.parametrize(
    ("shape", "restride"),
    [((37, 22), transposed), ((22, 37), every_other_element), ((9, 5, 3, 3), channels_last)],
)
def test_strides_do_not_change_the_result(device, method, dtype, strided, shape, restride):
    (plain,) = make_params([shape], device, dtype)
    weight = plain.detach().clone()
    p = nn.Parameter(weight if strided == "grad" else restride(weight))
    strides, address = p.stride(), p.data_ptr()
    opt = build(method, [p])
    for step in range(4):
        set_grads(opt, step)
        p.grad = p.grad.contiguous() if strided == "weight" else restride(p.grad)
        opt.step()
    assert_identical(weights(opt), weights(run(build(method, [plain]), 4)))
    assert (p.stride(), p.data_ptr()) == (strides, address)


@every_method
def test_broadcast_gradient_works(device, method):
    def stepped(prepare):
        (p,) = make_params([(37, 22)], device)
        p.grad = prepare(noise((1, 22), 1).to(device).expand(37, 22))
        opt = build(method, [p])
        opt.step()
        return weights(opt)

    assert_identical(stepped(lambda grad: grad), stepped(torch.Tensor.contiguous))


@every_method
@every_dtype
@pytest.mark.parametrize("offset", [1, 3])
def test_unaligned_views_work_and_their_neighbours_are_untouched(device, method, dtype, offset):
    (plain,) = make_params([(37, 23)], device, dtype)
    start = plain.detach().clone()

    def inside_a_buffer(tensor):
        buffer = torch.full((offset + tensor.numel() + 64,), 7.0).to(tensor)
        return buffer, buffer[offset:-64].view_as(tensor).copy_(tensor)

    buffer, view = inside_a_buffer(start)
    p = nn.Parameter(view)
    opt = build(method, [p])
    for step in range(4):
        set_grads(opt, step)
        _, p.grad = inside_a_buffer(p.grad)
        opt.step()
    run(build(method, [plain]), 4)
    # A matrix product may round otherwise at another alignment.
    assert change_error(p, plain, start) < (1e-4 if dtype == torch.float32 else 2e-2)
    assert (buffer[:offset] == 7).all() and (buffer[-64:] == 7).all()


@every_method
@every_dtype
def test_tiny_and_empty_tensors_work(device, method, dtype):
    shapes = [(0,), (0, 5), (5, 0), (), (1,), (1, 1), (1, 9), (9, 1), (2, 3)]
    opt = build(method, make_params(shapes, device, dtype))
    start = weights(opt)
    for p, before in zip(params_of(run(opt, 4)), start, strict=True):
        assert p.isfinite().all()
        assert p.numel() == 0 or not torch.equal(p, before)
    opt.load_state_dict(opt.state_dict())
    assert opt.skipped_updates == 0


@every_method
def test_parameter_without_a_gradient_is_left_alone(device, method):
    active, idle = make_params([(40, 24), (40, 24)], device)
    start = idle.detach().clone()
    opt = build(method, [active, idle], weight_decay=0.5)
    opt.step()
    assert not opt.state
    set_grads(opt, 0)
    idle.grad = None
    opt.step()
    assert torch.equal(idle, start)
    assert idle not in opt.state
    run(opt, 2, start=1)
    assert (opt.state[active]["step"], opt.state[idle]["step"]) == (2, 1)


@every_method
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def test_fp32_gradients_work_for_16_bit_weights(device, method, dtype):
    (p,) = make_params([(67, 35)], device, dtype)
    start = p.detach().clone()
    wide = nn.Parameter(start.float())
    opt, wide_opt = build(method, [p], state_bits=32), build(method, [wide], state_bits=32)
    for step in range(3):
        wide.grad = 1e6 * noise(p.shape, step).to(device)  # beyond the range of fp16
        p.grad = torch.zeros_like(p)
        p.grad.data = wide.grad.clone()
        opt.step()
        wide_opt.step()
    assert p.dtype == dtype
    assert change_error(p, wide, start) < 0.2


@every_method
def test_mixed_types_and_devices_do_not_affect_each_other(device, method):
    kinds = [
        (device, torch.bfloat16),
        ("cpu", torch.float32),
        (device, torch.float16),
        (device, torch.float32),
    ]
    mixed = [make_params(SHAPES, *kind)[index] for index, kind in enumerate(kinds)]
    run(build(method, mixed), 4)
    for index, kind in enumerate(kinds):
        uniform = run(build(method, make_params(SHAPES, *kind)), 4)
        assert_identical(mixed[index].data, weights(uniform)[index])


@every_method
@every_dtype
def test_step_leaves_the_gradients_unchanged(device, method, dtype):
    params = make_params(SHAPES, device, dtype)
    opt = build(method, params)
    set_grads(opt, 0)
    grads = [p.grad.clone() for p in params]
    opt.step()
    opt.step()
    assert_identical([p.grad for p in params], grads)


def unsupported(kind):
    special = {"fp64": torch.float64, "complex": torch.complex64, "meta": "meta"}
    p = nn.Parameter(torch.ones(8, 6).to(special.get(kind, "cpu")))
    p.grad = torch.ones_like(p)
    if kind == "sparse-grad":
        p.grad = p.grad.to_sparse()
    elif kind == "sparse-weight":
        p = nn.Parameter(p.detach().to_sparse())
        p.grad = p.detach().clone()
    elif kind == "fp64-grad":
        p.grad.data = p.grad.double()
    elif kind == "grad-shape":
        p.grad.data = torch.ones(6, 8)
    elif kind == "grad-device":
        if not torch.cuda.is_available():
            pytest.skip("needs a second device")
        p.grad.data = p.grad.cuda()
    return p


@pytest.mark.parametrize("method", ["adamw", "random"])
@pytest.mark.parametrize(
    "kind",
    [
        "fp64",
        "complex",
        "meta",
        "sparse-grad",
        "sparse-weight",
        "fp64-grad",
        "grad-shape",
        "grad-device",
    ],
)
def test_unsupported_tensor_is_named_before_any_parameter_changes(method, kind):
    good = make_params(SHAPES[:3])
    opt = run(build(method, good), 1)
    before = snapshot(opt)
    opt.add_param_group({"params": [unsupported(kind)]})
    with pytest.raises(ValueError, match="parameter 3"):
        opt.step()
    opt.param_groups.pop()
    assert_identical(snapshot(opt), before)


@pytest.mark.parametrize("source", ["module", "named_parameters"])
def test_error_uses_the_parameters_name_when_it_has_one(source):
    model = make_model()
    model[2].weight.data = model[2].weight.data.double()
    opt = slimstep.AdamW(model if source == "module" else model.named_parameters())
    with pytest.raises(ValueError, match=r"2\.weight"):
        run(opt, 1)
    assert not opt.state


@every_method
def test_weight_resized_after_its_state_was_made_is_refused(method):
    params = make_params()
    opt = run(build(method, params), 1)
    params[1].data = torch.zeros(170, 530)
    with pytest.raises(ValueError, match="parameter 1"):
        run(opt, 2, start=1)
