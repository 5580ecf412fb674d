import copy

import torch
from torch import nn

from recipemgr.model.relative_adam import RelativeAdamW


def test_a_step_is_a_share_of_the_size_of_the_non_zero_weights():
    small, large, slow = (nn.Parameter(torch.tensor([[size, 0.0]])) for size in (0.02, 2.0, 2.0))
    optimizer = RelativeAdamW([small, large, slow], lr=0.1, factors={slow: 0.5})
    (small + large + slow)[0, 0].backward()
    optimizer.step()
    found = torch.cat([small, large, slow])
    torch.testing.assert_close(found, torch.tensor([[0.018, 0], [1.8, 0], [1.9, 0]]))


def test_it_goes_on_exactly_from_its_state():
    def train(model, optimizer):
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.eye(3)).square().sum().backward()
            optimizer.step()

    train(model := nn.Linear(3, 2), optimizer := RelativeAdamW(model.parameters()))
    twin = copy.deepcopy(model)
    resumed = RelativeAdamW(twin.parameters())
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    train(model, optimizer)
    train(twin, resumed)
    torch.testing.assert_close(twin.state_dict(), model.state_dict(), rtol=0, atol=0)
