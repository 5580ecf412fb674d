"""What an export is checked for, and what happens when an exporter cannot write a model."""

from contextlib import nullcontext
from pathlib import Path

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.models.detection import RetinaNet
from torchvision.models.detection.anchor_utils import AnchorGenerator

from recipemgr import export_onnx
from recipemgr.errors import UserError
from recipemgr.export import check, graph
from recipemgr.export.runtime import Session
from tests.export.graphs import error, interface, optimized
from tests.quantization.nets import distance, quantized, settled
from tests.toys import MLP


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def off_when_traced(factor):
    return Function(lambda x: x * (factor if torch.compiler.is_exporting() else 1))


def test_a_mismatch_raises_and_keeps_the_earlier_file(path):
    path.write_text("earlier")
    with pytest.raises(UserError, match=r"differ in 'output' by a relative error of 0.2"):
        export_onnx(nn.Sequential(MLP(), off_when_traced(1.2)), torch.randn(4, 16), path)
    assert [file.read_text() for file in path.parent.iterdir()] == ["earlier"]


def test_the_bound_stays_tight_where_rounding_changes_everything(path):
    layers = [m for _ in range(6) for m in (nn.Conv2d(8, 8, 3, 1, 1), nn.BatchNorm2d(8), nn.ReLU())]
    model, x = nn.Sequential(*layers, off_when_traced(1.0)), torch.randn(4, 8, 16, 16)
    plain = settled(model, x)(x)
    assert distance(plain, quantized(model, x, activation_bits=4, weight_bits=4)(x)) > 0.2
    assert export_onnx(model, x, path).error < 1e-5
    model[-1] = off_when_traced(1.01)
    with pytest.raises(UserError, match=r"relative error of 0.01"):
        export_onnx(model, x, path)


def test_large_boxes_do_not_hide_wrong_scores(path):
    rows = torch.rand(2, 20, 5) * torch.tensor([640, 640, 640, 640, 1])
    with pytest.raises(UserError, match="differ in 'output'"):
        export_onnx(off_when_traced(torch.tensor([1, 1, 1, 1, 0.9])), rows, path)


def test_an_axis_that_the_graph_takes_for_a_constant_is_refused(path, capfd):
    model, x = nn.AdaptiveAvgPool2d(2), torch.randn(1, 3, 8, 8)
    with pytest.raises(UserError, match=r"with height = 9 .* out of dynamic_axes"):
        export_onnx(model, x, path, dynamic_axes={"input": {2: "height"}})
    assert not path.exists()
    assert capfd.readouterr() == ("", "")


def test_a_trace_that_finds_nothing_is_refused(path):
    class Finder(nn.GRU):  # which goes to the older exporter
        def forward(self, x):
            found = x[x > 100]
            return found * 2 if len(found) else torch.zeros(0)

    with pytest.raises(UserError, match="leaves output empty"):
        export_onnx(Finder(1, 1), torch.randn(2, 4), path)
    assert not path.exists()


@pytest.mark.parametrize("always", [True, False])
def test_kernels_that_stray_are_refused_unless_it_is_by_chance(always, path, monkeypatch):
    x, run = torch.randn(4, 8), check._Runner.run
    model = quantized(nn.Sequential(nn.Linear(8, 8)), x)

    def stray(runner, probe):
        is_file = Path(runner._session._model_path).name == path.name
        is_off = is_file and (always or torch.equal(*probe.inputs.values(), x))
        return [output * (1 + is_off) for output in run(runner, probe)]

    monkeypatch.setattr(check._Runner, "run", stray)
    with pytest.raises(UserError, match="kernels for this CPU") if always else nullcontext():
        export_onnx(model, x, path)
    assert path.exists() != always


def test_an_example_of_zeros_is_no_reason_to_refuse(path):
    """Its output is the bias alone, which only integer kernels round."""
    torch.manual_seed(0)
    x = torch.randn(4, 8) * 10_000
    assert export_onnx(quantized(nn.Sequential(nn.Linear(8, 8)), x), x * 0, path).quantized


def test_tokens_and_their_mask_are_resized_together(path):
    class Masked(nn.Module):
        def forward(self, ids, mask):
            return ids * mask if mask.shape == ids.shape else ids

    inputs = torch.ones(2, 5), torch.zeros(2, 5)
    export_onnx(Masked(), inputs, path, dynamic_axes={"ids": [1], "mask": [1]})
    assert not Session(path)(torch.ones(3, 8), torch.zeros(3, 8)).any()


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(
            lambda x: x * 2 if len(x) > 100 else x,
            marks=pytest.mark.skipif(torch.__version__ < "2.10", reason="its trace keeps no bound"),
        ),
        lambda x: torch.stack(list(x)),
        lambda x: x.view(6),
    ],
    ids=["far from the example", "in a loop", "in the model too"],
)
def test_a_batch_size_that_cannot_vary_is_fixed_with_a_warning(function, path):
    with pytest.warns(UserWarning, match="batch size is fixed.*dynamic_batch=False"):
        export_onnx(Function(function), torch.ones(2, 3), path)
    assert interface(path)["input"] == [2, 3]


