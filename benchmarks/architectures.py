"""The models that the engine is timed on, and a folder that keeps their files between runs.

Only time is measured, so the image models have random weights. Each model is exported once in
float and once in INT8. A sparse file is one of those with the smallest weights of each layer set
to zero. The stem, depthwise layers and embeddings stay dense.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from benchmarks import peers
from recipemgr.utils.openvino import Feeds

DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


@dataclass(frozen=True)
class Architecture:
    """A way to build a model, and to make inputs for it.

    Attributes:
        inputs: Makes the inputs for a batch size and one of ``sizes``.
        sizes: The side of an image or the length of a sequence. The usual one comes first.
        varying: The axes of each input that the size sets, if there are several sizes.
    """

    build: Callable[[], Any]
    inputs: Callable[[int, int], Feeds]
    sizes: Sequence[int]
    varying: Sequence[int] = ()


def images(batch: int, side: int) -> Feeds:
    return {"x": np.random.default_rng(0).standard_normal((batch, 3, side, side), np.float32)}


def tokens(batch: int, length: int) -> Feeds:
    """Make random tokens with no padding, so that there is none for the engine to skip."""
    ids = np.random.default_rng(0).integers(1000, 20000, (batch, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)}


def spectrograms(batch: int, frames: int) -> Feeds:
    features = np.random.default_rng(0).standard_normal((batch, 80, frames), np.float32)
    return {"input_features": features}


def _torchvision(name: str) -> Any:
    from torchvision import models

    from benchmarks.workloads import as_if_trained

    return as_if_trained(models.get_model(name))


def _vit() -> Any:
    import timm

    return timm.create_model("vit_small_patch16_224")


def _yolo() -> Any:
    import tempfile

    from benchmarks.shapes import offline_yolo
    from benchmarks.workloads import as_if_trained

    model = offline_yolo(Path(tempfile.mkdtemp()))("yolov8n.yaml").model
    as_if_trained(model.train())
    model.model[-1].export, model.model[-1].format = True, "onnx"
    return model


def _classifier() -> Any:
    from transformers import AutoModelForSequenceClassification

    return AutoModelForSequenceClassification.from_pretrained(DISTILBERT)


def _sentence_encoder() -> Any:
    import torch
    from transformers import AutoModel

    class MeanPooled(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.encoder = AutoModel.from_pretrained(MINILM, add_pooling_layer=False)

        def forward(self, input_ids: Any, attention_mask: Any) -> Any:
            states = self.encoder(input_ids, attention_mask).last_hidden_state
            mask = attention_mask[..., None].float()
            return torch.nn.functional.normalize((states * mask).sum(1) / mask.sum(1))

    return MeanPooled()


def _whisper() -> Any:
    from transformers import WhisperConfig
    from transformers.models.whisper.modeling_whisper import WhisperEncoder

    return WhisperEncoder(WhisperConfig())  # whose defaults are those of whisper-tiny


def _cnn(name: str) -> Architecture:
    return Architecture(functools.partial(_torchvision, name), images, (224, 96, 448), (2, 3))


ARCHITECTURES = {
    "ResNet-50": _cnn("resnet50"),
    "MobileNetV2": _cnn("mobilenet_v2"),
    "DistilBERT": Architecture(_classifier, tokens, (128, 16, 384), (1,)),
    "MiniLM": Architecture(_sentence_encoder, tokens, (128, 16, 384), (1,)),
    "ResNet-18": _cnn("resnet18"),
    "MobileNetV3": _cnn("mobilenet_v3_large"),
    "EfficientNet-B0": _cnn("efficientnet_b0"),
    "ConvNeXt-T": _cnn("convnext_tiny"),
    "ViT-S": Architecture(_vit, images, (224,)),
    "YOLOv8n": Architecture(_yolo, images, (320,)),
    "Whisper-tiny": Architecture(_whisper, spectrograms, (3000,)),
}


class Files:
    """The files of one architecture. Each is made when it is first asked for."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name, self.folder, self._architecture = name, folder / name, ARCHITECTURES[name]
        self.sizes = self._architecture.sizes
        self.folder.mkdir(parents=True, exist_ok=True)

    def inputs(self, batch: int = 1, size: int | None = None) -> Feeds:
        return self._architecture.inputs(batch, size or self.sizes[0])

    def exported(self, kind: str = "int8") -> Path:
        """Return the dense file in ``float`` or ``int8``, as ``export_onnx`` writes it."""
        if not (path := self.folder / f"{kind}.onnx").exists():
            import torch

            from recipemgr import ScheduledModifierManager, export_onnx

            torch.manual_seed(0)
            model = self._architecture.build().eval()
            example = {name: torch.from_numpy(array) for name, array in self.inputs().items()}
            if kind == "int8":
                manager = ScheduledModifierManager.from_yaml("int8")
                manager.apply(model, calibration_dataloader=[example])
            axes = dict.fromkeys(example, self._architecture.varying)
            export_onnx(model, example, path, input_names=list(example), dynamic_axes=axes)
        return path

    def sparse(self, sparsity: float, block: int = 4, kind: str = "int8") -> Path:
        """Return the file with zeros in blocks of so many neighbouring inputs."""
        if not sparsity:
            return self.exported(kind)
        if not (path := self.folder / f"{kind}-{100 * sparsity:.0f}-block{block}.onnx").exists():
            model = onnx.load(self.exported(kind))
            for tensor, axis in _prunable(model.graph):
                codes = np.moveaxis(numpy_helper.to_array(tensor), axis, -1)
                pruned = np.moveaxis(_pruned(codes, sparsity, block), -1, axis)
                tensor.raw_data = pruned.tobytes()
            onnx.save(model, path)
        return path

    def of_peers(self) -> dict[str, Path]:
        return peers.quantized_by_peers(self.exported("float"), [self.inputs()], self.folder, True)


def _prunable(graph: onnx.GraphProto) -> Iterator[tuple[onnx.TensorProto, int]]:
    """Yield the weights of each layer, with the axis of their inputs."""
    sources = {node.output[0]: node.input[0] for node in graph.node if node.input}
    gathered = {node.input[0] for node in graph.node if node.op_type == "Gather"}
    for choice in (node for node in graph.node if node.op_type == "If"):  # of the guard
        sources[choice.output[0]] = choice.attribute[0].g.node[0].input[0]
    tensors = {tensor.name: tensor for tensor in graph.initializer if len(tensor.dims) > 1}
    for node in graph.node:
        if node.op_type in ("Conv", "Gemm", "MatMul", "MatMulInteger"):
            name = node.input[1]
            while name in sources:
                name = sources[name]
            is_transposed = any(a.name == "transB" and a.i for a in node.attribute)
            axis = int(node.op_type == "Conv" or is_transposed)
            if name in tensors.keys() - gathered and tensors[name].dims[axis] % 4 == 0:
                yield tensors[name], axis


def _pruned(codes: np.ndarray, sparsity: float, block: int) -> np.ndarray:
    blocks = codes.reshape(-1, block)
    scores = np.abs(blocks.astype(np.float32)).sum(axis=1)
    if codes.dtype == np.int8:  # which has many ties
        scores += np.random.default_rng(0).random(len(blocks), np.float32)
    return (blocks * (scores > np.quantile(scores, sparsity))[:, None]).reshape(codes.shape)
