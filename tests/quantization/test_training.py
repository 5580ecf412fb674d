import copy
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from recipemgr.errors import UserError
from recipemgr.quantization import is_quantized, is_quantizer_key
from tests.quantization.nets import Block, qat, quantized
from tests.toys import MLP, ConvNet, Training, assert_same, batch, one_shot, predict, snapshot


def ranges(model):
    state = snapshot(model)
    return {key: state[key] for key in state if is_quantizer_key(key) and "flags" not in key}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_it_trains_under_autocast_across_its_start(dtype):
    run = Training(qat(1), ConvNet())
    while run.optimizer.wrapped_steps < 24:
        x, y = batch(run.model, 0)
        run.optimizer.zero_grad()
        with torch.autocast("cpu", dtype):
            outputs = run.model(x)
            loss = nn.functional.cross_entropy(outputs, y)
        loss.backward()
        run.optimizer.step()
        run.losses.append(loss.item())
    assert outputs.dtype == dtype
    assert run.losses[-1] < run.losses[5]
    assert all(r.dtype == torch.float32 and r[2] == 1 for r in ranges(run.model).values())


def test_before_its_start_training_is_that_of_a_float_model():
    model = ConvNet()
    plain = Training("- !EpochRangeModifier {start_epoch: 0, end_epoch: 9}\n", copy.deepcopy(model))
    run = Training(qat(2), model).until(8)
    assert run.losses == plain.until(8).losses
    run.manager.finalize()
    assert_same(model.state_dict(), plain.model.state_dict())
    assert pickle.dumps(model).count(b"recipemgr") == 0


def test_ranges_and_statistics_freeze_on_schedule():
    recipe = qat(0, disable_quantization_observer_epoch=1, freeze_bn_stats_epoch=2)
    run, moved = Training(recipe, ConvNet()), []
    for _ in range(12):
        before = snapshot(run.model)
        run.step()
        keys = ("conv.quantizer_input0", "bn.running_mean", "conv.weight")
        moved.append([not torch.equal(before[key], snapshot(run.model)[key]) for key in keys])
    # A modifier acts within the optimizer's step, after that step's forward pass.
    assert torch.tensor(moved).sum(0).tolist() == [5, 9, 12]


def test_an_ordinary_step_reads_nothing_back_from_its_device():
    run = Training(qat(), ConvNet()).until(2)
    model = run.model.to("meta")  # where any read raises
    model(torch.empty(4, *model.input_shape, device="meta")).sum().backward()
    run.optimizer.emulated_step()
    assert model.conv.weight.grad.is_meta


def test_gradient_checkpointing_observes_a_batch_once():
    plain = Training(qat(), ConvNet()).until(1).model
    plain.zero_grad()
    twin, x = copy.deepcopy(plain), 3 * batch(plain, 5)[0]
    plain(x).sum().backward()
    checkpoint(twin, x, use_reentrant=False).sum().backward()
    assert_same(ranges(twin), ranges(plain))
    assert_same(twin.conv.weight.grad, plain.conv.weight.grad)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_are_independent(duplicate):
    x = Block.input()
    model = quantized(Block(), x)
    twin, wanted = duplicate(model), model(x)
    with torch.no_grad():
        model.train()(9 * x)
        model.conv.weight.zero_()
    assert_same(twin(x), wanted)


def test_a_replica_of_data_parallel_runs_its_own_weights():
    layer = quantized(nn.Linear(2, 2, bias=False), torch.ones(1, 2))
    replica = layer._replicate_for_data_parallel()
    replica.weight, replica.bias = torch.zeros(2, 2), None
    assert not replica(torch.ones(2)).any()
    assert layer(torch.ones(2)).all()


def test_a_run_that_ends_before_its_start_is_warned_of_and_left_in_float():
    run = Training(qat(1)).until(4)
    with pytest.warns(UserWarning, match="was to start at epoch 1, but the run stopped at epoch 1"):
        run.manager.finalize()
    assert not any("quantizer" in key for key in run.model.state_dict())


def test_a_stage_that_a_later_one_replaced_has_had_its_effect(recwarn):
    four_bits = qat(1, scheme={"weights": {"num_bits": 4}})
    Training(qat(0) + four_bits + qat(2)).until(12).manager.finalize()
    assert not [warning for warning in recwarn if "no effect" in str(warning.message)]


def test_norms_that_are_synchronized_after_the_attach_keep_their_quantizers():
    run = Training(qat(freeze_bn_stats_epoch=1), ConvNet())
    keys = run.model.state_dict().keys()
    assert isinstance(nn.SyncBatchNorm.convert_sync_batchnorm(run.model).bn, nn.SyncBatchNorm)
    before = run.until(6).model.bn.running_mean.clone()
    assert_same(run.until(8).model.bn.running_mean, before)
    assert run.model.state_dict().keys() == keys


def test_a_float_state_dict_loads_as_off():
    model, plain = quantized(MLP(), torch.randn(4, 16)), MLP()
    model.load_state_dict(plain.state_dict())
    assert not is_quantized(model)
    assert_same(predict(model), predict(plain))


@pytest.mark.parametrize(
    "as_batches",
    [
        lambda x: DataLoader(TensorDataset(x), 4),
        lambda x: DataLoader(TensorDataset(x, torch.zeros(8)), 4),
        lambda x: [{"x": part, "labels": torch.zeros(4)} for part in x.split(4)],
        lambda x: [{"image": part, "label": torch.zeros(4)} for part in x.split(4)],
        lambda x: iter(x.split(4)),
    ],
)
def test_calibration_takes_batches_of_any_shape_and_trains_nothing(as_batches):
    model, x = Block(), Block.input()
    wanted = one_shot(qat(), copy.deepcopy(model), calibration_dataloader=x.split(4))
    before = snapshot(model)
    one_shot(qat(), model, calibration_dataloader=as_batches(x))
    assert_same(model.state_dict(), wanted.state_dict())
    assert_same({key: model.state_dict()[key] for key in before}, dict(before))
    assert model.training


def test_calibration_cycles_through_the_users_function():
    seen = []

    def feed(number, module):
        seen.append(number)
        module(batch(module, number)[0])

    recipe = qat(num_calibration_steps=5)
    one_shot(recipe, MLP(), calibration_dataloader=[1, 2], calibration_function=feed)
    assert seen == [1, *[1, 2, 1, 2, 1], 1]  # apply compares the first batch, before and after


def test_offloaded_weights_are_refused():
    with pytest.raises(UserError, match=r"cannot quantize .*meta device"):
        one_shot(qat(), MLP().to("meta"))


def test_a_layer_that_is_ignored_may_be_offloaded():
    model = MLP()
    pytest.importorskip("accelerate").cpu_offload(model.fc2, torch.device("cpu"))
    one_shot(qat(ignore=["fc2"]), model, calibration_dataloader=[torch.randn(4, 16)])
    assert is_quantized(model.fc1) and not is_quantized(model.fc2)


def test_missing_calibration_data_is_named():
    with pytest.warns(UserWarning, match="applied without data"):
        one_shot(qat(), MLP())
    with pytest.raises(UserError, match="gave no batch"):
        one_shot(qat(), MLP(), calibration_dataloader=[])
