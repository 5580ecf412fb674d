"""SparseML's own recipes, run for real on small models. They are kept beside the repository."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torchvision.models import mobilenet_v2
from transformers import BertConfig, BertForQuestionAnswering

from recipemgr import ScheduledModifierManager, load_checkpoint, save_checkpoint
from recipemgr.quantization import is_quantized
from tests.toys import sparsity

CORPUS = Path(__file__).parents[2] / "shared" / "corpus"
pytestmark = pytest.mark.skipif(not CORPUS.is_dir(), reason="no corpus beside the repository")


def test_mobilenet_v2_is_pruned_globally_on_two_cosines():
    short = {"pruning_epochs": 2, "finetuning_epochs": 1}
    recipe = CORPUS / "torchvision__mobilenetv2-beans-pruning-recipe.yaml"
    manager = ScheduledModifierManager.from_yaml(recipe, recipe_variables=short)
    model = mobilenet_v2(num_classes=3)
    optimizer = manager.modify(model, torch.optim.Adam(model.parameters()), steps_per_epoch=2)
    # The recipe's patterns take the batch norms of the blocks too.
    named = [
        param
        for name, param in model.features.named_parameters()
        if name.endswith("weight") and (".conv." in name or param.dim() == 4)
    ]
    x, y = torch.randn(6, 3, 32, 32), torch.arange(6) % 3
    rates, sparsities = [], []
    for _ in range(2 * manager.max_epochs):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        rates.append(optimizer.param_groups[0]["lr"] * 1e4)
        sparsities.append(sparsity(*named))
    manager.finalize(model)

    ramp = [0.9 - 0.85 * (1 - part / 4) ** 3 for part in range(5)]
    assert sparsities == pytest.approx([0, 0, *ramp, 0.9], abs=1e-5)
    assert rates == pytest.approx([5, 5, 5, 4.634, 3.75, 2.866, 5, 3.75], abs=1e-3)
    assert sparsity(model.classifier[1].weight) == 0
    assert model.eval()(x).isfinite().all()


def bert(layers):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = BertConfig(vocab_size=20, num_hidden_layers=layers, **sizes, **dropout)
    return BertForQuestionAnswering(config)


def questions(count):
    """The answer is wherever token 0 stands."""
    answers = torch.randint(6, (count,))
    tokens = torch.randint(1, 20, (count, 6)).scatter(1, answers[:, None], 0)
    return {"input_ids": tokens, "start_positions": answers, "end_positions": answers}


def step(model, optimizer):
    batch = questions(16)
    optimizer.zero_grad()
    outputs = model(**batch)
    loss = outputs.loss
    if hasattr(optimizer, "loss_update"):
        loss = optimizer.loss_update(loss, student_outputs=outputs, student_inputs=batch)
    loss.backward()
    optimizer.step()
    return loss.item()


@pytest.fixture(scope="module")
def teacher():
    torch.manual_seed(0)
    model = bert(2)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(40):
        step(model, optimizer)
    assert accuracy(model) == 1
    return model


def accuracy(model):
    batch = questions(64)
    found = model.eval()(batch["input_ids"]).start_logits.argmax(1)
    return float((found == batch["start_positions"]).float().mean())


def encoder_weights(model):
    return [param for param in model.bert.encoder.parameters() if param.dim() == 2]


def assert_blocks_of_four(weights):
    for weight in weights:
        zeros = weight.view(-1, 4) == 0
        assert torch.equal(zeros.any(1), zeros.all(1))


def test_obert_prunes_blocks_and_keeps_the_answers(teacher):
    text = (CORPUS / "optimal_BERT_surgeon_oBERT__30epochs_4block80_squad.yaml").read_text("utf-8")
    manager = ScheduledModifierManager.from_yaml(text.replace("num_grads: 1024", "num_grads: 16"))
    model = bert(2)
    model.load_state_dict(teacher.state_dict())
    sampled = []

    def samples(options):
        sampled.append(optimizer.wrapped_epoch)
        return (([], questions(options["batch_size"]), None) for _ in range(16))

    optimizer = torch.optim.AdamW(model.parameters())
    sampler = {"data_loader_builder": samples, "loss_function": lambda outputs, _: outputs.loss}
    manager.modify(model, optimizer, 1, grad_sampler=sampler, distillation_teacher=teacher)
    sparsities = []
    for _ in range(manager.max_epochs):
        step(model, optimizer)
        sparsities.append(sparsity(*encoder_weights(model)))
    manager.finalize(model)

    assert sampled[:6] == [2, 6, 10, 14, 18, 22]
    assert sparsities[1:3] == pytest.approx([0, 0.7], abs=1e-3)
    assert sparsities[26:] == pytest.approx([0.8] * 4, abs=1e-3)
    assert_blocks_of_four(encoder_weights(model))
    assert accuracy(model) > 0.9


def test_a_distilled_bert_loses_layers_is_pruned_and_quantized(teacher, tmp_path):
    recipe = CORPUS / "huggingface-transformers__bert-base-6layers_prune_quant90.md"
    manager = ScheduledModifierManager.from_yaml(recipe, recipe_variables={"init_lr": 0.01})
    model = bert(12)
    optimizer = torch.optim.AdamW(model.parameters())
    manager.modify(model, optimizer, 1, distillation_teacher=teacher)
    losses = [step(model, optimizer) for _ in range(manager.max_epochs)]
    manager.finalize(model)

    weights = encoder_weights(model)
    assert len(weights) == 6 * 6
    assert [sparsity(weight) for weight in weights] == pytest.approx([0.9] * 36, abs=0.01)
    assert_blocks_of_four(weights)
    assert is_quantized(model)
    # With a hardness of 1, all that it learnt came from the teacher.
    assert losses[-1] < losses[0] / 5
    assert accuracy(model) > 0.9

    save_checkpoint(tmp_path / "bert.pth", model, manager)
    load_checkpoint(tmp_path / "bert.pth", fresh := bert(12).eval())
    tokens = questions(4)["input_ids"]
    assert torch.equal(fresh(tokens).end_logits, model(tokens).end_logits)
