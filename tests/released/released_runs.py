"""The runs behind the stored checkpoints. They use documented names only, and must not change."""

from functools import partial

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parametrizations

import slimstep

SAVED_STEPS, ALL_STEPS = range(3), range(6)
LATER_STEPS = ALL_STEPS[3:]

# With a gap of 2, the projection is renewed both before and after the checkpoint.
_PROJECTED = {"rank": 4, "update_proj_gap": 2}
_METHODS = {
    "adamw": slimstep.AdamW,
    "scs": slimstep.SCSAdamW,
    "mini": partial(slimstep.APOLLOMini, update_proj_gap=2),
    "random": partial(slimstep.APOLLOAdamW, **_PROJECTED),
    "sketch": partial(slimstep.APOLLOAdamW, proj="sketch", **_PROJECTED),
    "svd": partial(slimstep.APOLLOAdamW, proj="svd", **_PROJECTED),
    "galore": partial(slimstep.GaLoreAdamW, scale=1.0, **_PROJECTED),
    "adafactor": partial(
        slimstep.GaLoreAdafactor,
        beta1=0.5,
        relative_step=False,
        scale_parameter=False,
        **_PROJECTED,
    ),
}


def noise(shape, seed):
    """Uniform, since normal values differ in their last bits between processors."""
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed)) * 2 - 1


def _filled(model):
    with torch.no_grad():
        for seed, param in enumerate(model.parameters()):
            param.copy_(0.05 * noise(param.shape, seed))
    return model


def network():
    """A parameter of each role. Only its gradients are used, so it has no forward."""
    model = nn.Module()
    model.embedding = nn.Embedding(7, 12)
    model.up, model.down = nn.Linear(12, 27), nn.Linear(27, 12, bias=False)
    model.convolution = nn.Conv1d(3, 6, 3, bias=False)
    model.experts = nn.Parameter(torch.empty(2, 9, 8))
    model.head = nn.Linear(12, 7, bias=False)
    return _filled(model)


def int8_network():
    """With a row of more than one group."""
    return slimstep.quantize_weights(_filled(nn.Sequential(nn.Linear(300, 6), nn.Linear(6, 20))))


def outlier_network():
    model = _filled(nn.Sequential(nn.Linear(300, 6), nn.Linear(6, 20)))
    model[0].weight.data[:, 7] = 2.0
    return slimstep.quantize_weights(model)


def start_with_outliers():
    model = outlier_network()
    return model, slimstep.AdamW(model, lr=1e-2, weight_decay=0.1)


def start_slim():
    model = network()
    return model, slimstep.Slim(model, lr=1e-2, weight_decay=0.1)


def unusual_network():
    """Layers whose roles are hard to tell."""
    model = nn.Module()
    model.recurrent = nn.GRU(6, 5)
    model.normed = parametrizations.weight_norm(nn.Linear(8, 9))
    model.bare = nn.Parameter(torch.empty(9, 8))
    model.hidden = nn.Linear(8, 8)
    model.fc = nn.Linear(8, 5)
    return _filled(model)


def _in_backward(model, **options):
    opt = slimstep.GaLoreAdamW(model, **_PROJECTED, **options)
    opt.step_in_backward(approx_max_grad_norm=1.0)
    return opt


#: Each has a function that makes the model, and one that makes its optimizer.
OPTIMIZERS = {
    f"{name}-{bits}": (network, partial(method, state_bits=bits))
    for name, method in _METHODS.items()
    for bits in (32, 16, 8)
} | {
    "adamw8bit": (network, slimstep.AdamW8bit),
    "galore-full": (network, partial(_METHODS["galore"], proj_type="full", eps=0.1)),
    "galore8bit": (network, partial(slimstep.GaLoreAdamW8bit, **_PROJECTED)),
    "adafactor-relative": (network, lambda it, lr, **more: slimstep.GaLoreAdafactor(it, **more)),
    "in-backward": (network, _in_backward),
    "bf16-weights": (lambda: network().bfloat16(), _METHODS["galore"]),
    "fp16-weights": (lambda: network().half(), _METHODS["mini"]),
    "int8-adamw8bit": (int8_network, slimstep.AdamW8bit),
    "int8-qapollo": (int8_network, partial(slimstep.QAPOLLOAdamW, **_PROJECTED)),
    "int8-qgalore": (int8_network, partial(slimstep.QGaLoreAdamW8bit, **_PROJECTED)),
    "unusual-mini": (unusual_network, _METHODS["mini"]),
    "unusual-adamw8bit": (unusual_network, slimstep.AdamW8bit),
}
DISTRIBUTED = ["adamw8bit", "galore8bit", "mini-32"]


