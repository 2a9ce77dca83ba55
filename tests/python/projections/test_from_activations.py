"""GaLore's R from a layer's activations, beside R from its gradient."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import slimstep
from helpers import METHODS, change_error, make_model, noise, weights
from slimstep.cli.common import cpu_linear


def loss_of(model, batch, run=lambda model, x: model(x)):
    x = noise((3, 8, 24), batch).to(model[0].weight.device)
    return run(model, x).float().square().mean()


def started(model, method="galore", forms_gradients=False, **options):
    opt = METHODS[method](model, **{"lr": 1e-2, "weight_decay": 0.1} | options)
    opt.step_in_backward(2, hold_gradients=False)
    if forms_gradients:  # Whoever watches a gradient gets it.
        for p in model.parameters():
            p.register_hook(lambda _: None)
    return opt


def formed_gradients(model):
    """A list that gets each matrix whose gradient autograd has formed."""
    formed = []
    for p in model.parameters():
        if p.dim() == 2:
            node = torch.autograd.graph.get_gradient_edge(p).node
            node.register_prehook(lambda it, p=p: formed.extend([p] * (it[0] is not None)))
            vars(model).setdefault("nodes", []).append(node)
    return formed


def assert_as_with_gradients(make, tolerance=1e-3, run=lambda model, x: model(x), **options):
    """Returns how many gradients of matrices were formed in 7 windows, 3 of which renew."""
    model, twin = make(), make()
    opt, expected = started(model, **options), started(twin, forms_gradients=True, **options)
    start, formed = weights(opt), formed_gradients(model)
    for batch in range(14):
        loss_of(model, batch, run).backward()
        loss_of(twin, batch, run).backward()
    for ours, theirs, first in zip(weights(opt), weights(expected), start, strict=True):
        assert change_error(ours + 0, theirs + 0, first + 0) < tolerance
    return len(formed)


def with_conv1d():
    conv1d = pytest.importorskip("transformers.pytorch_utils").Conv1D
    torch.manual_seed(0)
    return nn.Sequential(conv1d(40, 24), nn.Tanh(), conv1d(16, 40))


@pytest.mark.parametrize("method", ["galore", "galore8", "adafactor"])
@pytest.mark.parametrize("proj_type", ["std", "reverse_std"])
def test_gives_the_same_weights_and_forms_a_gradient_only_to_renew(device, method, proj_type):
    count = assert_as_with_gradients(lambda: make_model(device), method=method, proj_type=proj_type)
    assert count == 2 * 3


@pytest.mark.parametrize(
    "options", [{"proj_type": "full", "eps": 1e-3}, {"basis_bits": 4}, {"rank": 100}], ids=str
)
def test_other_bases(options):
    assert assert_as_with_gradients(make_model, **options) == 2 * 3


def test_conv1d():
    assert assert_as_with_gradients(with_conv1d) == 2 * 3


@pytest.mark.parametrize("make", [make_model, with_conv1d])
def test_int8_weights(make):
    # A rounding that falls the other way moves a weight by a whole level.
    assert assert_as_with_gradients(lambda: slimstep.quantize_weights(make()), 0.05) == 2 * 3


@pytest.mark.parametrize("make", [make_model, with_conv1d])
def test_the_16_bit_layers_of_train(monkeypatch, make):
    def tiled():
        model = make().bfloat16()
        cpu_linear.speed_up(model, torch.bfloat16, torch.device("cpu"))
        return model

    monkeypatch.setattr(cpu_linear, "has_native_cpu_products", lambda _: False)
    options = {"update_proj_gap": 100, "run": lambda model, x: model(x.bfloat16())}
    assert assert_as_with_gradients(tiled, 0.05, **options) == 2


def test_vmap_goes_the_ordinary_way():
    assert assert_as_with_gradients(make_model, run=lambda it, x: torch.vmap(it)(x)) == 2 * 14


def test_autocast(device):
    def run(model, x):
        with torch.autocast(device.type, torch.bfloat16):
            return model(x)

    options = {"update_proj_gap": 100, "run": run}
    assert assert_as_with_gradients(lambda: make_model(device), 0.02, **options) == 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    def run(model, x):
        x.requires_grad_()
        for layer in model:
            x = checkpoint(layer, x, use_reentrant=reentrant)
        return x

    assert assert_as_with_gradients(make_model, run=run) == 2 * 3


def test_a_layer_that_runs_twice_or_whose_output_is_changed_in_place():
    def run(model, x):
        return model[2](model[0](x).relu_() + model[0](x.flip(1)))

    assert assert_as_with_gradients(make_model, run=run) == 2 * 3


def test_a_weight_that_is_also_used_outside_its_layer():
    def run(model, x):
        return model(x) + (x @ model[0].weight.t())[..., :16]

    assert assert_as_with_gradients(make_model, run=run) == 14 + 3


def test_a_layer_with_a_forward_of_its_own_goes_the_ordinary_way():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    def make():
        model = make_model()
        model[0].__class__ = Doubled
        return model

    assert assert_as_with_gradients(make) == 14 + 3


def test_a_forward_hook_that_changes_the_output_is_differentiated():
    def make():
        model = make_model()
        model[0].register_forward_hook(lambda layer, inputs, output: output.sin())
        return model

    assert assert_as_with_gradients(make) == 2 * 3


def test_backward_takes_about_half_the_arithmetic():
    def flops(forms_gradients):
        model = nn.Sequential(nn.Linear(24, 400), nn.Linear(400, 400), nn.Linear(400, 400))
        opt = started(model, forms_gradients=forms_gradients)
        for batch in range(2):
            loss_of(model, batch).backward()
        loss = loss_of(model, 2)
        with FlopCounterMode(display=False) as counter:
            loss.backward()
        assert opt.state[model[0].weight]["step"] == 1
        return counter.get_total_flops()

    assert 0.4 < flops(False) / flops(True) < 0.55


@pytest.mark.parametrize("how", ["grad", "create_graph", "stale", "removed"])
def test_what_needs_the_whole_gradient_raises(how):
    model = make_model()
    opt = METHODS["galore"](model)
    handle = opt.step_in_backward(hold_gradients=False)
    loss_of(model, 0).backward()
    loss = loss_of(model, 1)
    with pytest.raises(RuntimeError, match="hold_gradients|out of date|removed|inplace"):
        if how == "grad":
            torch.autograd.grad(loss, model[0].weight)
        elif how == "create_graph":
            torch.autograd.grad(loss, model[0].bias, create_graph=True)
        else:
            handle.remove() if how == "removed" else loss_of(model, 2).backward()
            loss.backward()


def test_a_gradient_of_the_input_alone_steps_nothing():
    model = make_model()
    opt = started(model)
    for batch in range(2):
        loss_of(model, batch).backward()
    x = noise((8, 24), 0).requires_grad_()
    for _ in range(2):
        (gradient,) = torch.autograd.grad(model(x).sum(), x)
    (expected,) = torch.autograd.grad(copy.deepcopy(model)(x).sum(), x)
    torch.testing.assert_close(gradient, expected)
    assert opt.state[model[0].weight]["step"] == 1


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
def test_a_copy_of_the_model_gets_ordinary_gradients(copied):
    model = make_model()
    opt = started(model)
    for batch in range(2):
        loss_of(model, batch).backward()
    twin = copied(model)
    loss_of(twin, 2).backward()
    assert twin[0].weight.grad.any() and opt.state[model[0].weight]["step"] == 1
