"""What is measured of each layer, against what really happens."""

from contextlib import closing

import pytest
import torch
from torch import nn

from recipemgr.compression.candidates import CandidateBuilder
from recipemgr.compression.latency import WHOLE
from recipemgr.compression.levers.channels import Width
from recipemgr.compression.plan import CompressionPlan
from recipemgr.compression.profiler import Profiler, Timing
from recipemgr.compression.progress import SearchProgress
from recipemgr.compression.sensitivity import (
    BLOCK4,
    CHANNEL,
    UNSTRUCTURED,
    LayerPruning,
    interpolated,
    narrowing,
    pruning_sensitivities,
)
from recipemgr.utils.progress import Reporter
from tests.toys import assert_same, snapshot


@pytest.mark.parametrize("pattern", [UNSTRUCTURED, BLOCK4])
def test_pruning_moves_the_outputs_as_far_as_is_expected(pattern):
    body = [nn.Conv2d(16, 96, 3, bias=False), nn.BatchNorm2d(96), nn.Tanh(), nn.Flatten()]
    model = nn.Sequential(nn.Conv2d(3, 16, 1), nn.ReLU(), *body, nn.Linear(384, 20))
    builder = CandidateBuilder(model, torch.randn(256, 3, 4, 4).split(32))
    before, reference = snapshot(builder.model), builder.reference
    expected = pruning_sensitivities(builder.samples.fitting, reference, {"2.weight": [pattern]})
    assert_same(builder.model.state_dict(), before)
    (estimate,) = interpolated(pattern, expected["2.weight"][pattern], [0.75])
    pruned = builder.build(CompressionPlan({"zeros": {"2.weight": LayerPruning(pattern, 0.75)}}))
    assert 0.5 < estimate / reference.compare(pruned.model).distance < 2


class Twins(nn.Module):
    """Two layers of one shape, which are called in the other order, and on very unlike sizes."""

    def __init__(self):
        super().__init__()
        self.busy, self.idle = nn.Linear(128, 128), nn.Linear(128, 128)

    def forward(self, x):
        return self.idle(x[:, :2]), self.busy(x)


def test_layers_are_matched_to_their_nodes_by_name():
    model = Twins()
    builder = CandidateBuilder(model, torch.randn(4, 1024, 128).split(1))
    with closing(Profiler(builder, model, SearchProgress(Reporter(quiet=True)))) as profiler:
        for is_int8 in (False, True):
            latencies = profiler.unpruned_latencies(is_int8)
            assert latencies.keys() == {"busy.weight", "idle.weight", WHOLE}
            assert latencies["busy.weight"] > latencies["idle.weight"]
        # A timing under another load scales the layers with it, and is not put down to the rest.
        profiler.base_timing = Timing(1000.0)
        assert profiler.table.latencies["busy.weight"] > 100


def test_a_lost_channel_counts_once_for_all_rows_that_pass_it_on_together():
    # Every row carries the same signal to the head, so their errors add up 96 times over.
    spread, head = nn.Linear(64, 96), nn.Linear(96, 1)
    spread.weight.data[:], head.weight.data[:] = torch.randn(64), 1
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), spread, head)
    builder = CandidateBuilder(model, torch.randn(1024, 64).split(32))
    reference = builder.reference
    probed = pruning_sensitivities(builder.samples.fitting, reference, {"2.weight": [CHANNEL]})
    (estimate,) = narrowing(probed["2.weight"][CHANNEL], 64, [32])
    cut = builder.build(CompressionPlan({"channels": {"0": Width(32, 64)}}))
    assert 0.5 < estimate / reference.compare(cut.model).distance < 2


def test_few_heads_are_priced_by_the_counts_that_were_probed():
    # Of three heads, the four probes cut one, one, two and two.
    assert narrowing([1, 1, 5, 5], 3, [2, 1]) == pytest.approx([1, 5])
