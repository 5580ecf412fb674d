"""Quantized weights in the compressed-tensors format, which Transformers and vLLM read."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from recipemgr.errors import require
from recipemgr.quantization import is_quantizer_key
from recipemgr.quantization.coverage import Use, always_rounded
from recipemgr.quantization.policy import Format
from recipemgr.storage import weights
from recipemgr.storage.packing import rounded

_METHOD = "compressed-tensors"


def _library(part: str) -> Any:
    return require(f"compressed_tensors.{part}", "integers")


def compressed(model: nn.Module) -> tuple[dict[str, Tensor], Any]:
    """The state dict to save, and the library's compressor if any layer is in its format.

    A quantized weight that the format cannot hold is written rounded, in float.
    """
    uses = always_rounded(model)
    own = {
        key: tensor
        for key, tensor in weights.state_of(model, keep_vars=True).items()
        if not is_quantizer_key(key)
    }
    names_of = Counter(map(id, own.values()))
    state, as_floats, layers_by_scheme = {}, {}, defaultdict(list)
    for key, tensor in own.items():
        if tensor not in uses:
            state[key] = tensor.detach()
        elif names_of[id(tensor)] == 1 and _can_hold(use := uses[tensor][0]):
            layer, (scheme, parts) = key.removesuffix(".weight"), _compressed_layer(use)
            state |= {f"{layer}.{name}": part for name, part in parts.items()}
            layers_by_scheme[scheme.model_dump_json()].append(layer)
        else:
            if tensor not in as_floats:  # tied weights stay tied
                alike = len({use.format for use in uses[tensor]}) == 1
                as_floats[tensor] = rounded(tensor, uses[tensor][0]) if alike else tensor.detach()
            state[key] = as_floats[tensor]
    return state, _compressor(layers_by_scheme) if layers_by_scheme else None


def _can_hold(use: Use) -> bool:
    form, layer = use.format, use.quantizer.module
    if not isinstance(layer, nn.Linear) or use.setup.plan.norm is not None:
        return False
    return layer.in_features % (form.group_size or 1) == 0


def _compressed_layer(use: Use) -> tuple[Any, dict[str, Tensor]]:
    """A Linear's scheme and tensors. Its input is rounded too, if the format has a way to."""
    points, form = use.grid_of(use.weight), use.format
    shape = (1,) if points.scale.numel() == 1 and not form.per_channel else (len(use.weight), -1)
    parts = {
        "weight": points.steps(use.weight.detach().float()) * points.spread(use.weight).scale,
        "weight_scale": points.scale.reshape(shape).clone(),
        "weight_zero_point": points.zero.reshape(shape).to(torch.int8),
    }
    fields = {"weights": _arguments(form)}
    inputs = use.quantizer.activations().get("input0")
    if inputs is not None and inputs.axis is None:
        fields["input_activations"] = _arguments(inputs.format)
        if inputs.grid is not None:
            parts["input_scale"] = inputs.grid.scale.reshape(1).clone()
            parts["input_zero_point"] = inputs.grid.zero.reshape(1).to(torch.int8)
    scheme = _library("quantization").QuantizationScheme(targets=[], **fields)
    scheme.format = _library("compressors.format").infer_module_format(nn.Linear, scheme)
    compressor = _library("compressors").BaseCompressor.get_value_from_registry(scheme.format.value)
    return scheme, compressor.compress(parts, scheme)


def _arguments(form: Format) -> dict[str, Any]:
    strategies = {"group": form.group_size, "token": form.per_token, "channel": form.per_channel}
    return {
        "num_bits": form.bits,
        "symmetric": form.symmetric,
        "strategy": next((name for name, applies in strategies.items() if applies), "tensor"),
        "group_size": form.group_size,
        "dynamic": form.dynamic,
    }


def _compressor(layers_by_scheme: Mapping[str, list[str]]) -> Any:
    library = _library("quantization")
    schemes = [
        library.QuantizationScheme.model_validate_json(text).model_copy(update={"targets": layers})
        for text, layers in layers_by_scheme.items()
    ]
    formats = {scheme.format for scheme in schemes}
    config = library.QuantizationConfig(
        config_groups={f"group_{number}": scheme for number, scheme in enumerate(schemes)},
        format=formats.pop() if len(formats) == 1 else "mixed-precision",
        quantization_status="compressed",
    )
    return _library("compressors").ModelCompressor(config)


def is_compressed(config: Mapping[str, Any]) -> bool:
    return bool(config.get("quantization_config", {}).get("quant_method") == _METHOD)


def decompressed(model_class: Any, folder: Path, options: Mapping[str, Any]) -> tuple[Any, Any]:
    """A float model with no trace of the library, and what Transformers says of the loading."""
    # In float32, as a scale that is cast to 16 bits would move the weights off their grid.
    resizes = {"ignore_mismatched_sizes": options["ignore_mismatched_sizes"]}
    packed = model_class.from_pretrained(folder, dtype=torch.float32, **resizes)
    config, others = type(packed.config).from_pretrained(
        folder, return_unused_kwargs=True, **options
    )
    del config.quantization_config
    for module in packed.modules():
        _library("compressors").decompress_module(module, leave_decompressed=False)
    model, found = type(packed).from_pretrained(
        None, config=config, state_dict=packed.state_dict(), output_loading_info=True, **others
    )
    model.name_or_path = model.config.name_or_path = str(folder)
    if model.can_generate():
        model.generation_config = packed.generation_config
    return model, found
