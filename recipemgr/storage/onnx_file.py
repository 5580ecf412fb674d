"""What an exported file holds, read without its model."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from recipemgr.errors import UserError, require
from recipemgr.quantization import is_quantizer_key
from recipemgr.report import LayerReport, SparsityReport
from recipemgr.storage.compact import is_compact, read_compact
from recipemgr.utils.files import StrPath
from recipemgr.utils.onnx_metadata import ABOUT, BITS

_WEIGHT_OPERAND = {"Conv": 1, "ConvTranspose": 1, "Gemm": 1, "MatMul": 1, "Gather": 0}
_WEIGHT_OPERAND |= {"QLinearConv": 3, "QLinearMatMul": 3, "ConvInteger": 1, "MatMulInteger": 1}
_ON_THE_WAY = ("DequantizeLinear", "QuantizeLinear", "Cast", "Transpose", "Split", "Slice")


@dataclass(frozen=True)
class Contents:
    """All but the first two are known only of a file that ``recipemgr export`` wrote."""

    kind: Literal["onnx", "compact"]
    report: SparsityReport
    recipe: str | None = None
    phase: str | None = None
    epoch: float | None = None
    arch_key: str | None = None


def read_file(path: StrPath) -> Contents | None:
    """None if it is neither an ONNX file nor a compact one."""
    path = Path(path).expanduser()
    if is_compact(path):
        saved = read_compact(path)
        return _contents("compact", _compact_layers(saved.state_dict, saved.saved), saved.saved)
    return _read_onnx(path) if _looks_like_onnx(path) else None


def _contents(
    kind: Literal["onnx", "compact"], layers: Iterator[LayerReport], about: Mapping[str, Any]
) -> Contents:
    known = {field.name: about.get(field.name) for field in dataclasses.fields(Contents)[2:]}
    return Contents(kind, SparsityReport(tuple(layers)), **known)


def _compact_layers(state: Mapping[str, Any], about: Mapping[str, Any]) -> Iterator[LayerReport]:
    for key, tensor in state.items():
        is_weight = tensor.dim() > 1 and "weight" in key.rpartition(".")[2]
        if is_weight and key not in about["aliases"] and not is_quantizer_key(key):
            zeros, bits = int((tensor == 0).sum()), about["bits"].get(key)
            yield LayerReport(key, tuple(tensor.shape), tensor.numel(), zeros, bits)


def _looks_like_onnx(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(9)
    # A model begins with its first field, the IR version.
    return path.suffix.lower() == ".onnx" or (start[:1] == b"\x08" and start[8:] != b"{")


def _read_onnx(path: Path) -> Contents:
    ir = require("onnx_ir", "onnx")
    try:
        model = ir.load(path, format="protobuf")
        if not model.graph.outputs or not model.opset_imports:
            raise ValueError("it has no graph")
        about = json.loads(model.metadata_props.get(ABOUT, "{}"))
        return _contents("onnx", _onnx_layers(model.graph), about)
    except Exception as error:  # a parser fed with damaged bytes may raise anything
        raise UserError(f"{path} is damaged, cut short, or not an ONNX file") from error


def _onnx_layers(graph: Any) -> Iterator[LayerReport]:
    seen = set()
    for node in graph.all_nodes():
        if node.op_type not in _WEIGHT_OPERAND:
            continue
        value, zero = _origin(node.inputs[_WEIGHT_OPERAND[node.op_type]])
        if value.const_value is None or value.name in seen:
            continue
        seen.add(value.name)
        weight = value.const_value.numpy()
        is_table = node.op_type == "Gather" and not value.name.endswith("weight")
        if weight.ndim > 1 and not is_table:
            bits = None if value.dtype.is_floating_point() else value.dtype.bitwidth
            bits = int(value.metadata_props.get(BITS, 0)) or bits
            zeros = int((weight == (zero(weight.ndim) if bits else 0)).sum())
            yield LayerReport(value.name, weight.shape, weight.size, zeros, bits)


def _origin(value: Any) -> tuple[Any, Any]:
    """The stored tensor that ``value`` is made of, and a function from its rank to its zero."""
    zero, axis = None, 0
    while (node := value.producer()) is not None:
        widens = node.op_type == "Add" and node.inputs[1].name.startswith("unsigned_offset")
        if node.op_type not in _ON_THE_WAY and not widens:
            break
        if node.op_type == "DequantizeLinear" and len(node.inputs) > 2 and node.inputs[2]:
            known = node.inputs[2].const_value
            zero = None if known is None else known.numpy().astype(int)
            axis = node.attributes.get_int("axis", 1)
        if widens and zero is not None:
            zero = zero - 128
        value = node.inputs[0]
    return (
        value,
        lambda rank: 0 if zero is None else zero.reshape(-1, *[1] * (rank - 1 - axis % rank)),
    )
