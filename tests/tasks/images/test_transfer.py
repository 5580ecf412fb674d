import shutil

import pytest
import safetensors.torch
import torch

from recipemgr import ScheduledModifierManager, save_compact, sparsity_report
from recipemgr.adapters.torchvision import build_model, load_classifier, train
from recipemgr.errors import UserError
from tests.tasks.images.runs import album, assert_same, command, saved, short

BACKBONE = ("conv1.weight", "conv2.weight", "conv3.weight")


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return album(tmp_path_factory.mktemp("photos"), ("cat", "dog", "fox"))


@pytest.mark.parametrize("recipe", ["transfer", "transfer-quantize"])
@pytest.mark.parametrize("phase", ["pruned", "pruned_quantized"])
def test_no_zero_is_revived(recipe, phase, finished, photos, tmp_path):
    source = finished / f"checkpoint-best-{phase}.pth"
    done = command(
        *("train", "--recipe", recipe, "--checkpoint-path", source, "--dataset-path", photos),
        *("--recipe-args", "num_epochs=5", "-b", 6, "--cache-dataset", "--output-dir", tmp_path),
    )
    assert done.status == 0, done.err
    before, after = saved(source), saved(tmp_path)
    for name in BACKBONE:
        assert torch.equal(after["state_dict"][name] == 0, before["state_dict"][name] == 0)
        assert not torch.equal(after["state_dict"][name], before["state_dict"][name])
    assert after["state_dict"]["fc.weight"].count_nonzero() == 3 * 120
    assert after["class_names"] == ["cat", "dog", "fox"]
    assert after["preprocessing"] == before["preprocessing"]
    assert after["manager"]["step"] == 5 * 3
    composed = ScheduledModifierManager.from_yaml(after["recipe"])
    assert (composed.num_stages(), composed.max_epochs, after["clock"]["epoch"]) == (2, 11, 11)

    quantized = "quantize" in recipe + phase
    layers = sparsity_report(load_classifier(tmp_path).model).layers
    assert [layer.quantized for layer in layers] == [quantized] * 4
    assert after["phase"] == "pruned" + "_quantized" * quantized
    if not quantized:
        build_model("small_cnn", 3).load_state_dict(after["state_dict"])


def test_a_transfer_resumes_without_its_source_and_transfers_again(finished, photos, tmp_path):
    source = shutil.copy(finished / "checkpoint.pth", tmp_path / "source.pth")
    recipe = {"recipe": "transfer-quantize", "rescale_epochs": 3, "quiet": True, "workers": 0}
    whole = train(**recipe, checkpoint_path=source, dataset_path=photos, output_dir=tmp_path / "a")
    source.unlink()
    assert_same(train(resume=tmp_path / "a").model.state_dict(), whole.model.state_dict())
    again = short(**recipe, checkpoint_path=whole.checkpoint, output_dir=tmp_path / "b")
    assert torch.equal(again.model.conv3.weight == 0, whole.model.conv3.weight == 0)
    assert ScheduledModifierManager.from_yaml(saved(tmp_path / "b")["recipe"]).num_stages() == 3


def test_the_head_stays_for_the_same_classes(finished):
    result = short(recipe="transfer", rescale_epochs=1, checkpoint_path=finished)
    assert result.sparsity == 0.9
    assert result.top1 > 80


@pytest.mark.parametrize("recipe", [None, "int8"])
def test_zeros_stay_without_a_recipe_that_holds_them(recipe, finished, tmp_path):
    source = finished / "checkpoint-best-pruned.pth"
    short(checkpoint_path=source, recipe=recipe, epochs=1, output_dir=tmp_path)
    assert short(resume=tmp_path, epochs=2).sparsity >= 0.9


def test_a_compact_file_is_a_starting_point_too(finished, tmp_path):
    save_compact(load_classifier(finished).model, path := tmp_path / "model.safetensors")
    result = short(recipe="transfer", rescale_epochs=1, checkpoint_path=path)
    assert result.quantized
    assert result.sparsity >= 0.9


@pytest.mark.parametrize(
    "save",
    [
        torch.save,
        safetensors.torch.save_file,
        lambda state, path: torch.save({"model": state, "epoch": 3}, path),
        lambda state, path: torch.save({f"module.{k}": v for k, v in state.items()}, path),
    ],
)
def test_plain_weights_are_a_starting_point(save, tmp_path):
    model = build_model("small_cnn", 1000)
    save(model.state_dict(), path := tmp_path / "weights")
    result = short(checkpoint_path=path, lr=0)
    assert torch.equal(result.model.conv2.weight, model.conv2.weight)
    assert result.model.fc.out_features == 10
    with pytest.raises(UserError, match="arch_key: needed"):
        short(checkpoint_path=path, arch_key=None)
    with pytest.raises(UserError, match="does not fit this model"):
        short(checkpoint_path=path, arch_key="lenet_300_100")


def test_pretrained_weights_bring_their_own_preprocessing(photos, tmp_path, monkeypatch):
    """torchvision finds the file in its cache, and so downloads nothing."""
    from torchvision.models import SqueezeNet1_1_Weights

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    cached = tmp_path / "hub" / "checkpoints" / SqueezeNet1_1_Weights.DEFAULT.url.split("/")[-1]
    cached.parent.mkdir(parents=True)
    torch.save((model := build_model("squeezenet1_1")).state_dict(), cached)
    settings = {"dataset_path": photos, "train_crop_size": 56, "workers": 0, "lr": 0, "epochs": 1}
    result = short(arch_key="squeezenet1_1", pretrained=True, output_dir=tmp_path, **settings)
    assert_same(result.model.features.state_dict(), model.features.state_dict())
    steps = saved(tmp_path)["preprocessing"]
    assert (steps["val_resize_size"], steps["val_crop_size"], steps["augment"]) == (64, 56, "crop")
    assert steps["rgb_mean"] == (0.485, 0.456, 0.406)


@pytest.mark.parametrize(
    ("recipe", "arch_key", "dense", "sparsity"),
    [
        ("resnet50", "resnet18", "conv1.weight", 0.9),
        ("mobilenet-v2", "mobilenet_v2", "features.2.conv.1.0.weight", 0.7),
        ("prune-2-4", "small_cnn", "conv1.weight", 0.5),
    ],
)
def test_a_bundled_recipe_reaches_its_target(recipe, arch_key, dense, sparsity):
    model, manager = build_model(arch_key, 10), ScheduledModifierManager.from_yaml(recipe)
    manager.apply(
        model, calibration_dataloader=[torch.randn(2, 1 if "cnn" in arch_key else 3, 8, 8)]
    )
    report = sparsity_report(model)
    assert report.sparsity == pytest.approx(sparsity, abs=0.04)
    assert report.quantized == (recipe != "prune-2-4")
    assert (
        dense is None
        or model.get_parameter(dense).count_nonzero() == model.get_parameter(dense).numel()
    )
