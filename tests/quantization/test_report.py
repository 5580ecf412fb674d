import json

import torch
from torch import nn

from recipemgr import sparsity_report
from tests.quantization.nets import LanguageModel, qat, quantized
from tests.toys import MLP, Training


def test_counts_by_layer_and_in_total():
    model = MLP()
    model.fc1.weight.data[:8] = 0
    report = sparsity_report(model)
    assert (report.total, report.zeros, report.sparsity, report.quantized) == (640, 128, 0.2, False)
    assert json.loads(json.dumps(report.to_dict()))["layers"][0]["sparsity"] == 0.25
    assert str(report).splitlines()[-1].split() == ["total", "640", "128", "20.00%", "float"]


def test_it_says_why_a_layer_is_in_float():
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.skipped = nn.Linear(4, 4), nn.Linear(4, 4)
            self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
            self.rnn = nn.GRU(4, 4)

        def forward(self, x):
            return self.rnn(self.normed(self.skipped(self.first(x))))[0]

    report = sparsity_report(quantized(Mixed(), torch.randn(3, 4), ignore=["skipped"]))
    assert {layer.name.split(".")[0]: (layer.bits, layer.note) for layer in report.layers} == {
        "first": (8, ""),
        "skipped": (None, "ignored by the recipe (skipped)"),
        "normed": (None, "computed from other parameters"),
        "rnn": (None, "no integer form for this GRU"),
    }
    assert "has not started" in str(sparsity_report(Training(qat(1)).model))
    assert "not calibrated" in str(sparsity_report(Training(qat(0)).model))


def test_it_names_the_code_that_could_not_be_traced():
    class Branching(nn.Module):
        def __init__(self):
            super().__init__()
            self.head = nn.Linear(4, 4)

        def forward(self, x):
            return self.head(x + x.relu() if x.sum() > 0 else x)

    (note,) = sparsity_report(quantized(Branching(), torch.ones(3, 4))).notes
    assert "Branching (the model) stays in float: torch.fx cannot trace" in note
    report = sparsity_report(quantized(LanguageModel(), LanguageModel.input()))
    assert not report.notes  # a transformer's adds are meant to be in float
    assert {layer.note for layer in report.layers} == {""}  # each layer also runs on its own


def test_names_stay_text():
    report = sparsity_report(nn.ModuleDict({"<b>\x1b[2J": nn.Linear(2, 2)}))
    assert "&lt;b&gt;" in report._repr_html_()
    assert "\x1b" not in str(report)
