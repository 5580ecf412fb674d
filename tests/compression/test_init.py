"""init writes a recipe that passes check, reaches its sparsity and spares the right layers."""

import pytest
import torch
from torch import nn

from recipemgr import ScheduledModifierManager, shrink, sparsity_report
from recipemgr.adapters.torchvision import build_model, load_classifier, train
from recipemgr.compression.gradual import share_out
from recipemgr.compression.levers.channels import Width
from recipemgr.compression.plan import CompressionPlan
from recipemgr.compression.sensitivity import BLOCK4, CHANNEL, UNSTRUCTURED, LayerPruning
from recipemgr.compression.sparing import sort_layers
from recipemgr.compression.training_text import recipe_for_plan, recipe_for_sparsity
from recipemgr.errors import UserError
from recipemgr.model.names import Targets
from recipemgr.recipe import load
from recipemgr.recipe.preview.review import review
from recipemgr.utils.progress import Reporter
from tests.recipe.samples import span
from tests.tasks.images.runs import album, short
from tests.toys import assert_same, one_shot, snapshot


@pytest.mark.parametrize(
    ("arch_key", "sparsity"), [("small_cnn", 0.9), ("lenet_300_100", 0.98), ("mobilenet_v2", 0.8)]
)
def test_the_recipe_is_clean_and_reaches_its_sparsity(cli, tmp_path, arch_key, sparsity):
    cli("init", "--arch-key", arch_key, "--sparsity", sparsity, "--epochs", 7, "--output", "r.yaml")
    checked = cli("check", "r.yaml", "--arch-key", arch_key, "--json").data
    assert (checked["warnings"], checked["epochs"]) == ([], 7)
    assert len((tmp_path / "r.yaml").read_text().splitlines()) < 60
    model = one_shot("r.yaml", build_model(arch_key))
    assert sparsity_report(model).sparsity == pytest.approx(sparsity, abs=1e-4)
    convs = [layer for layer in model.modules() if isinstance(layer, nn.Conv2d)]
    assert all(conv.weight.all() for conv in convs[:1] + [c for c in convs if c.groups > 1])


def test_it_recovers_and_then_quantizes(cli):
    recipe = load(cli("init", "--arch-key", "small_cnn", "--epochs", 10, "--quantize").out)
    assert [recipe.phase(e) for e in (0, 3, 7, 10)] == ["dense", None, "pruned", "pruned_quantized"]


def test_the_recipe_trains_a_good_model(cli):
    text = cli("init", "--arch-key", "small_cnn", "--epochs", 6, "--quantize", "--json").data[
        "recipe"
    ]
    result = train(recipe=text, dataset="digits", arch_key="small_cnn", quiet=True)
    assert (result.sparsity, result.quantized) == (pytest.approx(0.9, abs=1e-3), True)
    assert result.top1 > 95


@pytest.mark.parametrize(
    "model",
    [
        nn.Linear(10, 10),
        nn.Conv2d(4, 4, 5, groups=4),
        nn.Sequential(nn.Embedding(100, 8), nn.TransformerEncoderLayer(8, 2, 16), nn.Linear(8, 2)),
        nn.ModuleDict({name: nn.Linear(9, 9) for name in ("a: b", "#1", "[2]", "\xe9", "3")}),
    ],
    ids=lambda model: type(model).__name__,
)
def test_any_model_gets_a_recipe(model):
    targets = Targets(model)
    layers = sort_layers(targets, 0.8)
    for shares in (None, dict.fromkeys(layers.pruned, 0.8)):
        found = review(recipe_for_sparsity(targets, layers, 0.8, 1, shares=shares), model=model)
        assert found.faults == found.warnings == []
        assert found.effects.final_sparsity == pytest.approx(0.8, abs=0.02)


def test_a_stem_that_cannot_be_spared_is_pruned_with_a_warning():
    targets = Targets(nn.Sequential(nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3), nn.Conv2d(8, 8, 1)))
    with pytest.warns(UserWarning, match="cannot spare the stem"):
        assert "0.weight" in sort_layers(targets, 0.9).pruned
    with pytest.raises(UserError, match="no prunable weights"):
        sort_layers(Targets(nn.LayerNorm(3)), 0.9)


class Branches(nn.Module):
    """Two layers alike in all but how much the output hears of them."""

    def __init__(self):
        super().__init__()
        self.loud, self.quiet, self.head = nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, 2)

    def forward(self, x):
        return self.head(self.loud(x) + 0.05 * self.quiet(x))


def test_the_layer_that_matters_keeps_more_and_the_model_is_untouched():
    model = Branches().eval()
    before, layers = snapshot(model), sort_layers(Targets(model), 0.7)
    shares = share_out(model, layers, 0.7, torch.randn(256, 64).split(64), Reporter())
    assert shares["loud.weight"] < 0.6 < 0.85 < shares["quiet.weight"]
    assert sum(shares.values()) * 64 * 64 == pytest.approx(0.7 * (2 * 64 * 64 + 128))
    assert_same(model.state_dict(), before)
    with pytest.raises(UserError, match="infinite or NaN inputs"):
        share_out(model, layers, 0.7, [torch.full((4, 64), torch.nan)], Reporter())


