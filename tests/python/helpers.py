"""What the tests share: the optimizers under test, repeatable data, and comparisons."""

import copy
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from torch import nn

import slimstep

# A row here puts a method through every test marked `every_method`. With a gap of 3, the
# projection is renewed before steps 1, 4, 7, ...
METHODS = {
    "slim": slimstep.Slim,
    "adamw": slimstep.AdamW,
    "mini": partial(slimstep.APOLLOMini, update_proj_gap=3),
    "random": partial(slimstep.APOLLOAdamW, rank=4, update_proj_gap=3, proj="random"),
    "sketch": partial(slimstep.APOLLOAdamW, rank=4, update_proj_gap=3, proj="sketch"),
    "svd": partial(slimstep.APOLLOAdamW, rank=4, update_proj_gap=3, proj="svd"),
    "adamw8": slimstep.AdamW8bit,
    "scs": slimstep.SCSAdamW,
    "scs8": partial(slimstep.SCSAdamW, state_bits=8),
    "sketch8": partial(
        slimstep.APOLLOAdamW, rank=4, update_proj_gap=3, proj="sketch", state_bits=8
    ),
    "galore": partial(slimstep.GaLoreAdamW, rank=4, update_proj_gap=3, scale=1.0),
    "galore8": partial(slimstep.GaLoreAdamW8bit, rank=4, update_proj_gap=3, scale=1.0),
    "adafactor": partial(
        slimstep.GaLoreAdafactor,
        rank=4,
        update_proj_gap=3,
        scale=1.0,
        beta1=0.5,
        relative_step=False,
        scale_parameter=False,
    ),
}
PROJECTED = [name for name in METHODS if not name.startswith(("slim", "adamw", "scs"))]
SHAPES = [(40, 24), (17, 53), (6, 3, 3, 3), (19,)]  # tall, wide, a convolution, a vector

every_method = pytest.mark.parametrize("method", METHODS)
every_projected_method = pytest.mark.parametrize("method", PROJECTED)
every_dtype = pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float16], ids=["fp32", "bf16", "fp16"]
)


def build(method, params, **options):
    return METHODS[method]([{"params": list(params)}], **{"lr": 1e-2, **options})


def noise(shape, seed):
    """Standard normal values that leave torch's global generator alone."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def make_params(shapes=SHAPES, device="cpu", dtype=torch.float32):
    """The same small weights at every call."""
    weights = [0.02 * noise(shape, seed) for seed, shape in enumerate(shapes)]
    return [nn.Parameter(weight.to(device, dtype)) for weight in weights]


def make_model(device="cpu", dtype=torch.float32):
    """The same two-layer network at every call."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(24, 40), nn.Tanh(), nn.Linear(40, 16)).to(device, dtype)


def int8_layer(shape, device="cpu", dtype=torch.float32):
    """The same quantized layer at every call."""
    layer = nn.Linear(shape[1], shape[0], bias=False)
    (layer.weight,) = make_params([shape], device, dtype)
    return slimstep.quantize_weights(layer)


def tiny_llama():
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=88,
        num_hidden_layers=2,
        num_attention_heads=4,
        tie_word_embeddings=False,
    )
    return transformers.LlamaForCausalLM(config)


def params_of(opt):
    return [p for group in opt.param_groups for p in group["params"]]


def set_grads(opt, step):
    """New gradients that depend on the step alone. Their size varies, so the limiter has work."""
    for index, p in enumerate(params_of(opt)):
        p.grad = ((1 + step % 3) * noise(p.shape, 1000 * (step + 1) + index)).to(p)


def run(opt, steps, start=0):
    """Takes the steps from `start` up to `steps`, and returns the optimizer."""
    for step in range(start, steps):
        set_grads(opt, step)
        opt.step()
    return opt


def weights(opt):
    return [p.detach().clone() for p in params_of(opt)]


def snapshot(opt):
    """A copy of the weights and the state."""
    return {"weights": weights(opt), "state": copy.deepcopy(opt.state_dict()["state"])}


def state_tensors(opt):
    return [v for state in opt.state.values() for v in state.values() if torch.is_tensor(v)]


def saved_and_loaded(value):
    """`value` after `torch.save`, and `torch.load` with its default arguments."""
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file)


def resumed(opt, method, **options):
    """A new optimizer over new parameters, restored from a checkpoint of `opt`."""
    checkpoint = saved_and_loaded({"weights": weights(opt), "optimizer": opt.state_dict()})
    fresh = build(method, map(nn.Parameter, checkpoint["weights"]), **options)
    fresh.load_state_dict(checkpoint["optimizer"])
    return fresh


def assert_identical(actual, expected):
    """Equal types and values throughout a nest of tensors and numbers."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def relative_error(actual, expected):
    actual, expected = (x.detach().to("cpu", torch.float64) for x in (actual, expected))
    return ((actual - expected).norm() / expected.norm()).item()


def change_error(actual, expected, start):
    """The relative error of a weight's change since `start`, which the weight itself would hide."""
    actual, expected, start = (x.to("cpu", torch.float64) for x in (actual, expected, start))
    return relative_error(actual - start, expected - start)


def error_against(model, opt, steps=20, before_step=lambda step: None):
    """Steps a one-parameter optimizer beside a reference model, and returns `change_error`."""
    (p,) = params_of(opt)
    start = p.detach().clone()
    for step in range(steps):
        set_grads(opt, step)
        before_step(step)
        opt.step()
        if hasattr(model, "proj_type"):
            model.step(p.grad, opt.projection(p))
        else:
            model.step(p.grad)
    return change_error(p, model.weight, start)


def assert_follows(opt, peer, steps, tolerance):
    """Two optimizers over equal weights make the same change to each."""
    start = weights(opt)
    run(opt, steps)
    run(peer, steps)
    for ours, theirs, first in zip(weights(opt), weights(peer), start, strict=True):
        assert change_error(ours, theirs, first) < tolerance, f"shape {tuple(first.shape)}"


def allocated_peak(action):
    """The most that torch's CPU allocator has out, of what it hands out during `action`."""
    cpu = torch.profiler.ProfilerActivity.CPU
    with torch.profiler.profile(activities=[cpu], profile_memory=True) as profile:
        action()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return int(torch.tensor([event.nbytes() for event in events]).cumsum(0).max())


@contextmanager
def user_warnings() -> Iterator[list[str]]:
    """Yields a list that holds, once the block ends, the text of each `UserWarning` in it."""
    messages: list[str] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages += [str(w.message) for w in caught if issubclass(w.category, UserWarning)]
