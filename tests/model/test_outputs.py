import numpy as np
import pytest
import torch
import transformers
from torch import nn

from recipemgr.errors import UserError
from recipemgr.model.calibration import Calibration, draw_batches
from recipemgr.model.names import Targets
from recipemgr.model.outputs import Reference
from recipemgr.model.roles import roles_of
from recipemgr.model.sensitivity import gradients_of, random_mixes


class Then(nn.Module):
    """Applies a function to its input, so that a test can choose the outputs."""

    def __init__(self, function=lambda x: x):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def compared(dense, changed, kind=None):
    reference = Reference.of(Calibration(Then(), [dense]), kind)
    return reference.kind, reference.compare(Then(lambda _: changed))


def bert(kind=transformers.BertModel, **options):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    return kind(transformers.BertConfig(vocab_size=50, num_hidden_layers=2, **sizes, **options))


def test_embeddings_that_share_their_largest_feature_are_scored_by_cosine():
    dense, other = torch.randn(2, 64, 384)
    dense[:, 0] = other[:, 0] = 8
    kind, comparison = compared(dense, other)
    assert kind == "embeddings"
    torch.testing.assert_close(comparison.scores / 100, torch.cosine_similarity(dense, other))


def test_logits_lose_the_probability_that_the_new_class_gives_up():
    dense = torch.tensor([[0.7, 0.2, 0.1], [0.5, 0.4, 0.1]]).log()
    kind, comparison = compared(dense, torch.tensor([[9.0, 0, 0], [0, 9, 0]]))
    assert kind == "logits"
    assert comparison.scores.tolist() == pytest.approx([100, 90])


@pytest.mark.parametrize("scale", [0.1, 1, 5, 1000])
def test_a_regressor_is_not_judged_by_its_largest_output(scale):
    model, x = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 4)), torch.randn(256, 8)
    for layer in model:
        nn.init.orthogonal_(layer.weight)
    reference = Reference.of(Calibration(nn.Sequential(model, Then(lambda y: y * scale)), [x]))
    doubled = nn.Sequential(model, Then(lambda y: 2 * y * scale))
    assert reference.kind == "values"
    assert reference.compare(doubled).score < 1


def test_a_trained_classifier_is_recognized_without_labels():
    x = torch.randn(256, 8)
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(60):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), x[:, :4].argmax(1)).backward()
        optimizer.step()
    assert Reference.of(Calibration(model, [x])).kind == "logits"
    assert Reference.of(Calibration(model, [(x, torch.randn(256, 4))])).kind == "values"


def test_a_ranking_scores_spearmans_correlation():
    dense = torch.randn(50)
    changed = dense + torch.randn(50)
    ranks = [values.argsort().argsort().numpy() for values in (dense, changed)]
    assert compared(dense, changed, "ranking")[1].score == pytest.approx(
        100 * np.corrcoef(*ranks)[0, 1], abs=1e-3
    )


def test_nan_scores_nothing():
    dense = torch.randn(4, 3)
    for kind in ("logits", "embeddings", "values"):
        comparison = compared(dense, dense * torch.nan, kind)[1]
        assert (comparison.score, comparison.distance) == (0, torch.inf)


def test_padding_changes_no_score():
    dense, other, ids = bert().eval(), bert().eval(), torch.randint(50, (3, 8))
    mask = (torch.arange(8) < 5).long().expand(3, 8)
    short, padded = (
        Reference.of(Calibration(dense, [{"input_ids": ids[:, :n], "attention_mask": mask[:, :n]}]))
        for n in (5, 8)
    )
    assert padded.kind == "embeddings"
    torch.testing.assert_close(
        padded.compare(other).scores, short.compare(other).scores, atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("kind", ["logits", "embeddings", "values"])
def test_random_mixes_estimate_the_distance_of_a_small_change(kind):
    model, x = nn.Linear(8, 40), torch.randn(64, 8)
    reference = Reference.of(calibration := Calibration(model, [x]), kind)
    change = 0.01 * torch.randn(40, 8)
    mixes = random_mixes(calibration, reference.metrics, passes=200)
    effects = torch.stack([(gradients_of(mix, [model.weight])[0] * change).sum() for mix in mixes])
    model.weight.data += change
    assert float(effects.square().mean()) == pytest.approx(reference.compare(model).distance, 0.3)


def test_samples_are_held_out_within_a_batch():
    x, y = torch.randn(10, 4), torch.arange(10)
    calibration = Calibration(nn.Linear(4, 2), [(x[:6], y[:6]), (x[6:], y[6:])])
    fitting, held_out = calibration.hold_out(5)
    assert fitting.sizes == [5]
    assert [labels.tolist() for _, labels in held_out.batches] == [[5], [6, 7, 8, 9]]


def test_one_batch_in_place_of_a_loader_is_refused():
    with pytest.raises(UserError, match=r"pass \[batch\]"):
        draw_batches(bert(), {"input_ids": torch.ones(2, 3)})


def test_the_head_is_what_a_model_adds_to_its_base():
    assert roles_of(Targets(bert())).head == ["pooler.dense.weight"]
    roles = roles_of(Targets(bert(transformers.BertForSequenceClassification)))
    assert roles.head == ["classifier.weight"]
    assert len(roles.embeddings) == 3
