"""Models with int8 weights: converting, running, saving and exporting them."""

import copy
import pickle

import pytest
import torch
from torch import nn

import slimstep
from helpers import (
    assert_identical,
    every_dtype,
    int8_layer,
    make_model,
    noise,
    relative_error,
    saved_and_loaded,
    tiny_llama,
)
from slimstep._int8 import Int8Weight, restore

pytestmark = pytest.mark.usefixtures("late_flags")
TOKENS = torch.arange(24).view(2, 12)


def int8_names(model):
    return [name for name, p in model.named_parameters() if isinstance(p, Int8Weight)]


@every_dtype
def test_a_weight_reports_its_float_form_and_holds_a_byte_an_element(device, dtype):
    model = nn.Linear(600, 20).to(device, dtype)
    weight, values = model.weight, model.weight.detach().float()
    assert slimstep.quantize_weights(model) is model and model.weight is weight
    assert isinstance(weight, nn.Parameter) and weight.requires_grad
    assert (weight.shape, weight.dtype) == ((20, 600), dtype)
    assert weight.codes.nbytes + weight.ranges.nbytes == 20 * (600 + 3 * 8)
    half_level = (values.max() - values.min()) / 510
    assert (weight.float() - values).abs().max() <= half_level * 1.001
    assert slimstep.dequantize_weights(model) is model and model.weight is weight
    assert type(weight) is nn.Parameter and weight.dtype == dtype


@pytest.mark.parametrize("row", [[0.0] * 300, [0.3] * 300, [-2.0, -1.0] * 150, [1e-38, 0] * 150])
def test_constant_zero_and_one_sided_groups_survive(device, row):
    layer = nn.Linear(300, 2).to(device)
    with torch.no_grad():
        layer.weight.copy_(torch.tensor(row))
    decoded = slimstep.quantize_weights(layer).weight[0].cpu() + 0
    torch.testing.assert_close(decoded, torch.tensor(row), rtol=1e-6, atol=1e-30)


def test_embeddings_the_head_and_frozenness_stay_as_they_are():
    model = tiny_llama()
    model.model.layers[0].requires_grad_(False)
    names = int8_names(slimstep.quantize_weights(slimstep.quantize_weights(model)))
    assert len(names) == 14 and all("proj" in name for name in names)
    assert not model.model.layers[0].mlp.up_proj.weight.requires_grad


@pytest.mark.parametrize(
    "spoil", [lambda it: it.double(), lambda it: it.weight.data.fill_(torch.inf)]
)
def test_a_weight_that_cannot_be_quantized_is_named_and_nothing_changes(spoil):
    model = make_model()
    spoil(model[0])
    with pytest.raises(ValueError, match=r"'0\.weight'"):
        slimstep.quantize_weights(model)
    assert not int8_names(model)


def test_a_model_without_linear_layers_is_refused():
    with pytest.raises(ValueError, match="no linear layers"):
        slimstep.quantize_weights(nn.Conv2d(3, 3, 3))


@every_dtype
@pytest.mark.parametrize("sizes", [(300,), (5, 300), (2, 3, 300), (0, 300)], ids=str)
def test_forward_and_backward_are_those_of_the_decoded_weights(device, dtype, sizes):
    layer = slimstep.quantize_weights(nn.Linear(300, 530).to(device, dtype))
    twin = slimstep.dequantize_weights(copy.deepcopy(layer).float())
    results = []
    for it in (layer, twin):
        x = noise(sizes, 0).to(dtype).to(it.bias).requires_grad_()
        y = it(x).mul_(2)
        y.backward(noise(y.shape, 1).to(dtype).to(y))
        results.append([y, x.grad, it.weight.grad, it.bias.grad])
    assert type(layer.weight.grad) is torch.Tensor
    for ours, expected in zip(*results, strict=True):
        assert (ours.dtype, ours.shape) == (dtype, expected.shape)
        tolerance = 1e-5 if dtype == torch.float32 else 1e-2
        assert not expected.any() or relative_error(ours, expected) < tolerance