def start(name):
    make_model, make_optimizer = OPTIMIZERS[name]
    model = make_model()
    return model, make_optimizer(model, lr=1e-2, weight_decay=0.1, min_8bit_size=0)


def take_steps(model, opt, steps):
    for step in steps:
        terms = [
            (param * noise(param.shape, 1000 * (step + 1) + index).to(param)).sum()
            for index, param in enumerate(model.parameters())
        ]
        # Late gradients are smaller, so that what the state remembers counts for much.
        (sum(terms) * (3, 2, 4, 1, 0.5, 1)[step]).backward()
        opt.step()
        opt.zero_grad()


def weights(model):
    return torch.cat([param.detach().float().flatten() for param in model.parameters()])


def _regression():
    return _filled(nn.Sequential(nn.Linear(12, 27), nn.Tanh(), nn.Linear(27, 12)))


def _loss(model, seed):
    inputs = noise((8, 12), seed)
    return (model(inputs) - inputs.flip(1)).square().mean()


def start_radius(**options):
    """Needs a process group. The checkpoint holds a residual, which step 5 delivers."""
    model = DistributedDataParallel(_regression())
    opt = slimstep.AdamW(model, lr=1e-2)
    return (
        model,
        opt,
        slimstep.distributed.Radius(model, opt, 0.4, start_step=1, interval=3, **options),
    )


def take_radius_steps(model, opt, steps):
    for step in steps:
        _loss(model, step).backward()
        opt.step()
        opt.zero_grad()


def start_scaled_radius():
    scaler = torch.amp.GradScaler("cpu", init_scale=64.0, growth_interval=2)
    return *start_radius(scaler=scaler), scaler


def take_scaled_steps(model, opt, radius, scaler, steps):
    for step in steps:
        scaler.scale(_loss(model, step)).backward()
        scaler.step(opt)
        scaler.update()
        opt.zero_grad()


#: The formats that 0.2.0 added: how to start each run, and how to take its steps.
SINCE_0_2 = {
    "int8-outliers": (start_with_outliers, take_steps),
    "scaled-radius": (start_scaled_radius, take_scaled_steps),
    "slim": (start_slim, take_steps),
}


def start_sampler():
    model = _regression()
    return model, slimstep.AdamW(model, lr=1e-2), slimstep.AdaptiveSampler(model, theta=0.5)


def take_sampled_steps(model, opt, sampler, steps):
    counts = []
    for step in steps:
        counts.append(sampler.next_count())
        for index in range(counts[-1]):
            (_loss(model, 100 * step + index) / counts[-1]).backward()
            sampler.observe()
        opt.step()
        opt.zero_grad()
    return counts


#: The number of ranks and the flags of `slimstep train`. `source` is a tiny pretrained LLaMA.
TRAIN_RUNS = {
    "preset-int8": (1, "--int8-weights"),
    "one-process": (1, "--model source --lr 0.01 --optimizer galore --rank 4 --adaptive-batch"),
    "fsdp": (2, "--model source --lr 0.01 --optimizer apollo --fsdp 2"),
    "fsdp-8bit": (2, "--model source --lr 0.01 --optimizer adamw-8bit --fsdp 2"),
    "radius": (2, "--model source --lr 0.01 --optimizer adamw --radius --radius-interval 4"),
}


def train_weights(run):
    """Those in a run's folder. Of a preset, which is large, every 61st."""
    if (run / "config.json").exists():
        from safetensors.torch import load_file

        tensors, stride = load_file(run / "model.safetensors"), 1
    else:
        tensors, stride = torch.load(run / "checkpoint.pt")["model"], 61
    return torch.cat([tensors[name].float().flatten() for name in sorted(tensors)])[
        ::stride
    ].clone()
