"""A simulated accelerator: it computes on the CPU, and is as strict as a real one.

Its tensors are plain ``Tensor``s of torch's PrivateUse1 backend. It refuses what CUDA refuses:
operands on two devices, and a CPU's random generator. As ``MPS`` it also refuses float64 and the
operators that have no MPS kernel in torch's own table. It notes each time the host has to wait.

Importing this registers the backend for good, so it needs a process of its own, and torch 2.10.
"""

import functools
import traceback
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import torch
import torchgen
import yaml
from torch import Tensor, UntypedStorage
from torch.utils import backend_registration

NAME = "simulated"
CUDA, MPS = "cuda-rules", "mps-rules"
state = SimpleNamespace(rules=CUDA, waits=None)


class _Backend(backend_registration._DummyBackendModule):
    """What ``torch.cuda`` is for CUDA. Its random numbers are the CPU's."""

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, new_state, device=None):
        torch.set_rng_state(new_state)

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]


backend_registration._setup_privateuseone_for_python_backend(NAME, _Backend())
torch.accelerator.empty_cache = lambda: None  # it has no cache
torch.autograd.set_multithreading_enabled(False)
DEVICE, CPU = torch.device(NAME, 0), torch.device("cpu")

aten = torch.ops.aten
_AS_ON_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
# Their result, or its size, has to be known on the host.
_READS_BACK = {"_local_scalar_dense", "equal", "masked_select", "nonzero", "_unique2", "bincount"}


@contextmanager
def never_waiting():
    """Fail if the host waits for the device, or makes a blocking copy to it."""
    state.waits = waits = []
    try:
        yield
    finally:
        state.waits = None
    assert not waits, f"the host waits {len(waits)} times, first at\n{waits[0]}"


def _wait():
    if state.waits is not None:
        state.waits.append("".join(traceback.format_stack(limit=8)))


# Memory. A device's storage borrows the bytes of a CPU's, which it keeps alive as ``lender``.


def _borrowing(lender):
    storage = torch._C._construct_storage_from_data_pointer(
        lender.data_ptr(), DEVICE, lender.nbytes()
    )
    storage.lender = lender
    return storage


def _lay_over(tensor, plain):
    """Make the device's ``tensor`` show the memory of the CPU's ``plain``."""
    layout = plain.storage_offset(), plain.shape, plain.stride()
    storage = _borrowing(plain.untyped_storage())
    return aten.set_.source_Storage_storage_offset.redispatch(_AS_ON_CPU, tensor, storage, *layout)


def _from_host(plain):
    if plain.dtype == torch.float64 and state.rules == MPS:
        raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
    return _lay_over(torch._C._acc.create_empty_tensor((0,), plain.dtype), plain)


def _on_host(tensor):
    if tensor.is_cpu:
        return tensor
    if not tensor.numel():  # it may be an out= argument, which the kernel resizes
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=CPU)
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    blank = torch.empty(0, dtype=tensor.dtype, device=CPU)
    return blank.set_(tensor.untyped_storage().lender, *layout)


# Rules


@functools.cache
def _without_mps_kernel():
    table = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    entries = yaml.load(table.read_text(), yaml.CSafeLoader)
    by_name = {entry["func"].split("(")[0]: entry for entry in entries}
    missing = set()
    for name, entry in by_name.items():
        sources = entry, by_name.get(entry.get("structured_delegate"), {})
        keys = {key for s in sources for keys in s.get("dispatch", ()) for key in keys.split(", ")}
        if "CUDA" in keys and "MPS" not in keys and not any("Composite" in key for key in keys):
            missing.add(name)
    return missing