def test_an_axis_that_could_not_be_varied_is_not_passed_as_checked(path):
    x = torch.randn(2, 6)
    with pytest.raises(UserError, match="dynamic_axes"):
        export_onnx(nn.Linear(6, 2), x, path, dynamic_axes={"input": [1]})


class Tagger(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.embed, self.head = nn.Linear(4, 6), nn.Linear(12, 3)
        self.recurrent = kind(6, 6, batch_first=True, bidirectional=True)

    def forward(self, x, lengths):
        rnn = nn.utils.rnn
        packed = rnn.pack_padded_sequence(self.embed(x), lengths, True, enforce_sorted=False)
        states = self.recurrent(packed)[0]
        return self.head(rnn.pad_packed_sequence(states, True, total_length=x.shape[1])[0])


@pytest.mark.parametrize(("kind", "is_int8"), [(nn.LSTM, False), (nn.GRU, True)])
def test_recurrent_models_take_any_length(kind, is_int8, path):
    class Padded(Tagger):
        def forward(self, x):
            return self.head(self.recurrent(self.embed(x))[0])

    model, x = Padded(kind).eval(), torch.randn(2, 5, 4)
    export_onnx(quantized(model, x) if is_int8 else model, x, path, dynamic_axes={"input": [1]})
    assert error(model, path, torch.randn(3, 17, 4)) < (0.02 if is_int8 else 1e-5)
    assert not is_int8 or not {"Gemm", "MatMul"} & optimized(path).keys()


def test_packed_sequences(path):
    model = Tagger(nn.LSTM).eval()
    export_onnx(model, (torch.randn(2, 5, 4), torch.tensor([3, 5])), path)
    assert error(model, path, (torch.randn(3, 5, 4), torch.tensor([5, 1, 2]))) < 1e-5


@pytest.mark.parametrize("is_int8", [False, True])
def test_a_torchvision_detector(is_int8, path):
    backbone = nn.Sequential(nn.Conv2d(3, 8, 3, 8, 1), nn.ReLU())
    backbone.out_channels = 8
    anchors = AnchorGenerator(((16,),), ((1.0,),))
    model = RetinaNet(backbone, 2, 32, 32, anchor_generator=anchors, score_thresh=0.0).eval()
    for weight in model.head.parameters():
        nn.init.normal_(weight, std=0.15)
    x = torch.rand(1, 3, 32, 32)
    export_onnx(quantized(model, x) if is_int8 else model, x, path, dynamic_batch=False)
    other = torch.rand(1, 3, 32, 32)
    scores = Session(path)(other)[1]
    assert distance(model(other)[0]["scores"][:5], scores[:5]) < (0.05 if is_int8 else 1e-4)
    assert not is_int8 or not {"Conv", "FusedConv"} & optimized(path).keys()


def test_a_branch_on_values_is_named_and_not_frozen(path, capfd):
    class Branching(MLP):
        def forward(self, x):
            return super().forward(x) if x.sum() > 0 else x

    with pytest.raises(UserError, match=r"data-dependent \(test_check.py:\d+: return super.*where"):
        export_onnx(Branching(), torch.ones(1, 16), path)
    assert capfd.readouterr() == ("", "")


def test_a_missing_operator_is_named(path):
    with pytest.raises(UserError, match=r"no operator for \w*eig"):
        export_onnx(Function(torch.linalg.eigvalsh), torch.eye(3), path, dynamic_batch=False)


@pytest.mark.parametrize("middle", [nn.ReLU(), Function(lambda x: F.layer_norm(x, (6,)).relu())])
def test_opset_13_is_for_old_runtimes(middle, path):
    layers = nn.Conv2d(3, 4, 3), middle, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2)
    x = torch.randn(4, 3, 8, 8)
    model = quantized(nn.Sequential(*layers), x)
    export_onnx(model, x, path, opset=13)
    file = onnx.load(path)
    assert (file.opset_import[0].version, file.ir_version) == (13, 7)
    assert error(model, path, x) < 0.02


def test_weights_beyond_the_largest_file_go_beside_it(path, monkeypatch):
    monkeypatch.setattr(graph, "_LARGEST_FILE", 1000)
    model, x = nn.Linear(64, 64), torch.randn(2, 64)
    done = export_onnx(model, x, path)
    sizes = {file.name: file.stat().st_size for file in path.parent.iterdir()}
    assert sizes["model.onnx"] < 64 * 64 * 4 <= sizes["model.onnx.data"]
    assert done.size == sum(sizes.values())
    assert error(model, path, x) < 1e-5
