"""Small real models, and the ways to compress and compare them."""

import torch
import transformers
from torch import nn

from recipemgr import ScheduledModifierManager
from recipemgr.layerwise.layers import layers_of
from recipemgr.layerwise.pipeline import walk
from recipemgr.model.calibration import Calibration
from recipemgr.model.names import Targets
from tests.toys import entry

SIZES = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 48, "num_attention_heads": 2}


def llama(kind="Llama", **changes):
    sizes = {**SIZES, "num_hidden_layers": 2, "num_key_value_heads": 1, "head_dim": 8, **changes}
    config = getattr(transformers, f"{kind}Config")(initializer_range=0.2, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def gpt2():
    config = transformers.GPT2Config(
        vocab_size=64, n_embd=16, n_layer=2, n_head=2, bos_token_id=1, eos_token_id=1
    )
    return transformers.GPT2LMHeadModel(config).eval()


def bert():
    config = transformers.BertConfig(**SIZES, num_hidden_layers=2, initializer_range=0.2)
    return transformers.BertForSequenceClassification(config).eval()


def texts(count=3):
    return [{"input_ids": torch.randint(2, 64, (4, 16))} for _ in range(count)]


def correlated(rows, width):
    """Inputs like real ones: of unequal sizes, off centre, and far from independent."""
    random = torch.Generator().manual_seed(width)
    mixing = torch.randn(width, width, generator=random) * torch.logspace(0, -1.5, width)[:, None]
    return (torch.randn(rows, width) @ mixing + 0.5) * (torch.rand(width, generator=random) + 0.5)


def applied(model, batches, *recipe, **options):
    """``recipe`` is its text, or a tag and its fields."""
    text = entry(recipe[0], **recipe[1]) if len(recipe) == 2 else recipe[0]
    manager = ScheduledModifierManager.from_yaml(text)
    manager.apply(model, calibration_dataloader=batches, **options)
    return model


def statistics_of(model, batches, change=lambda layer: None, **options):
    """By weight, in the order of the visits."""
    found = {}

    def visit(layer, statistics):
        found[layer.name] = statistics
        change(layer)

    walk(Calibration(model, batches), list(layers_of(Targets(model)).values()), visit, **options)
    return found


def linear_problem(outputs=24, inputs=32, rows=2000):
    model, x = nn.Linear(inputs, outputs, bias=False), correlated(rows, inputs)
    return model, x, statistics_of(model, [x])["weight"]


def error(found, wanted):
    return float(((found - wanted).square().sum() / wanted.square().sum()).detach())


def zeros(model):
    """The share of zeros in each weight that has some."""
    shares = {name: float((p == 0).float().mean()) for name, p in model.named_parameters()}
    return {n: s for n, s in shares.items() if s > 0.1 and model.get_parameter(n).dim() > 1}
