"""Parameters that come without their module, as frameworks hand them over."""

import copy
import gc

import pytest
import torch
from torch import nn

import slimstep


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.hidden = nn.Embedding(20, 8), nn.Linear(8, 12)
        self.experts, self.lm_head = nn.Parameter(torch.randn(2, 12, 12)), nn.Linear(12, 20)

    def forward(self):
        return self.lm_head(self.hidden(self.embed(torch.arange(5))) @ self.experts).square().mean()


def decay_groups(model):
    return [
        {"params": [it for it in model.parameters() if it.dim() > 1]},
        {"params": [it for it in model.parameters() if it.dim() == 1], "weight_decay": 0.0},
    ]


WAYS = {"bare": Net.parameters, "named": Net.named_parameters, "groups": decay_groups}
PROJECTING = [slimstep.APOLLOMini, slimstep.APOLLOAdamW, slimstep.GaLoreAdamW]
HIDDEN = {"hidden.weight", "experts"}


def train(model, opt, steps=2):
    for _ in range(steps):
        model().backward()
        opt.step()
        opt.zero_grad()


def projected(model, opt):
    train(model, opt)
    return {name for name, it in model.named_parameters() if "rank" in opt.state[it]}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("cls", PROJECTING)
def test_the_hidden_matrices_are_projected_and_the_groups_stay(cls, way):
    model = Net()
    opt = cls(WAYS[way](model), lr=1e-2)
    assert projected(model, opt) == HIDDEN
    assert opt.state[model.experts]["stacked"]
    assert len(opt.param_groups) == (2 if way == "groups" else 1)
    assert opt.memory_report().state_bytes == cls(Net()).memory_report().state_bytes


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize("cls", [slimstep.Slim, slimstep.GaLoreAdamW])
def test_the_steps_are_those_of_an_optimizer_that_was_given_the_module(cls, in_backward, way):
    whole, parts = Net(), Net()
    options = {} if cls is slimstep.Slim else {"rank": 2}
    for model, params in ((whole, whole), (parts, WAYS[way](parts))):
        opt = cls(params, lr=1e-2, **options)
        if in_backward:
            opt.step_in_backward(hold_gradients=False)
        train(model, opt, 4)
    torch.testing.assert_close(parts.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_the_decay_stays_the_users():
    model = Net()
    opt, before = slimstep.Slim(model.parameters(), lr=0.1, weight_decay=5), model.hidden.bias + 0
    model.hidden.bias.grad = torch.zeros(12)
    opt.step()
    torch.testing.assert_close(model.hidden.bias, before / 2)


def test_names_alone_are_enough():
    named = {name: nn.Parameter(it.detach()) for name, it in Net().named_parameters()}
    opt = slimstep.APOLLOMini(named.items())
    for param in named.values():
        param.grad = torch.ones_like(param)
    opt.step()
    assert {name for name, it in named.items() if "rank" in opt.state[it]} == HIDDEN


def test_tensors_of_no_module_warn():
    with pytest.warns(UserWarning, match="bare tensors of no module"):
        slimstep.APOLLOMini([nn.Parameter(torch.ones(4, 4)) for _ in range(2)])


def test_several_modules_and_a_later_group():
    first, second, third = Net(), Net(), Net()
    opt = slimstep.APOLLOMini([*first.parameters(), *second.parameters()])
    opt.add_param_group({"params": third.parameters()})
    assert [projected(it, opt) for it in (first, second, third)] == [HIDDEN] * 3


def test_other_holders_of_the_parameters_change_nothing():
    model = Net()
    others = nn.ParameterList(model.parameters()), nn.Sequential(model.hidden, model.lm_head)
    assert projected(model, slimstep.APOLLOMini(others[0].parameters())) == HIDDEN
    assert projected(model, slimstep.APOLLOMini(model.lm_head.parameters())) == set()


def test_edited_groups_keep_the_right_roles():
    model = Net()
    opt = slimstep.GaLoreAdamW(model.parameters())
    del opt.param_groups[0]["params"][0]
    assert projected(model, opt) == {"hidden.weight"}
    opt.param_groups.clear()
    opt.add_param_group({"params": [model.lm_head.weight, model.experts]})
    assert projected(model, opt) == HIDDEN


def test_a_lazy_layer_leaves_the_names_to_go_by():
    model = Net()
    named = list(model.named_parameters())
    model.later = nn.LazyLinear(3)
    opt = slimstep.APOLLOMini(named)
    del model.later
    assert projected(model, opt) == HIDDEN


@pytest.mark.filterwarnings("ignore:.*projects nothing")
def test_a_checkpoint_loads_where_no_module_can_be_found(monkeypatch):
    model = Net()
    first = slimstep.GaLoreAdamW(model.parameters())
    train(model, first)
    monkeypatch.setattr(gc, "get_objects", list)
    second = slimstep.GaLoreAdamW(model.parameters())
    second.load_state_dict(first.state_dict())
    assert projected(model, second) == HIDDEN


def test_state_that_a_wrapper_puts_in_place_goes_on_as_it_was():
    model = Net()
    first = slimstep.APOLLOMini([{"params": model.parameters(), "rank": 1}])
    everything = projected(model, first)
    second = slimstep.APOLLOMini(model.parameters())
    second.state.update(first.state)  # As ZeroRedundancyOptimizer loads.
    assert projected(model, second) == everything > HIDDEN


def test_a_group_that_has_a_rank_leaves_all_to_the_user():
    model = Net()
    rest = [it for it in model.parameters() if it is not model.embed.weight]
    opt = slimstep.GaLoreAdamW([{"params": [model.embed.weight], "rank": 2}, {"params": rest}])
    assert projected(model, opt) == {"embed.weight"}


@pytest.mark.filterwarnings("ignore:.*projects nothing")
def test_one_of_a_layer_wise_schemes_optimizers_is_left_as_it_is():
    model = Net()
    assert projected(model, slimstep.GaLoreAdamW([{"params": [model.hidden.weight]}])) == set()


@pytest.mark.filterwarnings("ignore:.*(no module|projects nothing)")
@pytest.mark.parametrize("knew_roles", [False, True])
@pytest.mark.parametrize("cls", PROJECTING)
def test_a_saved_run_goes_on_as_it_was(cls, knew_roles, monkeypatch):
    unbroken = Net()
    with monkeypatch.context() as patch:
        if not knew_roles:
            patch.setattr("slimstep._optim.finding.find_roles", lambda _: [])
        opt = cls(unbroken.parameters(), lr=1e-2)
    assert (projected(unbroken, opt) == HIDDEN) == knew_roles
    resumed = copy.deepcopy(unbroken)
    loaded = cls(resumed.parameters())
    loaded.load_state_dict(copy.deepcopy(opt.state_dict()))
    resumed, loaded = copy.deepcopy((resumed, loaded))
    train(unbroken, opt)
    train(resumed, loaded)
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=0)
