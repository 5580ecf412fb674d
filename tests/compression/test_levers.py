"""The most that all levers can do at once is still a recipe that applies and exports."""

from contextlib import closing

import pytest
import timm
import torch
import torchvision
import transformers

from recipemgr.compression.candidates import CandidateBuilder
from recipemgr.compression.levers.precision import _shares_among_int8
from recipemgr.compression.profiler import Profiler
from recipemgr.compression.progress import SearchProgress
from recipemgr.engine import runs_dense_int8
from recipemgr.utils.progress import Reporter


def bert():
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}
    config = transformers.BertConfig(vocab_size=50, num_hidden_layers=3, **sizes)
    masks = [torch.ones(8, n, dtype=torch.long).tril(n // 2) for n in (8, 24, 16, 12)]
    batches = [{"input_ids": torch.randint(50, m.shape), "attention_mask": m} for m in masks]
    return transformers.BertForSequenceClassification(config), batches


def vit():
    model = torchvision.models.VisionTransformer(32, 8, 3, 4, 128, 256, num_classes=5)
    torch.nn.init.normal_(model.heads.head.weight)
    return model, torch.randn(32, 3, 32, 32).split(8)


def resnet():
    sizes = {"layers": (2, 1, 1, 1), "channels": (32, 32, 64, 64), "zero_init_last": False}
    return timm.create_model("resnet18", num_classes=5, **sizes), torch.randn(32, 3, 64, 64).split(
        8
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "levers"),
    [(bert, {"heads"}), (vit, {"heads"}), (resnet, set())],
)
def test_levers_combine_in_one_recipe(build, levers):
    torch.manual_seed(0)
    model, batches = build()
    builder = CandidateBuilder(model, batches, batches[1])
    with closing(Profiler(builder, model, SearchProgress(Reporter(quiet=True)))) as profiler:
        table, used = profiler.table, set()
        assert {lever for lever, _ in table.options} == {"channels", "zeros", "precision", *levers}
        plans = [table.within_latency(share * profiler.base_timing.latency) for share in (0.5, 0)]
        for plan in plans:
            assert builder.reference.compare(builder.build(plan).model).shapes_match
            used |= plan.settings.keys()
        assert {"channels", "zeros", *levers} <= used
        assert profiler.measured_latency(plan) < 1


@pytest.mark.parametrize("runtime", ["engine", "onnxruntime"])
def test_a_transformers_float_layer_is_priced_as_the_runtime_runs_it(runtime):
    layers = torch.nn.Linear(64, 64), torch.nn.LayerNorm(64), torch.nn.Linear(64, 5)
    model, batches = torch.nn.Sequential(*layers), torch.randn(32, 3, 64).split(8)
    builder, progress = CandidateBuilder(model, batches), SearchProgress(Reporter(quiet=True))
    with closing(Profiler(builder, model, progress, runtime=runtime)) as profiler:
        halved = [name for name, share in _shares_among_int8(profiler).items() if share == 0.5]
    assert halved == ["0.weight"] * (runtime == "engine" and runs_dense_int8())


@pytest.mark.parametrize(
    ("runtime", "groups", "is_fused"),
    [("engine", 8, True), ("engine", 1, False), ("onnxruntime", 8, False)],
)
def test_only_depthwise_layers_in_the_engine_call_for_its_scheme(runtime, groups, is_fused):
    layers = torch.nn.Conv2d(3, 8, 1), torch.nn.SiLU(), torch.nn.Conv2d(8, 8, 3, groups=groups)
    model, batches = torch.nn.Sequential(*layers), torch.randn(32, 3, 8, 8).split(8)
    builder, progress = CandidateBuilder(model, batches), SearchProgress(Reporter(quiet=True))
    with closing(Profiler(builder, model, progress, runtime=runtime)) as profiler:
        recipe = builder.recipe(profiler.int8)
    assert ("target_hardware: engine" in recipe) == (is_fused and runs_dense_int8())
