"""What follows from a recipe alone: order, length and phases; composing and rescaling."""

import pytest

from recipemgr import RecipeError
from recipemgr.recipe import compose, dump, load, rescale
from tests.recipe.samples import group, modifier, prune, quantize, rate, span, stage


def held(**fields):
    return modifier("ConstantPruning", params="__ALL__", **fields)


def decay(lr_class, kwargs, start, end=-1):
    fields = {"lr_class": lr_class, "lr_kwargs": kwargs, "init_lr": 0.1}
    return modifier("LearningRate", start_epoch=start, end_epoch=end, **fields)


def test_order_is_by_end_then_start_then_tag_then_place():
    acting = [span(1, 2), span(0, 3), prune(0, 3), held(), rate(0.2, end_epoch=1), rate(0.1)]
    written = [acting[place] for place in (4, 2, 5, 3, 1, 0)]
    assert load("".join(written)).ordered == tuple(load(line).ordered[0] for line in acting)


def test_stages_act_by_their_greatest_end_then_their_least_start():
    text = (
        stage("d", quantize(9))
        + stage("c", span(3, 5))
        + stage("b", span(2, 5))
        + stage("a", held(), span(0, 2))
    )
    recipe = load(text)
    assert list(recipe.stages) == ["d", "c", "b", "a"]
    assert [m.start_epoch for m in recipe.ordered] == [0, -1, 2, 3, 9]


@pytest.mark.parametrize(
    ("text", "least", "greatest"),
    [
        (span(1.5, 3.2), 1, 4),
        (span("eval(0.3 / 0.1)", "eval(0.1 * 3 * 20)"), 3, 6),
        (held(), -1, -1),
        (held(end_epoch=2), -1, 2),
        (rate(0.1, 2, end_epoch=9), 2, 2),
        (held() + quantize(4, freeze_bn_stats_epoch=9), 4, 4),
    ],
)
def test_min_and_max_epochs(text, least, greatest):
    recipe = load(text)
    assert (recipe.min_epochs, recipe.max_epochs) == (least, greatest)
    assert type(recipe.min_epochs) is type(recipe.max_epochs) is int


@pytest.mark.parametrize(
    ("text", "phases"),
    [
        (span(0, 5), ["dense"] * 6),
        (prune(1, 2) + quantize(4), ["dense", None, None, "pruned", None, "pruned_quantized"]),
        (
            quantize(1) + prune(3, 4),
            ["dense", None, "dense_quantized", None, None, "quantized_pruned"],
        ),
        (prune(0, 2) + quantize(2), [None] * 3 + ["quantized_pruned"] * 3),
        (held(), ["pruned"] * 6),
    ],
)
def test_phases(text, phases):
    assert [load(text).phase(epoch) for epoch in range(6)] == phases


def test_composing_closes_the_base_and_delays_the_addition():
    base = span(0, 4.5) + held() + quantize(3) + rate(0.1)
    addition = (
        held()
        + span(0, 2)
        + quantize(1, freeze_bn_stats_epoch=2, disable_quantization_observer_epoch=1.5)
        + decay("MultiStepLR", "{milestones: [1], gamma: 0.1}", 0)
    )
    expected = stage("stage_0", span(0, 4.5), held(end_epoch=5), quantize(3), rate(0.1)) + stage(
        "stage_1",
        held(start_epoch=5),
        span(5, 7),
        quantize(6, freeze_bn_stats_epoch=7, disable_quantization_observer_epoch=6.5),
        decay("MultiStepLR", "{milestones: [6], gamma: 0.1}", 5),
    )
    assert compose(load(base), load(addition)) == load(expected)
    kept = compose(load(base), load(addition), keep_original_epochs=True)
    assert kept == load(stage("stage_0", base) + stage("stage_1", addition))


def test_a_base_without_epochs_ends_at_zero():
    composed = compose(load(held()), load(held()))
    assert [(m.start_epoch, m.end_epoch) for m in composed.ordered] == [(-1, 0), (0, -1)]


def test_composed_stages_are_named_and_keep_their_metadata():
    plain = load("__metadata__: {by: me}\n" + group(span(0, 1)))
    staged = load(stage("a", span(0, 1), header="__metadata__: {n: 1}\n") + stage("b", span(1, 2)))
    assert list(compose(staged, plain).stages) == ["a", "b", "stage_3"]
    composed = compose(plain, staged)
    assert list(composed.stages) == ["pre_a", "a", "b"]
    assert load(dump(composed)).metadata == {"pre_a": {"by": "me"}, "a": {"n": 1}}
    assert "__metadata__" not in dump(composed, include_metadata=False)
    with pytest.raises(RecipeError, match="stage named 'a'"):
        compose(staged, staged)


def test_rescaling_moves_every_epoch_and_keeps_the_targets():
    def recipe(k, exponential):
        cyclic = {"lr_func": "cyclic_linear", "init_lr": 1, "final_lr": 0, "start_epoch": 0}
        return load(
            span(0, 80 * k)
            + held()
            + prune(8 * k, 40 * k, update_frequency=2 * k)
            + prune(40 * k, 48 * k, update_frequency=-1)
            + quantize(72 * k, freeze_bn_stats_epoch=76 * k)
            + decay("MultiStepLR", f"{{milestones: [{20 * k}, {60 * k}], gamma: 0.1}}", 0)
            + decay("CosineAnnealingWarmRestarts", f"{{lr_min: 0, cycle_epochs: {4 * k}}}", 0)
            + modifier("LearningRateFunction", **cyclic, end_epoch=8 * k, cycle_epochs=k)
            + exponential
        )

    original = recipe(1, decay("ExponentialLR", "{gamma: 0.9}", 4))
    assert rescale(original, 20) == recipe(
        0.25, decay("StepLR", "{step_size: 0.25, gamma: 0.9}", 1)
    )
    assert rescale(original, 80) == original
    assert all(rescale(original, epochs).max_epochs == epochs for epochs in range(1, 40))


def test_a_rescaled_run_is_as_long_as_asked_even_if_the_recipe_ends_in_mid_epoch():
    scaled = rescale(load(prune(0, 1.5)), 20)
    assert (scaled.of_kind("pruning")[0].end_epoch, scaled.max_epochs) == (15, 20)


@pytest.mark.parametrize("epochs", [0, -1, float("nan"), float("inf"), "3", True, 1e30])
def test_rescaling_needs_a_sensible_length(epochs):
    with pytest.raises(RecipeError):
        rescale(load(span(0, 2)), epochs)


def test_a_recipe_without_epochs_cannot_be_rescaled():
    with pytest.raises(RecipeError, match="EpochRangeModifier"):
        rescale(load(held()), 3)