@pytest.mark.parametrize(
    ("use", "autocast"),
    [
        (nn.functional.linear, False),
        (nn.functional.linear, True),
        (lambda x, w: x @ w.t(), False),
        (lambda x, w: torch.einsum("bi,oi->bo", x, w), False),
    ],
)
def test_only_the_int8_form_is_saved_for_backward(device, use, autocast):
    weight = int8_layer((64, 300), device).weight
    x = noise((2, 300), 0).to(device).requires_grad_()
    saved = []
    with (
        torch.autograd.graph.saved_tensors_hooks(lambda it: saved.append(it) or it, lambda it: it),
        torch.autocast(device.type, torch.bfloat16, autocast),
    ):
        y = use(x, weight)
    assert y.dtype == (torch.bfloat16 if autocast else torch.float32)
    floats = [it for it in saved if type(it) is torch.Tensor and it.is_floating_point()]
    assert max(it.numel() for it in floats) < weight.numel()
    y.sum().backward()
    assert relative_error(x.grad[0], weight.sum(0)) < 1e-2
    assert relative_error(weight.grad[0], x.sum(0)) < 1e-2


def test_gpt2s_transposed_layers_train():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=64, n_embd=32, n_layer=1, n_head=2)
    model = slimstep.quantize_weights(transformers.GPT2LMHeadModel(config))
    assert len(int8_names(model)) == 4
    opt = slimstep.QAPOLLOAdamW(model, lr=1e-2, rank=4)
    opt.step_in_backward()
    before = {name: model.get_parameter(name) + 0 for name in int8_names(model)}
    for _ in range(20):
        (loss := model(TOKENS, labels=TOKENS).loss).backward()
    assert loss < 2 and all(model.get_parameter(name).ne(it).any() for name, it in before.items())


def test_a_compiled_model_gives_the_same_gradients():
    model = slimstep.quantize_weights(make_model())
    x = noise((4, 24), 0)
    expected = torch.autograd.grad(model(x).sum(), list(model.parameters()))
    compiled = torch.compile(model, backend="aot_eager")
    torch.testing.assert_close(
        torch.autograd.grad(compiled(x).sum(), list(model.parameters())), expected
    )


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))], ids=["copy", "pickle"]
)
def test_a_copy_is_whole_and_its_own(duplicate):
    layer = int8_layer((8, 40))
    twin = duplicate(layer)
    assert isinstance(twin.weight, nn.Parameter) and twin.weight.requires_grad
    assert twin.weight.codes.equal(layer.weight.codes)
    nn.init.zeros_(twin.weight)
    assert layer.weight.any() and not twin.weight.any()


def test_changing_the_float_type_keeps_the_codes():
    layer = int8_layer((8, 40))
    codes = layer.weight.codes.clone()
    assert layer.bfloat16().weight.dtype == torch.bfloat16 and layer.weight.codes.equal(codes)


def test_a_type_that_it_cannot_take_raises_and_leaves_the_weight():
    layer = int8_layer((8, 40))
    with pytest.raises(RuntimeError, match="dequantize_weights"):
        layer.double()
    assert layer.weight.equal(int8_layer((8, 40)).weight)


def test_a_model_from_the_meta_device_loads_a_float_checkpoint():
    floats = tiny_llama()
    with torch.device("meta"):
        model = tiny_llama()
    slimstep.quantize_weights(model).to_empty(device="cpu")
    model.tie_weights()
    model.initialize_weights()
    model.load_state_dict(floats.state_dict())
    assert_identical(model(TOKENS).logits, slimstep.quantize_weights(floats)(TOKENS).logits)


def test_a_dequantized_model_has_nothing_of_slimstep_in_it():
    model = slimstep.dequantize_weights(slimstep.quantize_weights(make_model()))
    assert b"slimstep" not in pickle.dumps(model)


