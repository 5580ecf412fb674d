"""Quantized weights in the compressed-tensors format, which Transformers and vLLM read."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from recipemgr.adapters.transformers.rounded import RoundedWeights, own_tensors
from recipemgr.errors import UserError, require
from recipemgr.quantization.coverage import Use
from recipemgr.quantization.policy import Format
from recipemgr.storage.packing import rounded

FIELD, _METHOD = "quantization_config", "compressed-tensors"
_SCALE = "weight_scale"
_PARTS = ("weight", "weight_packed", "weight_shape", _SCALE, "weight_zero_point")
_INPUT_PARTS = ("input_scale", "input_zero_point")


def _library(part: str) -> Any:
    return require(f"compressed_tensors.{part}", "integers")


@dataclass
class Stored:
    """The tensors to write, and by the name of each layer that is packed, its scheme."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    schemes: dict[str, Any] = field(default_factory=dict)


def stored(model: nn.Module, rounding: RoundedWeights, *, pack: bool) -> Stored:
    """Round the quantized weights. With ``pack``, make integers of those that the format holds."""
    own, result = own_tensors(model), Stored()
    names_of = Counter(map(id, own.values()))
    as_floats: dict[Tensor, Tensor] = {}
    for key, tensor in own.items():
        if (use := rounding.use_of(model, key, tensor)) is None:
            result.tensors[key] = tensor.detach()
        elif pack and names_of[id(tensor)] == 1 and _can_hold(use):
            layer = key.removesuffix(".weight")
            result.schemes[layer], parts = _packed_layer(use, use.holder not in rounding.uncalled)
            result.tensors |= {f"{layer}.{name}": part for name, part in parts.items()}
        else:
            if tensor not in as_floats:  # tied weights stay tied
                as_floats[tensor] = rounded(tensor, use)
            result.tensors[key] = as_floats[tensor]
    return result


def _can_hold(use: Use) -> bool:
    form, layer = use.format, use.quantizer.module
    if (
        not isinstance(layer, nn.Linear)
        or use.setup.plan.norm is not None
        or use.setup.plan.balanced
    ):
        return False
    return layer.in_features % (form.group_size or 1) == 0


def _packed_layer(use: Use, is_called: bool) -> tuple[Any, dict[str, Tensor]]:
    """Return a Linear's scheme and tensors. Its input is rounded too, if the format has a way."""
    points, form = use.grid_of(use.weight), use.format
    shape = (1,) if points.scale.numel() == 1 and not form.per_channel else (len(use.weight), -1)
    parts = {
        "weight": points.steps(use.weight.detach().float()) * points.spread(use.weight).scale,
        _SCALE: points.scale.reshape(shape).clone(),
        "weight_zero_point": points.zero.reshape(shape).to(torch.int8),
    }
    fields = {"weights": _arguments(form), "format": "pack-quantized"}
    inputs = use.quantizer.activations().get("input0")
    if inputs is not None and inputs.axis is None:
        # Of the integer formats, vLLM runs quantized inputs only with this one, at any width.
        fields["format"] = "int-quantized"
        if is_called:
            fields["input_activations"] = _arguments(inputs.format)
        if is_called and inputs.grid is not None:
            parts["input_scale"] = inputs.grid.scale.reshape(1).clone()
            parts["input_zero_point"] = inputs.grid.zero.reshape(1).to(torch.int8)
    scheme = _library("quantization").QuantizationScheme(targets=[], **fields)
    return scheme, _compressor(scheme.format).compress(parts, scheme)


def _compressor(form: Any) -> Any:
    name = getattr(form, "value", form)
    return _library("compressors").BaseCompressor.get_value_from_registry(name)


def _arguments(form: Format) -> dict[str, Any]:
    strategies = {"group": form.group_size, "token": form.per_token, "channel": form.per_channel}
    return {
        "num_bits": form.bits,
        "symmetric": form.symmetric,
        "strategy": next((name for name, applies in strategies.items() if applies), "tensor"),
        "group_size": form.group_size,
        "dynamic": form.dynamic,
    }


