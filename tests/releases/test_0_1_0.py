"""What release 0.1.0 stored opens whole, and gives the outputs that it gave then."""

import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch import nn

from recipemgr import load_checkpoint, sparsity_report
from recipemgr.adapters.torchvision import evaluate, load_classifier, predict
from recipemgr.adapters.transformers import RecipeCallback, load_pretrained
from tests.adapters.test_ultralytics import IMAGES, folder, yolo  # noqa: F401 (fixtures)
from tests.adapters.transformers import tiny
from tests.modifiers.contract.examples import LAST_STEP, example, training
from tests.toys import assert_same

FILES = Path(__file__).with_name("0.1.0")
OUTPUTS = torch.load(FILES / "outputs.pt")
STATES = torch.load(FILES / "manager-states.pt")


@pytest.mark.parametrize("name", ["quantized.pt", "removed.pt"])
def test_a_pickled_model(name):
    x, wanted = OUTPUTS[name]
    torch.testing.assert_close(torch.load(FILES / name, weights_only=False).eval()(x), wanted)


def test_a_pickled_model_of_the_release_before_with_a_removed_layer():
    model, x, wanted = torch.load(FILES.with_name("first") / "removed.pt", weights_only=False)
    torch.testing.assert_close(model(x), wanted)


def test_a_checkpoint_with_cut_channels_and_a_removed_layer():
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 8), nn.Linear(8, 2))
    load_checkpoint(FILES / "layout.pth", model)
    x, wanted = OUTPUTS["layout.pth"]
    assert model[0].out_features == 4
    torch.testing.assert_close(model(x), wanted)


@pytest.mark.parametrize("name", ["grouped.pth", "per-token.pth"])
def test_a_checkpoint_with_grouped_scales_or_ranges_for_each_token(name):
    load_checkpoint(FILES / name, model := tiny.llama(seed=1))
    torch.testing.assert_close(tiny.logits(model), OUTPUTS[name])


@pytest.mark.parametrize("name", ["removed-layers", "adapter"])
def test_a_hugging_face_folder(name):
    torch.testing.assert_close(tiny.logits(load_pretrained(FILES / name)), OUTPUTS[name])


def test_a_checkpoint_of_the_trainer_resumes(tmp_path):
    saved = shutil.copytree(FILES / "trainer-checkpoint", tmp_path / "checkpoint-2")
    model, callback = tiny.llama(seed=1), RecipeCallback(saved / "recipe.yaml")
    trainer = tiny.trainer_for(
        model, tmp_path, callback, max_steps=4, per_device_train_batch_size=4
    )
    trainer.train(resume_from_checkpoint=str(saved))
    assert callback.manager.epoch == 2
    assert sparsity_report(model).sparsity == pytest.approx(0.75)


@pytest.mark.parametrize("tag", STATES)
def test_a_state_of_the_manager(tag):
    run = training(example(tag), seed=1)
    run.manager.load_state_dict(STATES[tag])
    assert_same(run.manager.state_dict() | {"recipe": None}, STATES[tag] | {"recipe": None})
    assert run.until(LAST_STEP).losses


def test_a_checkpoint_of_train():
    found = load_classifier(FILES / "train.pth")
    assert evaluate(found.model, found.loader("digits")).top1 == pytest.approx(
        OUTPUTS["train.pth"], abs=0.3
    )


def test_the_metadata_of_an_onnx_file(tmp_path):
    Image.radial_gradient("L").resize((8, 8)).save(tmp_path / "digit.png")
    (found,) = predict(FILES / "classifier.onnx", tmp_path / "digit.png", top=2)
    assert list(found.classes) == OUTPUTS["classifier.onnx"]


def test_a_checkpoint_of_yolo(yolo):  # noqa: F811
    network = yolo(FILES / "yolo.pt").model.eval()
    assert network.recipe_state and sparsity_report(network).layers[1].quantized
    torch.testing.assert_close(network(IMAGES)[0], OUTPUTS["yolo.pt"], rtol=1e-3, atol=1e-3)
