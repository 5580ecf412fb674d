"""One test for each private API of torch that recipemgr relies on."""

import copy
import multiprocessing
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from recipemgr.model import torch_compat
from recipemgr.model.hooks import Hooks
from recipemgr.model.layers import class_names


def is_compiling(x):
    return x + torch.compiler.is_compiling()


def test_disable_dynamo():
    inner = torch_compat.uncompiled(is_compiling)
    both = torch.compile(lambda x: (is_compiling(x), inner(x)), backend="eager")
    assert both(torch.zeros(())) == (1, 0)


def test_disable_torch_function():
    with torch.device("meta"), torch_compat.DisableTorchFunction():
        assert torch.zeros(1).is_cpu


def test_force_eager():
    compiled = torch.compile(is_compiling, backend="eager")
    with torch_compat.force_eager():
        assert compiled(torch.zeros(())) == 0


def test_compiled_call_impl():
    class Model(nn.Module):
        def forward(self, x):
            return is_compiling(x)

    model = Model()
    model.compile(backend="eager")
    assert model(torch.zeros(())) == 1
    torch_compat.drop_compiled_call(model)
    assert model(torch.zeros(())) == 0


def test_orig_mod():
    layer = nn.Linear(1, 1)
    assert torch.compile(layer, backend="eager")._modules == {"_orig_mod": layer}


