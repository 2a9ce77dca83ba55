"""Parameters whose roles are hard to tell, and checkpoints from when they were told otherwise."""

from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.utils import parametrizations

import slimstep
from helpers import assert_identical, run, saved_and_loaded, tiny_llama, user_warnings
from slimstep._optim.grouping import groups_by_role


def roles(model, *targets):
    groups = slimstep.param_groups(model, *targets)
    role_of = {p: group["name"] for group in groups for p in group["params"]}
    return {name: role_of[p] for name, p in model.named_parameters()}


def with_role(role, model, *targets):
    return {name for name, found in roles(model, *targets).items() if found == role}


def stack(**layers):
    return nn.ModuleDict({"body": nn.Linear(8, 8), **layers})


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNNCell])
def test_recurrent_layers_are_matrices(kind):
    model = kind(6, 8)
    assert with_role("matrices", model) == {n for n, p in model.named_parameters() if p.dim() == 2}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "wrap", [parametrizations.weight_norm, parametrizations.spectral_norm, nn.utils.weight_norm]
)
def test_a_normed_layer_has_one_matrix_and_a_normed_head_has_none(wrap):
    model = nn.ModuleDict({"a": wrap(nn.Conv1d(4, 8, 3)), "head": wrap(nn.Linear(8, 4))})
    sizes = {
        role: [model.get_parameter(name).shape for name in with_role(role, model)]
        for role in ("matrices", "embeddings")
    }
    assert sizes == {"matrices": [(8, 4, 3)], "embeddings": [(4, 8)]}


@pytest.mark.parametrize(
    ("name", "shape", "role"),
    [
        ("mixing", (8, 6), "matrices"),
        ("w_transposed", (8, 6), "matrices"),
        ("A_log", (8, 6), "embeddings"),
        ("per_head", (4, 8, 6), "matrices"),
        ("pos_embed", (50, 8), "embeddings"),
        ("offsets", (1, 50, 8), "embeddings"),
        ("relative_position_bias_table", (49, 4), "embeddings"),
        ("cls", (1, 1, 8), "vectors"),
        ("down_proj_bias", (4, 8), "vectors"),
    ],
)
def test_a_bare_parameter(name, shape, role):
    model = nn.Module()
    model.register_parameter(name, nn.Parameter(torch.zeros(shape)))
    assert roles(model) == {name: role}


@pytest.mark.parametrize(
    ("model", "heads"),
    [
        (stack(fc=nn.Linear(8, 3)), {"fc.weight"}),
        (stack(head=stack(fc=nn.Linear(8, 3))), {"head.fc.weight"}),
        (
            stack(classifier=nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 3))),
            {"classifier.1.weight"},
        ),
        (stack(classifier=nn.Sequential(nn.Conv2d(8, 3, 1))), {"classifier.0.weight"}),
        (stack(fc=nn.Linear(8, 8), last=nn.Linear(8, 8)), set()),
        (stack(blocks=nn.Sequential(stack(fc=nn.Linear(8, 8)))), set()),
        (nn.ModuleDict({"fc": nn.Linear(8, 3)}), set()),
    ],
    ids=["resnet", "convnext", "vgg", "squeezenet", "fc-inside", "fc-in-a-block", "fc-alone"],
)
def test_a_classifier_is_a_head(model, heads):
    assert with_role("embeddings", model) == heads


def test_a_table_is_known_inside_a_container_or_an_adapter():
    peft = pytest.importorskip("peft")
    model = stack(pos_embed=nn.ParameterList([torch.zeros(5, 8)]))
    assert with_role("embeddings", model) == {"pos_embed.0"}
    for how in ({"target_modules": ["embed_tokens"]}, {"trainable_token_indices": [1, 2]}):
        config = peft.LoraConfig(**{"target_modules": ["v_proj"], **how})
        found = roles(peft.get_peft_model(tiny_llama(), config))
        assert {found[name] for name in found if "embed_tokens" in name} == {"embeddings"}


def test_timm_names_its_classifier():
    model = stack(last_linear=nn.Linear(8, 3))
    model.get_classifier = lambda: model["last_linear"]
    assert with_role("embeddings", model) == {"last_linear.weight"}


@pytest.mark.parametrize("how", [{"modules_to_save": ["lm_head"]}, {"target_modules": ["lm_head"]}])
def test_a_head_under_peft_is_neither_projected_nor_quantized(how):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(**{"r": 4, "target_modules": ["v_proj"], **how})
    model = peft.get_peft_model(tiny_llama(), config)
    heads = {n: p for n, p in model.named_parameters() if "lm_head" in n and "lora" not in n}
    assert heads and heads.keys() <= with_role("embeddings", model)
    slimstep.quantize_weights(model)
    assert {type(p) for p in heads.values()} == {nn.Parameter}