class _Operator:
    """Runs the CPU's kernel of one operator on a device's tensors."""

    def __init__(self, op):
        schema = op._schema
        self.op, self.name = op, schema.name.removeprefix("aten::")
        self.full_name = ".".join(filter(None, (self.name, schema.overload_name)))
        self.arguments = [argument.name for argument in schema.arguments]
        self.written = {a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write}
        self.is_view = any(r.alias_info and not r.alias_info.is_write for r in schema.returns)

    def __call__(self, *args, **kwargs):
        if self.is_view:
            return self.op.redispatch(_AS_ON_CPU, *args, **kwargs)
        if state.rules == MPS and self.full_name in _without_mps_kernel():
            raise NotImplementedError(f"aten::{self.full_name} is not implemented for MPS")
        if self.name in _READS_BACK:
            _wait()
        lent = {}  # by the id of a stand-in on the host: it, and the device's tensor
        result = self.op(
            *(self._lowered(*named, lent) for named in zip(self.arguments, args, strict=False)),
            **{name: self._lowered(name, value, lent) for name, value in kwargs.items()},
        )
        return self._raised(result, lent)

    def _lowered(self, name, value, lent):
        if isinstance(value, Tensor):
            self._check(name, value)
            if value.is_cpu:
                return value
            plain = _on_host(value)
            lent[id(plain)] = plain, value
            return plain
        if isinstance(value, (list, tuple)):
            return [self._lowered(name, item, lent) for item in value]
        if isinstance(value, torch.Generator):
            raise RuntimeError(f"{self.name}: expected a '{NAME}' generator, but found 'cpu'")
        if name == "other" and self.full_name.endswith("Tensor_out") and isinstance(value, int):
            return torch.tensor(value)  # Python is handed a wrapped number as a plain one
        return CPU if isinstance(value, torch.device) else value

    def _check(self, name, tensor):
        if name == "indices" and "index" in self.name:
            if tensor.is_cpu or tensor.dtype == torch.bool:
                _wait()
        elif tensor.is_cpu and (tensor.dim() or name in self.written or "_fused" in self.name):
            raise RuntimeError(f"{self.name}: expected all tensors on one device, not {name}")

    def _raised(self, result, lent):
        if isinstance(result, (list, tuple)):
            return type(result)([self._raised(item, lent) for item in result])
        if not isinstance(result, Tensor):
            return result
        if id(result) not in lent:
            return _from_host(result)
        given = lent[id(result)][1]
        return given if given.shape == result.shape else _lay_over(given, result)


_operator = functools.cache(_Operator)


def _copy(source, target, non_blocking=False):
    if source.is_cpu != target.is_cpu and not non_blocking:
        _wait()
    elif source.is_cpu and non_blocking and state.rules == MPS:
        raise RuntimeError("MPS may read the source of a non-blocking copy after it is freed")
    _on_host(target).copy_(_on_host(source))
    return target


def _resize(tensor, size, memory_format=None):
    same = tuple(size) == tensor.shape
    return tensor if same else _lay_over(tensor, _on_host(tensor).clone().resize_(size))


def _convolution_backward(gradient, inputs, weight, *settings):
    bias_shape = gradient.shape[1:2]
    backward = _operator(aten.convolution_backward.default)
    return backward(gradient, inputs, weight, bias_shape, *settings)


_KERNELS = {
    "_copy_from": _copy,
    "resize_": _resize,
    # So that model.to keeps the parameter objects, as it does for CUDA and MPS.
    "_has_compatible_shallow_copy_type": lambda tensor, other: True,
    "convolution_overrideable": _operator(aten.convolution.default),
    "convolution_backward_overrideable": _convolution_backward,
    "_fused_adamw_": _operator(aten._fused_adamw_.default),
}
for _overload in ("source_Storage", "source_Storage_storage_offset"):
    _set = getattr(aten.set_, _overload)
    _KERNELS[f"set_.{_overload}"] = functools.partial(_set.redispatch, _AS_ON_CPU)

_any_operator, _aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_any_operator.fallback(lambda op, *args, **kwargs: _operator(op)(*args, **kwargs), "PrivateUse1")
for _name, _kernel in _KERNELS.items():
    _aten.impl(_name, _kernel, "PrivateUse1")


# Deep copies and torch.save copy whole storages, which would take an allocator.


def _or_if_borrowed(method, instead):
    def either(storage):
        if storage.device.type != NAME:
            return method(storage)
        return instead(storage.lender if storage.nbytes() else UntypedStorage())

    return either


UntypedStorage.clone = _or_if_borrowed(UntypedStorage.clone, lambda own: _borrowing(own.clone()))
UntypedStorage.cpu = _or_if_borrowed(UntypedStorage.cpu, lambda own: own.clone())
