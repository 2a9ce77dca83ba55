"""Which of a model's parameters are projected."""

import pytest
import torch
from torch import nn

import slimstep
from helpers import assert_identical, make_model, run, snapshot, tiny_llama

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
MLP = ["gate_proj", "up_proj", "down_proj"]


def names_by_group(model, *args, **options):
    """Each group's parameter names, after checking that every trainable one appears once."""
    names = {p: name for name, p in model.named_parameters() if p.requires_grad}
    groups = slimstep.param_groups(model, *args, **options)
    placed = {group["name"]: [names[p] for p in group["params"]] for group in groups}
    assert sorted(name for group in placed.values() for name in group) == sorted(names.values())
    return {group: set(members) for group, members in placed.items()}


def llama_weights(layers):
    return {
        f"model.layers.{index}.{'mlp' if layer in MLP else 'self_attn'}.{layer}.weight"
        for index in range(2)
        for layer in layers
    }


def test_llama_projects_its_linear_layers_but_not_embedding_or_head():
    groups = names_by_group(tiny_llama(), rank=8)
    assert set(groups) == {"matrices", "embeddings", "vectors"}
    assert groups["matrices"] == llama_weights(ATTENTION + MLP)
    assert groups["embeddings"] == {"model.embed_tokens.weight", "lm_head.weight"}


def test_gpt2_projects_conv1d_and_lists_its_tied_head_once():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=64, n_positions=16, n_embd=32, n_layer=1, n_head=4)
    groups = names_by_group(transformers.GPT2LMHeadModel(config), rank=8)
    layers = ["attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"]
    assert groups["matrices"] == {f"transformer.h.0.{layer}.weight" for layer in layers}
    assert groups["embeddings"] == {"transformer.wte.weight", "transformer.wpe.weight"}


def test_expert_weights_are_projected_as_stacks():
    transformers = pytest.importorskip("transformers")
    config = transformers.MixtralConfig(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=4,
        num_local_experts=3,
    )
    model = transformers.MixtralForCausalLM(config)
    stacks = {name: p for name, p in model.named_parameters() if p.dim() == 3}
    if not stacks:
        pytest.skip("this transformers keeps each expert in a layer of its own")
    assert names_by_group(model)["experts"] == set(stacks)
    opt = run(slimstep.APOLLOAdamW(model, rank=8), 1)
    assert [opt.projection(p).shape for p in stacks.values()] == [(3, 32, 8)] * len(stacks)


def test_convolutions_are_matrices_and_never_stacks():
    model = nn.Sequential(
        nn.Conv1d(4, 8, 3), nn.Conv2d(4, 8, 3), nn.Conv3d(4, 8, 3), nn.BatchNorm2d(8)
    )
    groups = names_by_group(model)
    assert set(groups) == {"matrices", "vectors"}
    assert groups["matrices"] == {"0.weight", "1.weight", "2.weight"}


@pytest.mark.parametrize("head", ["lm_head", "head", "classifier", "score"])
def test_head_is_known_by_its_name(head):
    model = nn.ModuleDict({"head_mixer": nn.Linear(8, 8), head: nn.Linear(8, 4)})
    groups = names_by_group(nn.ModuleDict({"net": model}))
    assert groups["matrices"] == {"net.head_mixer.weight"}
    assert groups["embeddings"] == {f"net.{head}.weight"}


def test_head_is_known_from_get_output_embeddings():
    model = make_model()
    model.get_output_embeddings = lambda: model[2]
    assert names_by_group(model)["embeddings"] == {"2.weight"}


def test_linear_layer_tied_to_an_embedding_is_not_projected():
    model = nn.Sequential(nn.Linear(8, 16), nn.Embedding(16, 8), nn.Linear(8, 8))
    model[0].weight = model[1].weight
    assert names_by_group(model)["matrices"] == {"2.weight"}


def test_frozen_parameters_take_no_state():
    model = make_model()
    model[0].requires_grad_(False)
    opt = slimstep.APOLLOMini(model)
    foreseen = opt.memory_report().state_bytes
    model(torch.ones(24)).sum().backward()
    opt.step()
    assert set(opt.state) == set(model[2].parameters())
    assert foreseen == opt.memory_report().state_bytes


@pytest.mark.parametrize(
    ("targets", "layers"),
    [
        (["q_proj", "v_proj"], ["q_proj", "v_proj"]),
        (["attn", "mlp"], ATTENTION + MLP),
        ([r".*\.mlp\..*"], MLP),
        (r".*\.(q|k)_proj", ["q_proj", "k_proj"]),
    ],
    ids=["names", "parts-of-names", "regex-in-a-list", "regex"],
)
def test_target_modules_choose_what_is_projected(targets, layers):
    groups = names_by_group(tiny_llama(), targets)
    assert groups["matrices"] == llama_weights(layers)
    assert llama_weights(ATTENTION + MLP) - groups["matrices"] <= groups["embeddings"]


def test_target_that_matches_nothing_is_refused():
    with pytest.raises(ValueError, match="qkv_proj"):
        slimstep.param_groups(tiny_llama(), ["qkv_proj"])


def test_constructor_passes_target_modules_on():
    opt = slimstep.APOLLOMini(tiny_llama(), target_modules=["q_proj"])
    assert sum(len(group["params"]) for group in opt.param_groups if group["rank"]) == 2


def test_unprojected_groups_take_every_option_but_rank_and_vectors_do_not_decay():
    options = {"rank": 8, "lr": 0.5, "weight_decay": 0.25, "state_bits": 16}
    groups = {
        group["name"]: {name: group[name] for name in options}
        for group in slimstep.param_groups(tiny_llama(), **options)
    }
    assert groups == {
        "matrices": options,
        "embeddings": options | {"rank": None},
        "vectors": options | {"rank": None, "weight_decay": 0.0},
    }


@pytest.mark.parametrize(
    ("cls", "options", "rank"),
    [
        (slimstep.APOLLOAdamW, {}, 128),
        (slimstep.APOLLOAdamW, {"rank": 8}, 8),
        (slimstep.APOLLOMini, {}, 1),
    ],
)
def test_groups_without_a_rank_get_the_constructors_or_128(cls, options, rank):
    groups = slimstep.param_groups(make_model())
    assert "rank" not in groups[0]
    assert [group["rank"] for group in cls(groups, **options).param_groups] == [rank, None]


def test_passing_a_module_is_passing_its_groups():
    options = {"rank": 4, "lr": 1e-2, "weight_decay": 0.5}
    direct = slimstep.APOLLOAdamW(make_model(), **options)
    grouped = slimstep.APOLLOAdamW(slimstep.param_groups(make_model(), **options))
    assert_identical(snapshot(run(direct, 3)), snapshot(run(grouped, 3)))