def test_measuring_on_a_dataset_beats_an_even_share(cli):
    flags = {"dataset": "digits", "arch_key": "small_cnn", "quiet": True}
    train(recipe=span(0, 2), output_dir="run", **flags)
    options = "--weights run --dataset digits --sparsity 0.98 --epochs 1 --json"
    data = cli("init", *options.split()).data
    assert not review(data["recipe"]).warnings
    targets = Targets(load_classifier("run").model)
    layers = sort_layers(targets, 0.98)
    assert data["sparsities"].keys() == set(layers.pruned)
    even = recipe_for_sparsity(
        targets, layers, 0.98, 1, trained=True, shares=dict.fromkeys(layers.pruned, 0.98)
    )
    measured, even = (
        train(recipe=r, checkpoint_path="run", **flags) for r in (data["recipe"], even)
    )
    assert measured.sparsity == pytest.approx(0.98, abs=1e-3)
    assert measured.top1 > even.top1 + 5


def test_weights_of_other_classes_get_a_new_head(cli, tmp_path):
    torch.save(build_model("small_cnn", 1000, shape=(3, 32, 32)).state_dict(), "w.pth")
    flags = ("--arch-key", "small_cnn", "--weights", "w.pth", "--num-samples", 2)
    text = cli("init", *flags, "--dataset-path", album(tmp_path / "album"), "--sparsity", 0.6).out
    model = one_shot(text, build_model("small_cnn", 2, shape=(3, 32, 32)))
    assert sparsity_report(model).sparsity == pytest.approx(0.6, abs=1e-3)


@pytest.mark.parametrize("pattern", [UNSTRUCTURED, BLOCK4, CHANNEL])
def test_a_plan_is_reached_by_training_and_planned_as_a_whole(cli, saved, pattern):
    kept = {"conv2.weight": 4, "conv3.weight": 2}  # of ten
    settings = {"precision": {"conv1.weight": "float", "conv2.weight": "INT8"}}
    if pattern == CHANNEL:
        settings["channels"] = {"conv1": Width(4, 10), "conv2": Width(2, 10)}
    else:
        settings["zeros"] = {name: LayerPruning(pattern, 1 - n / 10) for name, n in kept.items()}
    targets = Targets(build_model("small_cnn"))
    text = recipe_for_plan(targets, CompressionPlan(settings), 2, False, "")
    assert review(text).warnings == []
    result = short(recipe=text, batch_size=8)
    layers = {layer.name: layer for layer in sparsity_report(result.model).layers}
    assert layers["conv3.weight"].sparsity == pytest.approx(0.8, abs=1e-3)
    assert (layers["conv1.weight"].quantized, layers["conv2.weight"].quantized) == (False, True)
    if pattern == CHANNEL:
        small = shrink(result.model, torch.randn(1, 1, 8, 8))
        assert (small.conv2.in_channels, small.conv3.in_channels) == (8, 8)
    else:
        overall = cli("plan", saved(text), "--json").data["overall_sparsity"]
        assert overall["values"][-1] == pytest.approx(result.sparsity, abs=1e-3)
        assert "overall sparsity" in cli("plan", saved(text), "--plot", "plan.png").out


def test_training_for_a_speedup_keeps_the_zeros_that_it_counts_on():
    model = build_model("small_cnn")
    model.conv2.weight.data[:, ::2] = 0
    plan = CompressionPlan({"zeros": {"conv3.weight": LayerPruning(UNSTRUCTURED, 0.8)}})
    text = recipe_for_plan(Targets(model), plan, 2, True, "", held=["conv2.weight"])
    assert review(text, model=model).warnings == []
    manager = ScheduledModifierManager.from_yaml(text)
    optimizer = manager.modify(model, torch.optim.SGD(model.parameters(), lr=0.1), 4)
    model(torch.randn(4, model.conv1.in_channels, 8, 8)).square().sum().backward()
    optimizer.step()
    assert not model.conv2.weight[:, ::2].any()


@pytest.mark.slow
def test_a_speedup_needs_neither_weights_nor_data(cli):
    data = cli("init", "--arch-key", "small_cnn", "--speedup", 1.1, "--epochs", 7, "--json").data
    found = review(data["recipe"], model=build_model("small_cnn", shape=(3, 32, 32)))
    assert found.faults == found.warnings == []
    assert load(data["recipe"]).max_epochs == 7
    assert data["sparsities"] or "QuantizationModifier" in data["recipe"]


def test_a_file_is_replaced_only_on_request(cli, saved):
    path = saved("mine")
    assert "--force" in cli("init", "--arch-key", "small_cnn", "--output", path, status=2).err
    assert path.read_text() == "mine"
    cli("init", "--arch-key", "small_cnn", "--output", path, "--force")
    assert load(path).max_epochs == 30


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("", "--arch-key"),
        ("--arch-key small_cnn --sparsity 90", "write 0.9"),
        ("--arch-key small_cnn --sparsity nan", "--sparsity"),
        ("--arch-key small_cnn --epochs 0", "--epochs"),
        ("--arch-key small_cnn --output r.txt", ".yaml"),
        ("--arch-key small_cnn --dataset digits", "--checkpoint-path"),
        ("--arch-key small_cnn --num-samples 8", "--dataset"),
        ("--weights none.pth", "none.pth"),
        ("--weights none.pth --dataset digits --num-classes 3", "leave out"),
        ("--arch-key small_cnn --sparsity 0.5 --speedup 2", "not both"),
        ("--arch-key small_cnn --speedup 0.5", "--speedup"),
        ("--arch-key small_cnn --runtime engine", "needs --speedup"),
    ],
)
def test_bad_options(cli, tmp_path, options, cause):
    assert cause in cli("init", *options.split(), status=2).err
    assert not list(tmp_path.iterdir())
