"""Deciding whether plain ``from_pretrained`` gives back the model that a folder was saved from."""

from __future__ import annotations

import copy
from collections.abc import Container, Iterator, Mapping
from contextlib import redirect_stderr
from io import StringIO
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from recipemgr.adapters.transformers import integers
from recipemgr.adapters.transformers.probing import first_output
from recipemgr.adapters.transformers.rounded import RoundedWeights, own_tensors
from recipemgr.adapters.transformers.settings import quietly
from recipemgr.model.calling import copy_sharing_tensors
from recipemgr.quantization import remove_quantizers
from recipemgr.quantization.coverage import Use
from recipemgr.quantization.install import quantizers
from recipemgr.storage.packing import rounded
from recipemgr.structure.depth import without_gaps
from recipemgr.structure.shapes import shrunk_layout


def shallower_if_alike(model: Any) -> Any:
    """Return a copy with its blocks numbered again, unless that would change its outputs.

    A model's code may treat a block by its number, as DeBERTa adds a convolution to the first.
    """
    twin = without_gaps(model)
    if shrunk_layout(model) and (shrunk_layout(twin) or not _runs_alike(model, twin)):
        return copy_sharing_tensors(model, "saving a model")
    return twin


def _runs_alike(model: Any, twin: Any) -> bool:
    """Compare the model, in float, with the one that the config and weights of ``twin`` build."""
    in_float = copy_sharing_tensors(model, "saving a model").eval()
    remove_quantizers(in_float)
    if (expected := first_output(in_float)) is None:
        return True
    tensors = {key: t.detach().to("cpu", copy=True) for key, t in own_tensors(twin).items()}
    options = {"config": copy.deepcopy(twin.config), "state_dict": tensors, "dtype": model.dtype}
    try:
        found = first_output(_open(model, None, **options)) or []
    except Exception:  # an architecture's own code runs here, and may raise anything
        return False
    tolerance = max(1e-3, 4 * torch.finfo(model.dtype).eps)
    return [t.shape for t in found] == [t.shape for t in expected] and all(
        (ours - theirs).norm() <= tolerance * ours.norm()
        for ours, theirs in zip(expected, found, strict=True)
    )


def undescribed(
    model: nn.Module, schemes: Mapping[str, Any], uncalled: Container[nn.Module] = ()
) -> str | None:
    """Say what the model does that neither its config nor the packed layers' ``schemes`` tell."""
    if shrunk_layout(model):
        return "no config describes the layers or channels that were removed"
    for name, quantizer in quantizers(model):
        if quantizer.module in uncalled:
            continue
        for site, (form, *_) in quantizer.activations().items():
            has_inputs = name in schemes and schemes[name].input_activations is not None
            if site != "input0" or not has_inputs or form.narrow:
                return f"the folder's format cannot quantize the activations of {name or 'it'}"
    return None


def opens_alike(model: Any, rounding: RoundedWeights, folder: Path, variant: str | None) -> bool:
    """Open the folder with ``from_pretrained``, and compare the weights with the model's.

    It is also opened without the head, and as each tower alone.
    """
    try:
        if _differing(model, rounding, folder, variant):
            return False
    except Exception:  # an architecture's own code runs here, and may raise anything
        return False
    for part in _parts_that_load_alone(model):
        try:
            wrong = _differing(part, rounding, folder, variant)
        except Exception:  # whoever loads it so gets that error too, and no wrong model
            continue
        # If other weights differ too, no folder of this architecture opens as that part.
        if wrong and all(wrong.values()):
            return False
    return True


def _parts_that_load_alone(model: nn.Module) -> Iterator[Any]:
    for part in list(model.modules())[1:]:
        kind = type(part)
        is_own = isinstance(part, transformers.PreTrainedModel) and any(
            kind.__module__ == ancestor.__module__ for ancestor in type(model).__mro__
        )
        if is_own and getattr(transformers, kind.__name__, None) is kind:
            yield part


def _differing(
    model: Any, rounding: RoundedWeights, folder: Path, variant: str | None
) -> dict[str, Use | None]:
    """Find the tensors that come back otherwise than the model uses them, with their rounding."""
    opened = _open(model, folder, variant=variant)
    found, layers, wrong = opened.state_dict(), dict(opened.named_modules()), {}
    for key, tensor in own_tensors(model).items():
        name, _, attribute = key.rpartition(".")
        is_packed = attribute == "weight" and hasattr(layers.get(name), "quantization_scheme")
        theirs = integers.weight_of(layers[name]) if is_packed else found.get(key)
        use = rounding.use_of(model, key, tensor)
        ours = tensor.detach() if use is None else rounded(tensor, use)
        if theirs is None or not _is_close(theirs, ours.cpu(), opened.dtype):
            wrong[key] = use
    return wrong


def _open(model: Any, folder: Path | None, **options: Any) -> Any:
    with quietly(), redirect_stderr(StringIO()), torch.random.fork_rng(devices=[]):
        return type(model).from_pretrained(folder, **options)


def _is_close(theirs: Tensor, ours: Tensor, dtype: torch.dtype) -> bool:
    """Compare to the precision of the model's type, to which Transformers casts the scales."""
    if torch.equal(theirs, ours):  # as is usual, and much quicker to see
        return True
    limits = torch.finfo(dtype)
    return theirs.shape == ours.shape and torch.allclose(
        theirs.float(), ours.float(), rtol=4 * limits.eps, atol=limits.tiny, equal_nan=True
    )
