"""Which samples do what, and how a drop on a few hundred of them is bounded."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

from recipemgr.compression.budget import EvaluateJudge, Judge, interval_of
from recipemgr.compression.samples import Samples
from recipemgr.compression.scoring import SampleScorer, Score
from recipemgr.model.calibration import Calibration
from recipemgr.model.outputs import Reference

LINEAR = nn.Linear(1, 1)


def numbers(calibration):
    return set(torch.cat(list(calibration.batches)).flatten().tolist())


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize(("count", "size"), [(64, 64), (200, 10), (200, 150), (9000, 32), (5, 1)])
def test_no_sample_has_two_jobs(count, size, trains):
    batches = torch.arange(float(count))[:, None].split(size)
    samples = Samples.draw(LINEAR, iter(batches), trains=trains)
    trained, chose, confirmed = map(
        numbers, (samples.training, samples.choosing, samples.confirming)
    )
    assert len(trained | chose | confirmed) == len(trained) + len(chose) + len(confirmed)
    assert len(confirmed) >= len(chose) > 0
    assert numbers(samples.fitting) <= trained == set(range(len(trained)))


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("order", ["again", "shuffled", "as validation"])
def test_no_copy_of_a_sample_is_held_out(order, trains):
    x = torch.arange(300.0)[:, None]
    twice = torch.cat([x, x])[torch.randperm(600) if order == "shuffled" else slice(None)]
    data = (x.split(25), x.split(30)) if order == "as validation" else (twice.split(25), None)
    samples = Samples.draw(LINEAR, *data, trains=trains)
    held_out = numbers(samples.held_out)
    assert held_out.isdisjoint(numbers(samples.training))
    assert len(held_out) == sum(samples.held_out.sizes) >= 100
    assert samples.count == 300


def test_leave_to_train_costs_an_untrained_model_no_confirming_samples():
    batches = torch.arange(1800.0)[:, None].split(16)
    plain, given = (Samples.draw(LINEAR, batches, trains=trains) for trains in (False, True))
    assert numbers(given.spare) == numbers(given.training) - numbers(given.fitting)
    scorer = SampleScorer(Reference.of(given.choosing), given.confirming, None, spare=given.spare)
    for wanted in (plain, given):
        *_, losses = scorer.confirming(LINEAR, None)
        assert len(losses.smooth) == scorer.confirming_samples
        assert len(losses.smooth) == pytest.approx(sum(wanted.confirming.sizes), abs=16)
        scorer.before_training()


def test_a_text_is_the_same_however_it_is_padded():
    def batch(padding):
        ids = nn.functional.pad(torch.arange(1, 41).view(20, 2), (0, padding))
        return {"input_ids": ids, "attention_mask": ids.sign()}

    assert Samples.draw(Counting(1), [batch(0), batch(3)]).count == 20


def test_a_short_last_batch_is_not_all_that_is_held_out():
    samples = Samples.draw(LINEAR, torch.arange(260.0)[:, None].split(256))
    assert samples.is_cut and numbers(samples.held_out) == set(range(130, 260))


def test_validation_samples_are_the_ones_that_judge():
    given, apart = torch.arange(600.0)[:, None].split(300)
    samples = Samples.draw(LINEAR, given.split(30), apart.split(30))
    assert numbers(samples.held_out) == set(range(300, 600))
    assert numbers(samples.training) == set(range(300))


def test_batches_of_any_kind_lose_their_labels():
    class Text(nn.Module):
        def forward(self, ids, mask=None, labels=None): ...

    batch = {"ids": torch.ones(6, 5), "mask": torch.ones(6, 5), "labels": torch.ones(6)}
    first = Samples.draw(Text(), (batch for _ in range(50))).first_input()
    assert {name: value.shape for name, value in first.items()} == {"ids": (1, 5), "mask": (1, 5)}


class Counting(nn.Module):
    """Tells texts of mostly even tokens from those of mostly odd ones."""

    def __init__(self, sureness):
        super().__init__()
        self.sureness = sureness

    def forward(self, input_ids, attention_mask, labels=None):
        odd = (input_ids % 2 - 0.5).mean(1, keepdim=True)
        return self.sureness * torch.cat([-odd, odd], 1)


@pytest.mark.parametrize("is_named", [False, True])
@pytest.mark.parametrize(("sureness", "is_changed"), [(20, True), (2, False)])
def test_texts_that_a_classifier_knows_by_heart_are_made_new(sureness, is_changed, is_named):
    labels, batches = torch.arange(16) % 2, []
    for ids in torch.arange(16 * 24).view(24, 16, 1).expand(-1, -1, 30):
        texts = {"input_ids": ids, "attention_mask": torch.ones(16, 30)}
        batches.append({**texts, "labels": labels} if is_named else (texts, labels))
    samples = Samples.draw(Counting(sureness), batches)
    samples = samples.like_new(reference := Reference.of(samples.choosing, "logits"))
    parts = samples.choosing, *samples.variations
    ids = [(b if is_named else b[0])["input_ids"] for part in parts for b in part.batches]
    assert sum((x != x[:, :1]).any() for x in ids) == is_changed * len(ids)
    assert len(samples.variations) == 4 * is_changed
    assert all(x is y for x, y in zip(samples.training.batches, batches, strict=False))
    assert SampleScorer(reference.over(samples.choosing), samples.confirming, None).uses_labels


def test_images_that_a_classifier_knows_by_heart_are_made_new():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(32 * 32, 2, bias=False))
    images, new = torch.randn(2, 512, 1, 32, 32)
    with torch.no_grad():  # it gives each of its images a lead of 12, for a random class
        leads = 6 * torch.randn(512, 1).sign() * torch.tensor([1.0, -1.0])
        model[1].weight.copy_((images.flatten(1).pinverse() @ leads).T)
        worse = copy.deepcopy(model)
        worse[1].weight += 0.03 * torch.randn(2, 32 * 32)
    given = Samples.draw(model, images.split(16))
    reference = Reference.of(given.choosing, "logits")
    varied = given.like_new(reference)

    def drop(data, variations=()):
        scorer = SampleScorer(reference.over(data), data, None, variations)
        *_, losses = scorer.confirming(worse, None)
        assert len(losses.smooth) == sum(data.sizes)  # a variation is no further sample
        return float(losses.smooth.mean())

    on_new = drop(data := Calibration(model, new.split(16)), [data])
    assert drop(given.confirming) < on_new / 20
    assert on_new / 2 < drop(varied.variations[0], varied.variations) < 4 * on_new


@pytest.mark.parametrize("count", [100, 400])
def test_the_interval_holds_where_few_samples_lose_much(count):
    torch.manual_seed(0)
    draws = (torch.rand(400, count) < 0.05) * torch.empty(400, count).exponential_(1 / 20)
    low, high = torch.tensor([interval_of(drops, 1.645, least=25) for drops in draws]).T
    assert (high >= 1).float().mean() >= 0.9
    assert (low <= 1).float().mean() > 0.9
    assert high.median() < 1 + 20 / count**0.5


class Noisy(nn.Module):
    """Its input is the dense logits and an error, of which it adds so much."""

    def __init__(self, share):
        super().__init__()
        self.share = share

    def forward(self, x):
        return x[:, 0] + self.share * x[:, 1]


def scorer_of(x, labels=None, score=None, kind="logits"):
    batches = x.split(32) if labels is None else zip(x.split(32), labels.split(32), strict=True)
    samples = Samples.draw(Noisy(0), batches)
    return SampleScorer(Reference.of(samples.choosing, kind), samples.confirming, score)


def calibrated(count):
    x = torch.randn(count, 2, 5) * torch.tensor([[4.0], [1.0]])
    return x, torch.multinomial(x[:, 0].softmax(1), 1)[:, 0]


def test_the_smooth_drop_is_the_true_one_and_the_budget_holds_on_new_data():
    torch.manual_seed(0)
    x, labels = calibrated(200_000)
    dense, *others = (
        100 * (Noisy(s)(x).argmax(1) == labels).double().mean() for s in (0, 0.3, 0.6)
    )
    assert dense - others[0] < 0.6 < 1 < dense - others[1]
    verdicts = [
        [Judge(scorer, 1).verdict(Noisy(share)) for share in (0.1, 0.6)]
        for scorer in map(scorer_of, x[:12_000].split(600))
    ]
    assert all(light.usage <= 1 for light, _ in verdicts)
    assert sum(heavy.usage <= 1 for _, heavy in verdicts) <= 2
    mean = sum(heavy.drop for _, heavy in verdicts) / len(verdicts)
    assert mean == pytest.approx(float(dense - others[1]), rel=0.25)


def test_the_budget_holds_where_the_lost_detail_told_more_than_the_dense_model_made_of_it():
    torch.manual_seed(0)
    x, _ = calibrated(200_000)
    judge, shares = partial(Judge, scorer_of(x[:2560]), 1), torch.arange(0.2, 0.6, 0.01).tolist()
    share = max(share for share in shares if judge().verdict(Noisy(share)).usage <= 1)
    chances = Noisy(-0.15 * share)(x).softmax(1)  # the truth lies beyond the dense model
    dense, found = (chances.gather(1, Noisy(s)(x).argmax(1, keepdim=True)) for s in (0, share))
    assert 0.6 < 100 * (dense - found).mean() <= 1


@pytest.mark.parametrize("scale", [0.1, 0.4])
def test_a_classifier_that_is_too_modest_seems_to_lose_no_less(scale):
    torch.manual_seed(0)
    x, labels = calibrated(100_000)
    dense, noisy = (100 * (Noisy(s)(x).argmax(1) == labels).double().mean() for s in (0, 0.6))
    drop = Judge(scorer_of(scale * x[:2000]), None).verdict(Noisy(0.6), is_final=True).drop
    assert 0.9 < drop / (dense - noisy) < 1.5


def test_the_drop_is_the_same_in_batches_of_one():
    torch.manual_seed(0)
    x = torch.randn(300, 2, 2) * torch.tensor([[4.0], [0.3]])
    drops = []
    for size in (1, 300):
        data = Calibration(Noisy(0), x.split(size))
        drops.append(
            SampleScorer(Reference.of(data, "logits"), data, None).choosing(Noisy(1)).smooth
        )
    torch.testing.assert_close(*drops, rtol=1e-3, atol=1e-4)


def test_a_change_among_many_unlikely_classes_costs_nothing():
    x = torch.zeros(200, 2, 1000)
    x[:, 0, 0], x[:, 1, 0] = 7, torch.tensor([1.0, -1.0]).repeat(100)  # from 29% to 75% sure
    assert Judge(scorer_of(x), 1).verdict(Noisy(1)).drop < 0.01


def test_labels_count_only_if_they_are_the_model_s_classes():
    torch.manual_seed(0)
    x, labels = calibrated(600)
    assert scorer_of(x, labels).name == "top-1 (%)"
    assert scorer_of(x, labels.roll(1)).name == scorer_of(x).name == "expected agreement"


def test_a_task_s_score_is_compared_sample_by_sample():
    score = Score("closeness", lambda batch, dense, output: 90 - (output - dense).abs().amax(1))
    judge = Judge(scorer_of(torch.ones(300, 2, 5), score=score), 1)
    verdict = judge.verdict(Noisy(0.5))
    assert (judge.score_name, verdict.dense_score, verdict.drop) == ("closeness", 90, 0.5)


@pytest.mark.parametrize(("base", "limit"), [(0.1, 0.25), (0.5, 0.5), (2, 1)])
def test_a_preferred_drop_holds_unless_the_base_loses_more(base, limit):
    score = Score("closeness", lambda batch, dense, output: -(output - dense).abs().amax(1))
    judge = Judge(
        scorer_of(torch.ones(300, 2, 5), score=score, kind="values"), 1, preferred_drop=0.25
    )
    usages = [judge.verdict(Noisy(share)).usage for share in (base, 0.95 * limit, 1.05 * limit)]
    assert [usage <= 1 for usage in usages] == [base <= 1, True, False]


def test_evaluate_has_the_last_word_but_its_luck_does_not():
    torch.manual_seed(0)
    scorer, drops = scorer_of(calibrated(600)[0]), {0: 0, 0.1: 0.9, 0.7: 3, 0.6: 0.1, 9: 0}
    judges = [EvaluateJudge(scorer, 1, lambda m: -drops[m.share], Noisy(0)) for _ in range(2)]
    assert [judges[0].verdict(Noisy(share)).usage > 1 for share in (0.1, 0.7, 0.6)] == [True] * 3
    assert judges[1].verdict(Noisy(9)).usage == 0
