"""Recipes that need more from the trainer than steps."""

import pytest
import torch

from recipemgr import shrink
from recipemgr.adapters.torchvision import build_model, load_classifier
from recipemgr.errors import UserError
from tests.tasks.images.runs import assert_same, short

SPAN = "start_epoch: 1, end_epoch: 2, update_frequency: 0.5"
RAMP = f"{SPAN}, params: [conv2.weight], init_sparsity: 0.25, final_sparsity: 0.5"


def recipe(modifier):
    return f"- !EpochRangeModifier {{start_epoch: 0, end_epoch: 3}}\n- !{modifier}\n"


DISTIL = recipe("DistillationModifier {start_epoch: 0, hardness: 1}")


@pytest.mark.parametrize(
    "modifier",
    [
        f"OBSPruningModifier {{{RAMP}, num_grads: 5, grad_sampler_kwargs: {{batch_size: 48}}}}",
        f"MFACPruningModifier {{{RAMP}, num_grads: 4, fisher_block_size: 20}}",
        f"RigLPruningModifier {{{SPAN}, params: [conv2.weight], final_sparsity: 0.5}}",
    ],
    ids=lambda text: text.split()[0],
)
def test_gradient_samples_are_supplied_and_resume(modifier, tmp_path):
    result = short(recipe=recipe(modifier), output_dir=tmp_path)
    assert (result.model.conv2.weight == 0).float().mean() == pytest.approx(0.5, abs=0.01)
    resumed = short(resume=tmp_path / "checkpoint-best-dense.pth")
    assert resumed.losses == result.losses[3:]
    assert_same(resumed.model.state_dict(), result.model.state_dict())


def test_an_unknown_sampler_setting_is_refused_at_once():
    with pytest.raises(UserError, match="only batch_size, not 'batchsize'"):
        short(
            recipe=recipe(f"OBSPruningModifier {{{RAMP}, grad_sampler_kwargs: {{batchsize: 8}}}}")
        )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("steps", ["null", 2])
def test_calibration_data_is_supplied(steps):
    fields = (
        f"start_epoch: 2, disable_quantization_observer_epoch: 2, num_calibration_steps: {steps}"
    )
    assert short(recipe=recipe(f"QuantizationModifier {{{fields}}}")).quantized


def test_coupled_channels_are_traced_with_the_runs_own_images(tmp_path):
    pruner = f"StructuredPruningModifier {{{RAMP}, param_groups: auto}}"
    found = load_classifier(short(recipe=recipe(pruner), output_dir=tmp_path).checkpoint)
    assert shrink(found.model, found.example_input).conv2.out_channels == 20


def test_a_teacher_comes_from_a_checkpoint(finished):
    taught = short(recipe=DISTIL, distill_teacher=finished / "checkpoint.pth")
    alone = short(recipe=DISTIL, distill_teacher="disable")
    assert alone.losses == short(epochs=3).losses != taught.losses
    assert taught.losses[-1] < taught.losses[0]


@pytest.mark.parametrize("modifier", ["DistillationModifier", "PerLayerDistillationModifier"])
def test_self_distillation_starts_on_time(modifier):
    text = recipe(f"{modifier} {{start_epoch: 0.5}}")
    result = short(recipe=text, distill_teacher="self", clip_grad_norm=1)
    plain = short(epochs=3, clip_grad_norm=1)
    assert result.losses[:2] == plain.losses[:2]
    assert result.losses[2:] != plain.losses[2:]


@pytest.mark.parametrize(
    ("classes", "arch_key", "message"),
    [
        (10, None, "teacher_arch_key: needed, as .* names no architecture"),
        (7, "small_cnn", "distill_teacher: the model has 7 classes, and the data 10"),
        (10, "lenet_300_100", "distill_teacher: .*does not fit this model"),
    ],
)
def test_a_teacher_that_cannot_teach_is_refused(classes, arch_key, message, tmp_path):
    torch.save(build_model("small_cnn", classes).state_dict(), path := tmp_path / "teacher.pth")
    with pytest.raises(UserError, match=message):
        short(recipe=DISTIL, distill_teacher=path, teacher_arch_key=arch_key)


def test_logged_sparsities_are_shown(capsys):
    short(recipe=recipe("SparsificationLoggingModifier {start_epoch: 0}"), quiet=False)
    assert "conv3.weight" in capsys.readouterr().out