def test_targets_match_parameters_names_and_those_that_match_nothing_are_named():
    experts = nn.ParameterDict(
        {name: torch.zeros(3, 8, 8) for name in ("gate_up_proj", "down_proj")}
    )
    model = stack(experts=experts, q_proj=nn.Linear(8, 8))
    with user_warnings() as messages:
        found = roles(model, ["q_proj", "qkv", "up_proj", "down_proj"])
    assert [found[f"experts.{name}"] for name in experts] == ["experts"] * 2
    assert (found["q_proj.weight"], found["body.weight"]) == ("matrices", "embeddings")
    (message,) = messages
    assert "['qkv'] match nothing" in message


def sorted_otherwise(cls, has_table):
    """The head is projected and the recurrent layer is not, so the groups have the same sizes."""
    torch.manual_seed(0)
    tables = {"table": nn.Embedding(5, 8)} if has_table else {}
    model = nn.ModuleDict({**tables, "frozen": nn.Linear(8, 8), "a": nn.Linear(8, 8)})
    model["frozen"].requires_grad_(False)
    if has_table:
        model["bare"] = nn.ParameterDict({"mixing": torch.randn(8, 8)})
    model["fc"] = nn.Linear(8, 8)
    earlier = roles(model) | {"fc.weight": "matrices", "bare.mixing": "embeddings"}
    groups = groups_by_role({p: earlier[name] for name, p in model.named_parameters()})
    return model, cls(groups, lr=0.02), cls(model)


def take_steps(model, opt, steps):
    for step in steps:
        torch.manual_seed(step)
        for p in model.parameters():
            p.grad = torch.randn_like(p) if p.requires_grad else None
        opt.step()
    return [p.detach().clone() for p in model.parameters()]


@pytest.mark.parametrize("has_table", [False, True])
@pytest.mark.parametrize("through", ["torch.save", "dcp"])
def test_a_checkpoint_that_was_sorted_otherwise_goes_on_so(has_table, through, tmp_path):
    (model, opt, _), (twin, _, fresh) = (
        sorted_otherwise(slimstep.APOLLOMini, has_table) for _ in "ab"
    )
    take_steps(model, opt, range(2))
    twin.load_state_dict(model.state_dict())
    if through == "dcp":
        dcp.save({"optimizer": get_state_dict(model, opt)[1]}, checkpoint_id=tmp_path / "folder")
        dcp_to_torch_save(tmp_path / "folder", tmp_path / "whole.pt")
        fresh.load_state_dict(torch.load(tmp_path / "whole.pt")["optimizer"])
    else:
        fresh.load_state_dict(saved_and_loaded(opt.state_dict()))
    assert fresh.state_dict()["param_groups"] == opt.state_dict()["param_groups"]
    assert_identical(take_steps(twin, fresh, range(2, 5)), take_steps(model, opt, range(2, 5)))


def test_set_state_dict_refuses_what_it_has_left_without_options():
    model, opt, fresh = sorted_otherwise(slimstep.AdamW, has_table=True)
    saved = get_state_dict(model, run(opt, 1))
    with pytest.raises(ValueError, match="sorted otherwise.*dcp_to_torch_save"):
        set_state_dict(model, fresh, model_state_dict=saved[0], optim_state_dict=saved[1])


def test_a_scheduler_follows_when_the_number_of_groups_changes():
    runs = [sorted_otherwise(slimstep.APOLLOMini, has_table=False) for _ in "ab"]
    (model, opt, _), (_, _, fresh) = runs
    old, new = (torch.optim.lr_scheduler.LambdaLR(it, lambda t: 0.5**t) for it in (opt, fresh))
    take_steps(model, opt, range(1)), old.step()
    assert len(fresh.param_groups) == 3
    fresh.load_state_dict(opt.state_dict()), new.load_state_dict(old.state_dict())
    fresh.step(), new.step()
    assert new.get_last_lr() == [0.005, 0.005]


def test_roles_are_those_that_libtorch_gives():
    """tests/cpp/csrc/roles_test.cpp builds the same model, and reads the same file."""
    model = nn.Module()
    bare = {"mixing": (8, 8), "expert_weights": (2, 8, 8), "pos_embed": (9, 8)}
    bare |= {"class_vector": (1, 2, 8), "gain": (8, 1, 1), "relative_bias": (4, 8)}
    for name, shape in bare.items():
        model.register_parameter(name, nn.Parameter(torch.ones(shape)))
    model.tokens, model.gru = nn.Embedding(5, 8), nn.GRU(8, 8)
    model.attention, model.norm = nn.MultiheadAttention(8, 2), nn.LayerNorm((4, 8))
    model.convolution = nn.Conv1d(8, 8, 3)
    model.classifier = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 3))
    roles = [f"{p.name} {it['name']}" for it in slimstep.param_groups(model) for p in it["params"]]
    assert roles == (Path(__file__).parents[2] / "roles.txt").read_text().splitlines()
