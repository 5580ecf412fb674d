import pytest
import torch

from recipemgr.quantization import grid, scalar_ranges
from recipemgr.quantization.policy import Format


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("bits", [4, 8])
def test_they_give_the_bits_of_the_tensors(bits, symmetric, dtype):
    torch.manual_seed(0)
    form = Format(bits, symmetric)
    ours, theirs = grid.unset_range(1, None), grid.unset_range(1, None)
    assert scalar_ranges.activation_grid(ours, form) is None
    odd = [torch.zeros(3), torch.tensor([1, torch.nan]), torch.tensor([-torch.inf, 1])]
    usual = [(torch.randn(5) + torch.randn(()) * 3) * 10 ** torch.randn(()) for _ in range(200)]
    for step, values in enumerate(tensor.to(dtype) for tensor in odd + usual):
        scalar_ranges.move_range_(ours, values, form)
        grid.move_range_(theirs, grid.range_of_batch(values, None), form, torch.zeros(()))
        assert torch.equal(ours, theirs)
        if step % 3 == 0:  # as an average with ranges that have seen no data leaves it
            ours, theirs = ours * 0.3, theirs * 0.3
        assert scalar_ranges.activation_grid(ours, form) == grid.activation_grid(
            theirs, form, None, 1
        )