def configs_for(model: Any, schemes: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Build the entries of config.json that could say how the layers are packed, the best first."""
    layers: dict[str, set[str]] = defaultdict(set)
    for name, scheme in schemes.items():
        layers[scheme.model_dump_json()].add(name)
    groups = {}
    for number, own in enumerate(layers.values()):
        update = {"targets": _targets(model, own)}
        groups[f"group_{number}"] = schemes[min(own)].model_copy(update=update)
    formats = {scheme.format for scheme in groups.values()}
    linear = [name for name, layer in model.named_modules() if isinstance(layer, nn.Linear)]
    config = _library("quantization").QuantizationConfig(
        config_groups=groups,
        format=formats.pop() if len(formats) == 1 else "mixed-precision",
        quantization_status="compressed",
        ignore=[name for name in linear if name not in schemes],
    )
    entry = {**config.model_dump(mode="json"), "version": _library("version").__version__}
    if len(groups) > 1 or groups["group_0"].input_activations is not None:
        return [entry]
    # Transformers can unpack one scheme of weights while it loads. Otherwise it waits for the
    # whole model's first call, and code that reads a weight before that, as generate may, fails.
    return [entry | {"dequantize": True}, entry]


def _targets(model: Any, layers: Collection[str]) -> list[str]:
    """Name these layers in a way that holds under another head too, and in a tower alone.

    Transformers then adds or drops a prefix in the weights' names, but not in the targets. So a
    layer in a block is named from its list of blocks on, unless other layers have that ending too.
    """
    prefix = f"{model.base_model_prefix}."
    others = {name for name, _ in model.named_modules() if name not in layers}
    taken = {ending for name in others for ending in _endings(name)}
    targets = []
    for name in sorted(layers):
        endings = _endings(name)
        in_blocks = [ending for ending in endings if re.match(r"\w+\.\d+\.", ending)]
        shortest = in_blocks[0] if in_blocks else name.removeprefix(prefix)
        free = [ending for ending in endings if ending not in taken and ending.endswith(shortest)]
        if not free or free[-1] != shortest:
            targets.append(name)  # vLLM translates a whole name to its own, but not a pattern
        if free and in_blocks:
            targets.append(rf"re:(.*\.)?{re.escape(free[-1])}$")
        elif free:  # a new head may well have a layer with such a short ending
            targets.append(rf"re:({re.escape(prefix)})?{re.escape(free[-1])}$")
    return _merged(targets)


def _merged(targets: list[str]) -> list[str]:
    """Join the patterns that differ only in a block's number, as each is tried on every layer."""
    numbers: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for target in targets:
        found = re.fullmatch(r"(re:.*?\\\.)(\d+)(\\\..*)", target)
        before, number, after = found.groups() if found else (target, "", "")
        numbers[before, after][number] = None
    return [f"{a}({'|'.join(own)}){b}" if b else a for (a, b), own in numbers.items()]


def _endings(name: str) -> list[str]:
    """List ``a.b.c``, ``b.c`` and ``c``."""
    parts = name.split(".")
    return [".".join(parts[start:]) for start in range(len(parts))]


def is_packed(config: Mapping[str, Any]) -> bool:
    return bool((config.get(FIELD) or {}).get("quant_method") == _METHOD)


def unpacked(tensors: Mapping[str, Tensor], config: Mapping[str, Any]) -> dict[str, Tensor]:
    """Turn the packed layers into float32 weights, which hold each point of a grid exactly."""
    build, matches = _library("quantization").QuantizationScheme, _library("utils").match_name
    groups = [build.model_validate(group) for group in config[FIELD]["config_groups"].values()]
    state = dict(tensors)
    for layer in [key.rpartition(".")[0] for key in tensors if key.endswith(f".{_SCALE}")]:
        found = (group for group in groups if any(matches(layer, t) for t in group.targets))
        if (scheme := next(found, None)) is None:
            raise UserError(f"the folder is damaged: its config does not say how {layer} is packed")
        keys = {part: f"{layer}.{part}" for part in (*_PARTS, *_INPUT_PARTS)}
        parts = {part: state.pop(key) for part, key in keys.items() if key in state}
        state[keys["weight"]] = _compressor(scheme.format).decompress(parts, scheme)["weight"]
    return state


def weight_of(layer: nn.Module) -> Tensor:
    """Return the weight of a layer that plain ``from_pretrained`` has left packed."""
    scheme: Any = layer.quantization_scheme
    weight: Tensor = _compressor(scheme.format).decompress(layer.state_dict(), scheme)["weight"]
    return weight
