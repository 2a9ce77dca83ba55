"""Each private name of torch does what we take it to, and no other module uses one."""

import ast
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import Shard

import slimstep
from slimstep import _torch_compat as compat

OF_TRANSFORMERS = {"_can_set_attn_implementation", "_init_weights", "_no_split_modules"}


def test_no_other_module_uses_a_private_name_that_slimstep_does_not_define():
    files = set(Path(slimstep.__file__).parent.rglob("*.py")) - {Path(compat.__file__)}
    ours, used = {file.stem for file in files}, set()
    for node in (node for file in files for node in ast.walk(ast.parse(file.read_text()))):
        match node:
            case ast.FunctionDef(name) | ast.Name(name, ast.Store()):
                ours.add(name)
            case ast.Attribute(_, name, context):
                (ours if isinstance(context, ast.Store) else used).add(name)
            case ast.ImportFrom(str(module), names) if module.startswith("torch"):
                used |= {*module.split("."), *(alias.name for alias in names)}
            case ast.Import(names):
                used |= {part for alias in names for part in alias.name.split(".")}
    assert {name for name in used - ours if re.match("_[^_]", name)} == OF_TRANSFORMERS


class Hollow(torch.Tensor):
    seen = []

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        cls.seen.append(func)

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return func


def test_a_tensor_without_memory_has_an_outline_and_our_message():
    tensor = compat.tensor_without_memory(Hollow, (2, 3), torch.half, torch.device("cpu"), (1, 2))
    compat.explain_missing_memory(tensor, "look elsewhere")
    with compat.without_subclass_functions():
        assert (tensor.shape, tensor.stride(), tensor.dtype) == ((2, 3), (1, 2), torch.half)
        with pytest.raises(RuntimeError, match="look elsewhere"):
            tensor.untyped_storage().data_ptr()
    tensor.data = torch.zeros(2, 3)
    assert Hollow.seen[-1] == compat.SET_DATA
    assert not isinstance(tensor, nn.Parameter)
    setattr(tensor, compat.PARAMETER_MARK, True)
    assert isinstance(tensor, nn.Parameter)


def test_a_subclass_can_do_without_torch_function():
    class Plain(torch.Tensor):
        __torch_function__ = compat.NO_TORCH_FUNCTION

    assert type(torch.zeros(2).as_subclass(Plain) + 1) is torch.Tensor


def test_a_dispatch_mode_sees_operators_and_what_they_write():
    calls = []

    class Watcher(compat.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            calls.append((func.overloadpacket, compat.written_arguments(func, args, kwargs)))
            return func(*args, **kwargs)

    x, out = torch.zeros(1), torch.ones(1)
    with Watcher():
        x.half(), x.add_(out), torch.neg(x, out=out)
    assert calls[0] == (compat.TO_COPY, [])
    assert [id(written) for _, (written,) in calls[1:]] == [id(x), id(out)]


def test_fake_tensors_take_no_memory():
    with compat.FakeTensorMode():
        assert torch.zeros(2**50).untyped_storage().nbytes() == 2**52


def test_trees():
    doubled = compat.tree_map_only(int, lambda it: 2 * it, ([1], {"a": 2, "b": "c"}))
    assert compat.tree_leaves(doubled) == [2, 4, "c"]


def test_a_transform_shows():
    assert torch.vmap(lambda x: x + compat.is_transforming())(torch.zeros(1)) == 1
    assert not compat.is_transforming()


def test_dynamo_stays_out():
    is_compiling = compat.disable_dynamo(lambda: torch.compiler.is_compiling())
    assert torch.compile(lambda x: x + is_compiling(), backend="eager")(torch.zeros(1)) == 0


def test_a_tensors_hooks_can_be_reconnected_and_removed():
    param, calls = nn.Parameter(torch.zeros(1)), []
    param.register_hook(lambda _: calls.append("gradient"))
    param.register_post_accumulate_grad_hook(lambda _: calls.append("accumulated"))
    torch.utils.swap_tensors(param, nn.Parameter(torch.ones(1)))
    compat.reconnect_hooks(param)
    param.sum().backward()
    compat.accumulation_hooks(param).clear()
    param.sum().backward()
    assert calls == ["gradient", "accumulated", "gradient"]
    assert len(compat.gradient_hooks(param)) == 1


def test_the_first_forward_hook_is_a_global_one_or_the_modules_own():
    layer = nn.Identity()
    assert compat.first_forward_hook(layer) is None
    layer.register_forward_hook(print), layer.register_forward_hook(repr, prepend=True)
    assert [*compat.forward_hooks(layer).values()] == [repr, print]
    assert compat.first_forward_hook(layer) is repr
    with nn.modules.module.register_module_forward_hook(len):
        assert compat.first_forward_hook(layer) is len


def test_a_modules_parameters_hooks_and_wrappers():
    layer = nn.ConvTranspose2d(1, 1, 1)
    assert isinstance(layer, compat.CONVOLUTION)
    assert compat.own_parameters(layer)["weight"] is layer.weight
    layer.register_forward_pre_hook(print), layer.register_load_state_dict_pre_hook(print)
    assert [len(hooks) for hooks in compat.pre_hooks(layer)] == [1, 1]
    name, _ = next(torch.compile(checkpoint_wrapper(layer)).named_parameters())
    assert set(name.split(".")) == {*compat.WRAPPER_NAMES, "weight"}


def test_an_optimizers_hooks_and_the_scalers_question():
    param = nn.Parameter(torch.zeros(1))
    opt = torch.optim.AdamW([param], fused=True)
    opt.register_load_state_dict_pre_hook(print), opt.register_load_state_dict_post_hook(repr)
    assert [[*hooks.values()] for hooks in compat.load_hooks(opt)] == [[print], [repr]]
    assert getattr(opt, compat.GRAD_SCALER_QUESTION)


def test_sixteen_bit_products_are_native_only_with_more_than_sse():
    native = [compat.has_native_cpu_products(it) for it in (torch.bfloat16, torch.float16)]
    assert {type(it) for it in native} == {bool}
    assert not any(native) or torch.backends.cpu.get_cpu_capability() != "NO AVX"


def test_a_dtensor_is_made_where_its_data_is(one_rank):
    mesh, local = init_device_mesh("cpu", (1,)), torch.arange(6.0).view(2, 3)
    with mock.patch.object(type(mesh), "device_type", "cuda", create=True):
        vars(mesh).pop("device_type", None)
        offloaded = compat.dtensor_in_place(local, mesh, [Shard(0)], [2, 3])
    vars(mesh).setdefault("device_type", "cpu")
    assert compat.local_part(offloaded) is local
    assert offloaded.full_tensor().equal(local)


@pytest.mark.filterwarnings("ignore")
def test_fsdp1s_marks_and_ddps_join(one_rank):
    cpu = torch.device("cpu")
    for keeps, mark in zip((True, False), compat.FSDP1_MARKS, strict=True):
        model = FullyShardedDataParallel(nn.Linear(2, 2), use_orig_params=keeps, device_id=cpu)
        assert hasattr(next(model.parameters()), mark)
    model = nn.parallel.DistributedDataParallel(nn.Linear(2, 2))
    assert not compat.is_joining(model)
    with model.join():
        assert compat.is_joining(model)
