"""Cuts a model down to one rank's part: its pipeline stage, then its slices of each weight."""

import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleInput,
    RowwiseParallel,
    parallelize_module,
)

from slimstep.cli.common import ranks
from slimstep.cli.common.layout import RankLayout


class Stage(nn.Module):
    """Maps tokens or hidden states to hidden states or logits.

    It adopts the LLaMA's own modules, so its parameters have the whole model's names.
    """

    def __init__(self, llama: Any, index: int, count: int) -> None:
        super().__init__()
        self.model = body = llama.model
        self.lm_head = llama.lm_head if index == count - 1 else nn.Identity()
        each = len(body.layers) // count
        for position in range(len(body.layers)):
            if position // each != index:
                body.layers[position] = _OtherStagesLayer()
        if index > 0:
            body.embed_tokens = nn.Identity()
        if index < count - 1:
            body.norm = nn.Identity()

    def forward(self, inputs: Tensor) -> Any:
        hidden = self.model(inputs_embeds=self.model.embed_tokens(inputs), use_cache=False)
        return self.lm_head(hidden.last_hidden_state)


class _OtherStagesLayer(nn.Module):
    def forward(self, hidden_states: Tensor, **_: Any) -> Tensor:
        return hidden_states


def device_mesh(layout: RankLayout, device: torch.device) -> DeviceMesh:
    # Neighbouring ranks share a machine, and tensor parallelism needs the fastest links.
    names = ("pp", "dp", "fsdp", "tp")
    sizes = tuple(getattr(layout, name) for name in names)
    with ranks.greetings_on_stderr():
        return init_device_mesh(device.type, sizes, mesh_dim_names=names)


def own_part(model: Any, layout: RankLayout, mesh: DeviceMesh) -> Any:
    """Uses `model` up."""
    config, block_names = model.config, set(model._no_split_modules or ())
    if layout.pp > 1:
        model = Stage(model, mesh.get_local_rank("pp"), layout.pp)
    blocks = [module for module in model.modules() if type(module).__name__ in block_names]
    if layout.tp > 1:
        _split_layers(model, blocks, config, mesh["tp"])
    if layout.data_ranks > 1:
        # The loop changes no output in place, which is what this warns of.
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view tensor")
        # DDP takes no DTensors. With --fsdp 1 this only replicates, as DDP would.
        data_mesh = mesh["dp", "fsdp"] if layout.dp > 1 else mesh["fsdp"]
        for module in [*reversed(blocks), model]:
            sharded = fully_shard(module, mesh=data_mesh)
            # Asked for an average, torch 2.8's gloo returns the sum.
            sharded.set_force_sum_reduction_for_comms(mesh.device_type == "cpu")
    return model


def _split_layers(llama: Any, layers: list[nn.Module], config: Any, mesh: DeviceMesh) -> None:
    whole = Replicate()
    for layer in layers:
        # Layers that read one input share it, so that backward sums its gradient once.
        plan: dict[str, ParallelStyle] = {
            "self_attn": PrepareModuleInput(
                input_kwarg_layouts={"hidden_states": whole},
                desired_input_kwarg_layouts={"hidden_states": whole},
            ),
            "mlp": PrepareModuleInput(input_layouts=whole, desired_input_layouts=whole),
            **{f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"},
            **{f"mlp.{name}_proj": ColwiseParallel() for name in ("gate", "up")},
            "self_attn.o_proj": RowwiseParallel(),
            "mlp.down_proj": RowwiseParallel(),
        }
        parallelize_module(layer, mesh, plan, src_data_rank=None)
    if config.tie_word_embeddings or config.vocab_size % mesh.size():
        return
    for end in (llama.model.embed_tokens, llama.lm_head):
        if not isinstance(end, nn.Identity):
            parallelize_module(end, mesh, ColwiseParallel(output_layouts=whole), src_data_rank=None)


@torch.no_grad()
def fill(model: nn.Module, whole_tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Copies this rank's slice of each tensor that it has a part of. Nothing is sent."""
    own = dict(model.named_parameters()) | dict(model.named_buffers())
    for name, whole in whole_tensors:
        target = own.get(name)
        if target is None:
            continue
        if target.shape != whole.shape:
            raise ValueError(f"{name} is {list(whole.shape)}, and must be {list(target.shape)}")
        if isinstance(target, DTensor):
            mesh, placements = target.device_mesh, target.placements
            whole = distribute_tensor(whole, mesh, placements, src_data_rank=None)
        target.copy_(whole)
