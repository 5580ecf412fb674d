import copy

import pytest
import torch
from torch import nn
from transformers import AutoConfig, AutoModel

from recipemgr import RecipeError, ScheduledModifierManager
from recipemgr.modifiers import GlobalMagnitudePruningModifier, LayerPruningModifier
from tests.toys import ConvNet, Training, entry

X = torch.linspace(-1, 1, 12).view(3, 4)


class Block(nn.Linear):
    def forward(self, x, scale=1.0):
        return scale * super().forward(x).tanh()


class Net(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.blocks = nn.ModuleList(Block(4, 4) for _ in range(3))

    def forward(self, x):
        return self.blocks[2](x=self.blocks[1](self.blocks[0](x), 2.0), scale=3.0)


def removal(**fields):
    return LayerPruningModifier(**{"layers": ["blocks.1", "module.blocks.2"], **fields})


def attach(modifiers, model, **options):
    manager = ScheduledModifierManager(modifiers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    return manager, manager.modify(model, optimizer, steps_per_epoch=2, **options)


def train(model, optimizer, steps):
    losses = []
    for _ in range(steps):
        model.zero_grad()
        loss = (model(X) - X).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def is_removed(model):
    removed = torch.equal(model(X), model.blocks[0](X))
    assert len(model.state_dict()) == (2 if removed else 6)
    return removed


def test_layers_go_at_attach_and_stay_gone():
    model = Net()
    manager, _ = attach([removal()], model)
    assert is_removed(model)
    assert not copy.deepcopy(model)._load_state_dict_pre_hooks
    manager.finalize()
    assert is_removed(model)
    assert not model._load_state_dict_pre_hooks
    assert manager.pruning_modifiers == manager.structured_modifiers == [removal()]


def test_the_end_brings_the_same_layers_back_untrained():
    model = Net()
    layer = model.blocks[1]
    _, optimizer = attach([removal(start_epoch=1, end_epoch=2)], model)
    train(model, optimizer, 2)
    before, removed = layer.weight.clone(), []
    for _ in range(3):
        removed.append(is_removed(model))
        train(model.eval(), optimizer, 1)
    assert removed == [False, True, True]
    assert model.blocks[1] is layer
    assert torch.equal(layer.weight, before)
    assert not layer.training


def test_finalize_brings_them_back_if_there_is_an_end():
    model = Net()
    attach([removal(end_epoch=9)], model)[0].finalize()
    assert not is_removed(model)


def test_overlapping_removals_last_until_the_later_end():
    model = Net()
    _, optimizer = attach([removal(end_epoch=1), removal(start_epoch=0.5, end_epoch=2)], model)
    removed = []
    for _ in range(5):
        train(model, optimizer, 1)
        removed.append(is_removed(model))
    assert removed == [True, True, True, True, False]


def test_one_shot():
    model = Net()
    ScheduledModifierManager([removal(start_epoch=5)]).apply(model)
    assert is_removed(model)


def test_pretrained_weights_load_after_modify():
    model, pretrained = Net(), Net(seed=1)
    manager, _ = attach([removal(end_epoch=1)], model)
    model.load_state_dict(pretrained.state_dict())
    assert is_removed(model)
    manager.finalize()
    assert torch.equal(model(X), pretrained(X))


@pytest.mark.parametrize("end", [-1, 2])
@pytest.mark.parametrize("stop", range(6))
def test_a_checkpoint_of_any_step_loads_and_resumes(end, stop):
    ramp = {"init_sparsity": 0.1, "final_sparsity": 0.5, "update_frequency": -1}
    pruner = GlobalMagnitudePruningModifier(params="re:blocks", start_epoch=0, end_epoch=3, **ramp)
    recipe = [removal(start_epoch=1, end_epoch=end), pruner]
    model = Net()
    manager, optimizer = attach(recipe, model)
    train(model, optimizer, stop)
    saved = copy.deepcopy([part.state_dict() for part in (model, optimizer, manager)])
    outputs, wanted = model(X), train(model, optimizer, 7 - stop)

    structured = Net(seed=1)
    ScheduledModifierManager(recipe).apply_structure(structured, epoch=stop / 2)
    structured.load_state_dict(saved[0])
    assert torch.equal(structured(X), outputs)

    for options in ({}, {"epoch": stop / 2}):
        fresh = Net(seed=1)
        manager, optimizer = attach(recipe, fresh, **options)
        for part, state in zip((fresh, optimizer, manager), copy.deepcopy(saved), strict=True):
            part.load_state_dict(state)
        assert train(fresh, optimizer, 7 - stop) == wanted


def test_weights_that_lack_a_layer_in_use_are_not_taken_silently():
    smaller, model = Net(), Net()
    ScheduledModifierManager([removal()]).apply(smaller)
    _, optimizer = attach([removal(start_epoch=1)], model)
    model.load_state_dict(smaller.state_dict())
    with pytest.raises(ValueError, match=r"none for blocks\.1, blocks\.2"):
        train(model, optimizer, 1)


def test_an_unknown_layer_is_named_before_any_is_removed():
    model = Net()
    with pytest.raises(RecipeError, match=r"'block\.2'.*did you mean 'blocks\.2'"):
        attach([removal(layers=["blocks.1", "block.2"])], model)
    assert not is_removed(model)
    with pytest.raises(RecipeError, match="layers"):
        removal(layers=[])


def test_a_layer_comes_back_in_the_type_that_the_model_has_taken_since():
    recipe = entry("LayerPruningModifier", layers=["mix"], start_epoch=0.5, end_epoch=1.5)
    run = Training(recipe, ConvNet()).until(4)
    run.model.double()
    run.optimizer.load_state_dict(run.optimizer.state_dict())  # converts the moments
    weight = run.until(9).model.mix.weight
    assert weight.dtype == run.optimizer.state[weight]["momentum_buffer"].dtype == torch.float64


@pytest.mark.parametrize(
    "kind", ["bert", "mpnet", "deberta-v2", "bloom", "falcon", "gpt_bigcode", "llama"]
)
def test_a_transformers_block_goes_whether_it_returns_a_tensor_or_a_tuple(kind):
    fields = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16}
    fields |= {"vocab_size": 20, "use_cache": False}
    whole, shallow = (
        AutoModel.from_config(AutoConfig.for_model(kind, num_hidden_layers=depth, **fields)).eval()
        for depth in (2, 1)
    )
    blocks = next(name for name, m in whole.named_modules() if isinstance(m, nn.ModuleList))
    ScheduledModifierManager([LayerPruningModifier(layers=[f"{blocks}.1"])]).apply(whole)
    shallow.load_state_dict(whole.state_dict())
    tokens = torch.randint(2, 20, (3, 5))
    assert torch.equal(whole(tokens).last_hidden_state, shallow(tokens).last_hidden_state)
