"""inspect says of a file what sparsity_report says of its model."""

import pytest
import torch
from torch import nn

from recipemgr import export_onnx, save_checkpoint, save_compact, sparsity_report
from tests.recipe.samples import prune, quantize, span
from tests.toys import Training, batch

RECIPE = (
    prune(0, 1)
    + quantize(2, ignore="fc2")
    + quantize(3, scheme_overrides="{fc2: {weights: {num_bits: 4, symmetric: true}}}")
    + span(0, 4)
)


def by_layer(data):
    return [
        (layer["name"], layer["total"], layer["zeros"], layer["bits"]) for layer in data["layers"]
    ]


@pytest.mark.parametrize(
    ("step", "phase", "bits"),
    [(6, "pruned", [None, None]), (10, None, [8, None]), (16, "pruned_quantized", [8, 4])],
)
def test_a_checkpoint(cli, tmp_path, step, phase, bits):
    run = Training(RECIPE).until(step)
    save_checkpoint("checkpoint.pth", run.model, run.manager)
    data = cli("inspect", ".", "--json").data
    assert by_layer(data) == by_layer(sparsity_report(run.model).to_dict())
    assert [layer["bits"] for layer in data["layers"]] == bits
    assert (data["kind"], data["epoch"], data["phase"]) == ("checkpoint", step / 4, phase)
    assert data["recipe"] == str(run.manager)
    assert data["size"] == (tmp_path / "checkpoint.pth").stat().st_size


@pytest.mark.parametrize("kind", ["checkpoint", "compact"])
def test_only_the_weights_of_layers_count(cli, kind):
    layers = nn.Linear(4, 4), nn.Linear(4, 4), nn.LayerNorm((8, 4), bias=False), nn.GRU(4, 2)
    model = nn.Sequential(*layers)
    model[1].weight = nn.init.eye_(model[0].weight)
    model.register_buffer("class_weights", torch.ones(3, 3))
    if kind == "compact":
        save_compact(model, "model")
    else:
        save_checkpoint("model", model, None)
    found = by_layer(cli("inspect", "model", "--json").data)
    assert found == by_layer(sparsity_report(model).to_dict())
    assert [name for name, *_ in found] == ["0.weight", "3.weight_ih_l0", "3.weight_hh_l0"]


def test_the_text(cli):
    run = Training(RECIPE).until(16)
    save_checkpoint("model.pth", run.model, run.manager, arch_key="\x1b[2J")
    shown = cli("inspect", "model.pth").out
    for part in ("pruned_quantized", "80.08%  INT8", "INT4", "  - !GMPruningModifier", r"\x1b[2J"):
        assert part in shown


@pytest.mark.parametrize("kind", ["compact", "onnx"])
def test_an_exported_file(cli, kind):
    run = Training(prune(0, 1) + quantize(1) + span(0, 2)).until(8)
    run.manager.finalize()
    if kind == "compact":
        save_compact(run.model, "model")
    else:
        export_onnx(run.model.eval(), batch(run.model, 0)[0], "model")
    data = cli("inspect", "model", "--json").data
    assert (data["kind"], [layer["bits"] for layer in data["layers"]]) == (kind, [8, 8])
    assert data["sparsity"] == pytest.approx(0.8, abs=0.01)


def test_plain_weights_count_a_tied_one_once(cli):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.LayerNorm((2, 4)))
    model[1].weight = model[0].weight
    torch.save(model.state_dict(), "weights.pt")
    data = cli("inspect", "weights.pt", "--json").data
    assert (data["kind"], by_layer(data)) == ("weights", [("0.weight", 16, 0, None)])


def test_a_one_shot_checkpoint_has_no_epoch(cli):
    run = Training(prune(0, 1))
    run.manager.apply(run.model)
    save_checkpoint("model.pth", run.model, run.manager)
    data = cli("inspect", "model.pth", "--json").data
    assert (data["epoch"], data["phase"]) == (None, "pruned")


@pytest.mark.parametrize("name", ["text.pth", "text.onnx", "text.safetensors", "missing.pth", "."])
def test_what_is_no_model_is_refused(cli, saved, name):
    if name.startswith("text"):
        saved("not a model", name)
    assert cli("inspect", name, status=2).err.startswith(f"error: {name}")
