"""What a forward and a backward pass hold at each moment, found by running them without memory."""

import copy
import itertools
import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from slimstep._torch_compat import FakeTensorMode
from slimstep.cli.common import loss
from slimstep.cli.common.models import checkpointing_method
from slimstep.cli.plan.identical_layers import Shortcut
from slimstep.cli.plan.logits import LossMemory
from slimstep.cli.plan.recorder import Moment, Recorder

_FUSED_ATTENTION = "slimstep-plan"


@dataclass(frozen=True)
class Timeline:
    moments: list[Moment]
    # The moment to which the loss adds its logits. None if they are among the moments already.
    loss_at: int | None
    loss: LossMemory
    # False if the model could not be traced, and a formula stands in.
    traced: bool = True


def timeline(model: Any, seq_len: int, checkpointed: bool, on_cpu: bool = False) -> Timeline:
    """`model` is a causal language model of transformers on the meta device. It is not changed."""
    try:
        return _trace(model, seq_len, checkpointed, on_cpu)
    except Exception:  # Mostly control flow that reads values, but a model may raise anything.
        moments = _by_formula(model, seq_len, checkpointed)
        return Timeline(moments, 0, LossMemory.of(model, by_torch=False), traced=False)


def _trace(outline: Any, seq_len: int, checkpointed: bool, on_cpu: bool) -> Timeline:
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    with mode:
        fakes = {
            id(tensor): _fake(tensor)
            for tensor in itertools.chain(outline.parameters(), outline.buffers())
        }
    model = copy.deepcopy(outline, dict(fakes)).train()
    _fuse_attention(model, on_cpu)
    if checkpointed:
        getattr(model, checkpointing_method())({"use_reentrant": False})
    batch = _telltale_batch(model, seq_len)
    recorder = Recorder(list(fakes.values()), batch)
    for name, param in model.named_parameters():
        if param.requires_grad:
            param.register_post_accumulate_grad_hook(partial(recorder.complete, name))
    shortcut = Shortcut(model, recorder)
    loss_at, by_torch = None, False

    def without_logits(logits: loss.Logits, *_: Any) -> Tensor:
        nonlocal loss_at, by_torch
        stand_in: Tensor = _Loss.apply(logits.hidden, *logits.head.parameters())
        loss_at, by_torch = len(recorder.moments) - 1, logits.suits_torch
        return stand_in

    with mode, recorder, torch.enable_grad():
        tokens = torch.zeros(batch, seq_len, dtype=torch.long)
        with loss.returning_loss(model, tokens, loss_of=without_logits):
            torch.autograd.backward(model(input_ids=tokens))
    return Timeline(shortcut.all_moments(), loss_at, LossMemory.of(outline, by_torch))


class _Loss(torch.autograd.Function):
    """Keeps what the loss keeps, and gives gradients of the same sizes."""

    @staticmethod
    def forward(context: Any, *inputs: Tensor) -> Tensor:
        context.save_for_backward(*inputs)
        return inputs[0].new_zeros(())

    @staticmethod
    def backward(context: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        wanted = zip(context.saved_tensors, context.needs_input_grad, strict=True)
        return tuple(torch.empty_like(it) if is_wanted else None for it, is_wanted in wanted)


def _telltale_batch(model: Any, seq_len: int) -> int:
    """A number with no factor in common with any other size, so that one trace shows which tensors
    grow with the batch. It is small, since some models cut a large tensor into many pieces."""
    sizes = {math.factorial(10), seq_len - 1, seq_len, seq_len + 1}
    sizes |= {param.numel() for param in model.parameters()}
    sizes |= {v for v in vars(model.config.get_text_config()).values() if isinstance(v, int)}
    product = math.prod(sizes - {0})
    return next(batch for batch in itertools.count(2) if math.gcd(batch, product) == 1)


def _fake(tensor: Tensor) -> Tensor:
    fake = torch.empty(tensor.shape, dtype=tensor.dtype)
    return nn.Parameter(fake, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else fake


def _fuse_attention(model: Any, on_cpu: bool) -> None:
    """While it is traced, transformers builds a mask that a real run does without. It builds none
    for an attention of another name."""
    from transformers import AttentionInterface
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    def attention(*args: Any, **kwargs: Any) -> Any:
        # A GPU's kernel drops out without storing the scores. The CPU's, which is traced, cannot.
        if not on_cpu:
            kwargs["dropout"] = 0.0
        return sdpa_attention_forward(*args, **kwargs)

    if model.config._attn_implementation == "sdpa" and model._can_set_attn_implementation():
        AttentionInterface.register(_FUSED_ATTENTION, attention)
        model.config._attn_implementation = _FUSED_ATTENTION


def _by_formula(model: Any, seq_len: int, checkpointed: bool) -> list[Moment]:
    """The activations of a LLaMA as wide and as deep, freed evenly as the gradients appear."""
    config = model.config.get_text_config()
    hidden = model.get_input_embeddings().weight.shape[1]
    layers, width = getattr(config, "num_hidden_layers", 1), model.dtype.itemsize
    # Ten vectors in attention and the norms, four in a feed-forward 2.7 times as wide, and the
    # norms' inputs in fp32.
    layer = hidden * (19 * width + 8)
    held = seq_len * (layers * hidden * width + layer if checkpointed else layers * layer)
    params = [(name, param) for name, param in model.named_parameters() if param.requires_grad]
    return [Moment(0, held)] + [
        Moment(param.nbytes, held * (index + 1) // len(params), name)
        for index, (name, param) in reversed(list(enumerate(params)))
    ]