def test_int8_and_float_state_dicts_load_into_either_kind_of_model():
    floats = saved_and_loaded(make_model().state_dict())
    quantized = slimstep.quantize_weights(make_model())
    codes = saved_and_loaded(quantized.state_dict())
    for state, assign in ((floats, False), (floats, True), (codes, False), (codes, True)):
        model = slimstep.quantize_weights(make_model("meta")).to_empty(device="cpu")
        model[0].weight.grad = torch.ones(40, 24)
        model.load_state_dict(state, assign=assign)
        assert_identical(model[0].weight.codes, quantized[0].weight.codes)
        assert_identical(model[0].weight.ranges, quantized[0].weight.ranges)
    model = make_model()
    model.load_state_dict(codes)
    assert_identical(model[0].weight, slimstep.dequantize_weights(quantized)[0].weight)


def test_damaged_or_newer_stored_weights_are_refused():
    weight = int8_layer((8, 300)).weight
    with pytest.raises(ValueError, match="damaged"):
        restore(1, weight.codes, weight.ranges[:4], torch.float32, False, False)
    with pytest.raises(ValueError, match="newer"):
        restore(3, weight.codes, weight.ranges, torch.float32, False, False, "more")


@pytest.mark.parametrize("before", [copy.deepcopy, slimstep.dequantize_weights])
def test_an_export_opens_in_transformers_as_plain_floats(tmp_path, before):
    model = slimstep.quantize_weights(tiny_llama())
    expected = model(TOKENS).logits.detach()
    before(model).save_pretrained(tmp_path)
    assert all(path.is_file() for path in tmp_path.iterdir())
    opened = type(model).from_pretrained(tmp_path)
    assert b"slimstep" not in (tmp_path / "model.safetensors").read_bytes()
    torch.testing.assert_close(opened(TOKENS).logits, expected)


def test_weights_that_a_graph_holds_are_replaced_with_a_warning():
    model = make_model()
    graph = model(noise((4, 24), 0).requires_grad_())
    with pytest.warns(UserWarning, match="make the optimizer anew"):
        slimstep.quantize_weights(model)
    assert len(int8_names(model)) == 2 and graph.requires_grad


def test_sharding_raises(one_rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    mesh = init_device_mesh("cpu", (1,))
    with pytest.raises(RuntimeError, match="sharded"):
        fully_shard(int8_layer((8, 40)), mesh=mesh)
    with pytest.raises(RuntimeError, match="sharded"):
        parallelize_module(int8_layer((8, 40)), mesh, ColwiseParallel())
    with pytest.raises(ValueError, match="sharded"):
        slimstep.quantize_weights(fully_shard(make_model(), mesh=mesh))


@pytest.mark.parametrize("by_loading", [False, True])
def test_an_average_follows_changes_below_one_level(by_loading):
    model = slimstep.quantize_weights(nn.Linear(256, 256, bias=False))
    ema = torch.optim.swa_utils.get_ema_avg_fn(0.999)
    average = torch.optim.swa_utils.AveragedModel(model, avg_fn=ema)
    average.update_parameters(model)
    start = model.weight.detach() + 0
    with torch.no_grad():
        model.weight.copy_(start.flip(1))
    for _ in range(100):
        if by_loading:
            mean = ema(average.module.weight.detach(), model.weight.detach(), None)
            average.module.load_state_dict({"weight": mean})
        else:
            average.update_parameters(model)
    moved, way = average.module.weight - start, model.weight - start
    assert ((moved * way).sum() / way.square().sum()).item() == pytest.approx(1 - 0.999**100, 0.05)


def test_an_average_that_is_written_in_place_says_what_works():
    model = slimstep.quantize_weights(nn.Linear(16, 16, bias=False))
    ema = torch.optim.swa_utils.get_ema_multi_avg_fn(0.5)
    average = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=ema)
    average.update_parameters(model)
    with pytest.raises(RuntimeError, match=r"EMA.*dequantize_weights\(copy\).float"):
        average.update_parameters(model)
    start = slimstep.dequantize_weights(average).module.weight.detach().clone()
    with torch.no_grad():
        model.weight.zero_()
    average.update_parameters(model)
    torch.testing.assert_close(average.module.weight, start / 2)


def test_a_model_that_was_moved_to_where_it_is_still_loads():
    model, other = (slimstep.quantize_weights(nn.Linear(16, 16)) for _ in range(2))
    model.to("cpu").load_state_dict(other.state_dict())
    assert_identical(model.weight + 0, other.weight + 0)
