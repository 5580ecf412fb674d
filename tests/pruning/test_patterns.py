"""Each mask type against its definition, written with loops."""

import itertools
import math

import pytest
import torch
from torch import nn

from recipemgr import RecipeError
from tests.toys import ConvNet, one_shot, pruning, sparsity

SHAPES = [(8, 12), (4, 8, 3), (8, 4, 3, 3)]


def pruned(weight, mask_type, share=0.5):
    layer = nn.ParameterDict({"w": weight.clone()})
    fields = {"init_sparsity": share, "final_sparsity": share, "mask_type": mask_type}
    return one_shot(pruning(params=["w"], **fields), layer)["w"].detach()


def tiles(shape, rows, columns):
    starts = [range(0, shape[0], rows), range(0, shape[1], columns), *map(range, shape[2:])]
    for row, column, *position in itertools.product(*starts):
        yield slice(row, row + rows), slice(column, column + columns), *position


def without_lowest(weight, units, score, share):
    expected = weight.clone()
    for unit in sorted(units, key=lambda unit: score(weight[unit]))[: round(share * len(units))]:
        expected[unit] = 0
    return expected


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    ("mask_type", "rows", "columns"),
    [("block4", 1, 4), ("block", 1, 4), ([4, 4], 4, 4), ("2x1", 2, 1), ([-1, 2], 8, 2)],
)
@pytest.mark.parametrize("make", [torch.randn, torch.ones], ids=["random", "tied"])
def test_tiles(shape, mask_type, rows, columns, make):
    weight, units = make(shape), list(tiles(shape, rows, columns))
    expected = without_lowest(weight, units, lambda w: w.abs().mean(), 0.6)
    assert torch.equal(pruned(weight, mask_type, 0.6), expected)


@pytest.mark.parametrize("shape", [(6, 1, 3, 3), (6, 3, 3, 3), (5, 10)])
def test_block4_ends_a_row_with_a_shorter_block(shape):
    weight = torch.randn(shape)
    expected = without_lowest(weight, list(tiles(shape, 1, 4)), lambda w: w.abs().mean(), 0.75)
    assert torch.equal(pruned(weight, "block4", 0.75), expected)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("mask_type", "axis"), [("filter", 0), ("channel", 1)])
def test_channels(shape, mask_type, axis):
    weight = torch.randn(shape)
    units = [(slice(None),) * axis + (i,) for i in range(shape[axis])]
    assert torch.equal(pruned(weight, mask_type), without_lowest(weight, units, torch.norm, 0.5))


def test_a_single_channel_stays():
    assert pruned(torch.randn(1, 8), "filter", 0.9).all()


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    ("mask_type", "n", "m"), [("2:4", 2, 4), ("tensorrt", 2, 4), ("1:4", 1, 4)]
)
def test_n_out_of_m_with_ties(shape, mask_type, n, m):
    weight = torch.randint(1, 4, shape) * torch.randn(shape).sign()
    expected = weight.clone()
    for group in tiles(shape, 1, m):
        values = expected[group][0]
        values[values.abs().argsort(stable=True)[: m - n]] = 0
    assert torch.equal(pruned(weight, mask_type, 1 - n / m), expected)


@pytest.mark.parametrize(
    "mask_type", ["unstructured", "block4", [2, 2], "2:4", "filter", "channel"]
)
class TestEveryMaskType:
    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
    def test_layout_and_type_are_kept_and_change_no_mask(self, mask_type, dtype):
        weight = torch.randn(8, 8, 3, 3).bfloat16().clamp(-9, 9).add(0.01).to(dtype)
        result = pruned(weight.contiguous(memory_format=torch.channels_last), mask_type)
        assert result.dtype == dtype
        assert result.is_contiguous(memory_format=torch.channels_last)
        assert torch.equal(result, pruned(weight, mask_type))
        assert sparsity(result) == 0.5

    def test_equal_weights_reach_the_exact_count(self, mask_type):
        result = pruned(torch.full((8, 8), -0.5), mask_type)
        assert sparsity(result) == 0.5
        assert not result[result == 0].signbit().any()

    def test_nan_is_refused_by_name(self, mask_type):
        weight = torch.randn(8, 8)
        weight[1, 2] = math.nan
        with pytest.raises(RecipeError, match=r"cannot prune w.*NaN"):
            pruned(weight, mask_type)


@pytest.mark.parametrize(
    ("shape", "mask_type"), [((8, 6), "2:4"), ((6, 8), [4, 4]), ((8,), "block4"), ((8,), "filter")]
)
def test_a_shape_that_does_not_fit_is_refused_by_name(shape, mask_type):
    with pytest.raises(RecipeError, match="cannot prune w, of shape"):
        pruned(torch.randn(shape), mask_type)


@pytest.mark.parametrize("mask_type", ["unstructured", "block4"])
def test_a_depthwise_convolution(mask_type):
    model = one_shot(pruning(params=["conv.weight"], mask_type=mask_type), ConvNet(groups=4))
    assert sparsity(model.conv.weight) == 0.75