def test_dispatch_mode():
    class Doubling(torch_compat.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return 2 * func(*args, **kwargs or {})

    one = torch.ones(())
    with Doubling():
        result = one + one
    assert result == 4


def test_pytree():
    found, structure = torch_compat.pytree.tree_flatten_with_path([{"a": 1}])
    assert [(path[0].idx, path[1].key, leaf) for path, leaf in found] == [(0, "a", 1)]
    assert torch_compat.pytree.tree_unflatten([2], structure) == [{"a": 2}]


@pytest.mark.parametrize(
    ("base", "layer"),
    [
        ("_ConvNd", nn.ConvTranspose1d(1, 1, 1)),
        ("_BatchNorm", nn.SyncBatchNorm(1)),
        ("_NormBase", nn.InstanceNorm2d(1)),
        ("_DropoutNd", nn.Dropout2d()),
        ("_Loss", nn.MSELoss()),
        ("_MaxPoolNd", nn.MaxPool2d(2)),
        ("_AvgPoolNd", nn.AvgPool2d(2)),
        ("_AdaptiveMaxPoolNd", nn.AdaptiveMaxPool2d(2)),
        ("_AdaptiveAvgPoolNd", nn.AdaptiveAvgPool2d(2)),
    ],
)
def test_base_classes(base, layer):
    assert base in class_names(layer)


def test_current_graph_task_id():
    x, seen = torch.ones((), requires_grad=True), [torch_compat.in_backward_pass()]
    x.register_hook(lambda _: seen.append(torch_compat.in_backward_pass()))
    x.backward()
    assert seen == [False, True]


def test_post_accumulate_grad_hooks():
    param = nn.Parameter(torch.ones(1))
    assert torch_compat.gradient_hooks(param) == []
    param.register_post_accumulate_grad_hook(print)
    assert torch_compat.gradient_hooks(param) == [print]


def test_tensor_base():
    x = torch.ones(4)
    assert [torch_compat.is_view(value) for value in (x, x[:2], None)] == [False, True, False]


def test_tensor_version():
    x = torch.ones(1)
    before = x._version
    assert x.add_(1)._version > before


def test_input_metadata():
    parts = torch.ones(2, 5, requires_grad=True).split([1, 4], dim=1)
    assert torch_compat.output_shape(parts[1].grad_fn, 1) == [2, 4]


@pytest.mark.parametrize("axis", [1, -2])
def test_saved_dim(axis):
    x = torch.ones(2, 3, 4, requires_grad=True)
    assert torch_compat.cat_axis(torch.cat([x, x], axis).grad_fn) == 1


def test_shutdown_workers():
    before = set(multiprocessing.active_children())
    batches = iter(DataLoader(range(100), num_workers=1))
    (worker,) = set(multiprocessing.active_children()) - before
    torch_compat.shut_down_workers(batches)
    assert not worker.is_alive()


def test_module_tables():
    norm = nn.BatchNorm1d(1)
    assert list(norm._parameters) == ["weight", "bias"]
    assert norm._buffers["running_mean"] is norm.running_mean
    assert nn.Sequential(norm)._modules == {"0": norm}


def test_replicate_for_data_parallel():
    replica = nn.Linear(1, 2)._replicate_for_data_parallel()
    assert (type(replica), replica.out_features) == (nn.Linear, 2)


def test_hook_tables_and_their_reduce_ex():
    layer, hooks, calls = nn.Linear(1, 1), Hooks(), []
    hooks.add(layer, "_forward_hooks", lambda *_: calls.append("forward"))
    hooks.add(layer, "_load_state_dict_pre_hooks", lambda *_: calls.append("load"))
    for model in layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
        model(torch.ones(1))
        model.load_state_dict(layer.state_dict())
    assert calls == ["forward", "load"]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_scope(reentrant):
    scopes = [torch_compat.checkpoint_scope()]

    def note(x):
        scopes.append(torch_compat.checkpoint_scope())
        return x + 1

    with torch.inference_mode(), torch.autograd.graph.save_on_cpu():
        note(torch.ones(1))
    checkpoint(note, torch.ones(1, requires_grad=True), use_reentrant=reentrant)
    assert scopes[0] == scopes[1] != scopes[2]


def test_function_modes():
    with torch.overrides.BaseTorchFunctionMode() as mode:
        assert torch_compat.function_modes() == [mode]


def test_tables_of_hooks_around_a_call():
    layer = nn.Identity()
    before = layer.register_forward_pre_hook(print)
    after = layer.register_forward_hook(print, always_call=True)
    assert layer._forward_pre_hooks == {before.id: print}
    assert layer._forward_hooks_always_called == {after.id: True}


def test_an_instances_own_apply_converts_it():
    layer, converters = nn.Linear(1, 1), []
    layer._apply = converters.append
    nn.Sequential(layer).half()
    assert converters[0](layer.weight).dtype == torch.float16


def test_optimizer_step_depth():
    class Nested(torch.optim.SGD):
        def step(self, closure=None):
            return super().step(closure)

    params, depths = [torch.zeros(1, requires_grad=True)], []
    for optimizer in (torch.optim.SGD(params), Nested(params)):
        optimizer.step(lambda: depths.append(torch_compat.optimizer_step_depth()))
    assert (torch_compat.optimizer_step_depth(), depths) == (0, [1, 2])


def test_in_distributed_checkpoint():
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    model, seen = torch.nn.Linear(2, 2), []
    optimizer = torch.optim.Adam(model.parameters())
    optimizer.register_step_pre_hook(
        lambda *_: seen.append(torch_compat.in_distributed_checkpoint())
    )
    get_optimizer_state_dict(model, optimizer)
    optimizer.step()
    assert seen == [True, False]


@pytest.mark.skipif(not Path("/proc/cpuinfo").exists(), reason="reads Linux's list of features")
def test_cpu_has_bfloat16():
    assert torch_compat.cpu_has_bfloat16() == ("bf16" in Path("/proc/cpuinfo").read_text())


def test_quick_products_round_nothing_and_leave_the_setting_as_it_was():
    inputs, weight = torch.randn(2, 300, 768, generator=torch.Generator().manual_seed(0))
    before = torch.backends.mkldnn.matmul.fp32_precision
    with torch_compat.quick_products():
        found = torch.nn.functional.linear(inputs, weight)
        assert torch.get_float32_matmul_precision()  # a model may ask
    assert (found - inputs.double() @ weight.double().T).abs().max() < 1e-3  # bfloat16 gives 0.3
    assert torch.backends.mkldnn.matmul.fp32_precision == before
    assert torch.get_float32_matmul_precision() == "highest"
