import collections
import dataclasses
import itertools
import threading

import pytest
import torch
from torch import Tensor, nn
from torchvision.models.detection import ssdlite320_mobilenet_v3_large

from recipemgr import export_onnx, shrink
from recipemgr.errors import UserError
from recipemgr.export.runtime import Session
from recipemgr.model import calling
from recipemgr.quantization import is_quantized
from tests.quantization.nets import Siamese, qat
from tests.toys import MLP, one_shot


class Images(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3)

    def forward(self, xs, targets=None):
        assert targets is None
        return self.conv(torch.stack(xs))


class Annotated(nn.Module):
    def forward(self, rows: list[Tensor], mask=None):
        return rows


class Tokens(nn.Module):
    def forward(self, ids=None, mask=None, **kwargs):
        return ids


A, B, IMAGE = torch.zeros(2, 16), torch.ones(2, 16), torch.ones(3, 8, 8)


@pytest.mark.parametrize(
    ("model", "inputs", "args", "kwargs"),
    [
        (MLP(), A, (A,), {}),
        (MLP(), (A,), (A,), {}),
        (MLP(), [A], (A,), {}),
        (MLP(), [A, B], ([A, B],), {}),
        (MLP(), {"x": A, "labels": B}, (), {"x": A}),
        (MLP(), {"image": A, "label": B}, (A,), {}),
        (Siamese(), [A, B], (A, B), {}),
        (Tokens(), [A, B], (A, B), {}),
        (Tokens(), {"ids": A, "other": B}, (), {"ids": A, "other": B}),
        (Annotated(), [A, B], ([A, B],), {}),
        (Annotated(), ([A], B), ([A], B), {}),
        (Images(), [IMAGE], ([IMAGE],), {}),
        (Images(), [IMAGE, IMAGE], ([IMAGE, IMAGE],), {}),
        (Images(), ([IMAGE],), ([IMAGE],), {}),
    ],
)
def test_how_inputs_become_arguments(model, inputs, args, kwargs):
    assert calling.arguments_for(model, inputs) == (args, kwargs)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_wrapped_and_scripted_models_take_the_same_inputs():
    model = MLP().eval()
    for wrapped in nn.DataParallel(model), torch.jit.trace(model, B):
        for inputs in [B], (B,), {"x": B}:
            torch.testing.assert_close(calling.call_model(wrapped, inputs), model(B))


@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize("collate", [list, tuple])
def test_a_detection_batch_keeps_its_images_together(count, collate):
    images, targets = collate([IMAGE] * count), [{}] * count
    for batch, target in ((images, targets), targets), (list(images), None):
        inputs, found = calling.split_batch(Images(), batch)
        assert calling.call_model(Images(), inputs).shape == (count, 4, 6, 6)
        assert found is target


def test_labels_in_a_batch_stay_out_of_kwargs():
    assert calling.split_batch(Tokens(), {"ids": A, "labels": B}) == ({"ids": A}, None)


def test_a_torchvision_detector_calibrates_on_short_lists():
    model = ssdlite320_mobilenet_v3_large(weights_backbone=None, num_classes=2)
    loader = [([torch.rand(3, 32, 40)] * count, [{}] * count) for count in (1, 2)]
    assert is_quantized(one_shot(qat(), model, calibration_dataloader=loader))


def test_a_short_list_of_images_exports(tmp_path):
    model, images = Images(), list(torch.rand(2, 3, 8, 8))
    done = export_onnx(model, images, tmp_path / "model.onnx", dynamic_batch=False)
    torch.testing.assert_close(Session(done.path)(*images), model(images))


def test_shrink_leaves_out_the_labels_of_its_example():
    model = nn.Sequential(nn.Linear(16, 8), nn.ReLU(), nn.Linear(8, 2))
    model[2].weight.data[:, :3] = 0
    assert shrink(model, {"input": B, "labels": A})[0].out_features == 5


@dataclasses.dataclass(frozen=True)
class Output:
    scores: object
    name: str = "text"


def test_nested_containers_are_walked_and_keep_their_types():
    pair = collections.namedtuple("Pair", "left right")
    value = collections.UserDict(a=[Output(A), None], b=pair(A, (A,)))
    paths = [("a", 0, "scores"), ("a", 0, "name"), ("b", "left"), ("b", "right", 0)]
    assert [path for path, _ in calling.leaves_in(value)] == paths
    mapped = calling.map_tensors(value, lambda tensor: B)
    assert mapped == {"a": [Output(B), None], "b": (B, (B,))}
    assert (type(mapped), type(mapped["b"])) == (collections.UserDict, pair)
    assert [tensor is A for tensor in calling.tensors_in(value)] == [True] * 3


def test_each_module_gets_its_mode_back_after_an_error():
    model = nn.Sequential(nn.Dropout(), nn.Dropout().eval())
    with pytest.raises(KeyError), calling.evaluating(model):
        raise KeyError
    assert [module.training for module in model.modules()] == [True, True, False]


def test_kept_results_are_copied_and_a_lock_is_refused():
    model = MLP()
    model.kept = model(B)
    torch.testing.assert_close(calling.copy_model(model, "this").kept, model.kept)
    model.lock = threading.Lock()
    with pytest.raises(UserError, match="this needs a model that can be deep-copied"):
        calling.copy_model(model, "this")


def test_a_loader_is_built_again_when_it_runs_out():
    batches = calling.batches_from(lambda: iter("ab"), "it")
    assert "".join(itertools.islice(batches, 5)) == "ababa"
    for loader, problem in ([], "it gave no batch"), (3, "it must be an iterable"):
        with pytest.raises(UserError, match=problem):
            next(calling.batches_from(lambda loader=loader: loader, "it"))
