"""`Trainer` shards only on accelerators, so these are its calls under FSDP2, in its order."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from common import shard, weights_of
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh

import slimstep
from helpers import assert_identical, change_error, saved_and_loaded, tiny_llama

TOKENS = torch.randint(64, (8, 4, 12), generator=torch.Generator().manual_seed(0))


def prepared(args, sharded=True):
    torch.manual_seed(0)
    model = tiny_llama()
    factory, keywords = slimstep.hf.optimizer_cls_and_kwargs(args)
    opt = factory()(model, **keywords)
    opt.load_state_dict(opt.state_dict())
    if sharded:
        names = {p: name for name, p in model.named_parameters()}
        shard(*model.model.layers, model, mesh=init_device_mesh("cpu", (2,)))
        for group in opt.param_groups:
            group["params"] = [model.get_parameter(names[p]) for p in group["params"]]
    return model, opt, transformers.get_linear_schedule_with_warmup(opt, 3, len(TOKENS))


def train(run, steps, sharded=True):
    model, opt, schedule = run
    for tokens in TOKENS[steps]:
        tokens = tokens.chunk(2)[dist.get_rank()] if sharded else tokens
        model(input_ids=tokens, labels=tokens).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        opt.step()
        schedule.step()
        model.zero_grad()
    return torch.cat([it.flatten() for it in weights_of(model).values()])


@pytest.mark.parametrize("optim", ["apollo_adamw", "galore_adamw_8bit", "galore_adafactor"])
@pytest.mark.parametrize("whole", [False, True], ids=["sharded", "full"])
def test_trains_as_one_process_does_and_resumes_with_the_same_bits(optim, whole, folder):
    args = transformers.TrainingArguments(
        folder,
        optim=optim,
        optim_args="rank=4, update_proj_gap=3, min_8bit_size=0",
        learning_rate=1e-2,
        use_cpu=True,
    )
    run, resumed = prepared(args), prepared(args)
    start = train(run, slice(0))
    train(run, slice(4))
    options = StateDictOptions(full_state_dict=whole)
    state = get_optimizer_state_dict(*run[:2], options=options)
    if whole:
        state = saved_and_loaded(state)
    else:
        dcp.save(state, checkpoint_id=folder)
        state = get_optimizer_state_dict(*resumed[:2])
        dcp.load(state, checkpoint_id=folder)
    resumed[0].load_state_dict(run[0].state_dict())
    set_optimizer_state_dict(*resumed[:2], state, options=options)
    resumed[2].load_state_dict(run[2].state_dict())
    unbroken = train(run, slice(4, None))
    assert_identical(train(resumed, slice(4, None)), unbroken)
    alone = train(prepared(args, sharded=False), slice(None), sharded=False)
    assert change_error(unbroken, alone, start) < (0.05 if "8bit" in optim else 2e-3)
