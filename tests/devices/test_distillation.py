import copy

import pytest
import torch
from torch import nn

from recipemgr.adapters.bridge import TrainerBridge
from tests.toys import MLP, STEPS, Training, assert_same, batch, entry, through_disk

both = pytest.mark.parametrize("tag", ["DistillationModifier", "PerLayerDistillationModifier"])


def devices(model):
    return {param.device for param in model.parameters()}


@both
def test_the_teacher_goes_where_the_student_goes(device, never_waiting, tag):
    student, teacher = MLP(), MLP()
    twin, twins_teacher = copy.deepcopy((student, teacher))
    wanted = Training(entry(tag), twin, distillation_teacher=twins_teacher).until(2).losses
    run = Training(entry(tag), student, distillation_teacher=teacher)
    x, _ = batch(student.to(device), 0)
    with torch.inference_mode():  # as in Lightning's sanity check
        run.optimizer.loss_update(x.sum(), student_outputs=student(x), student_inputs=x)
    torch.testing.assert_close(run.until(2).losses, wanted, rtol=1e-4, atol=1e-4)
    assert devices(teacher) == {device}
    with never_waiting():
        run.optimizer.loss_update(x.sum(), student_outputs=student(x), student_inputs=x).backward()

    x, _ = batch(student.cpu(), 0)
    run.optimizer.loss_update(x.sum(), student_outputs=student(x), student_inputs=x)
    assert devices(teacher) == {x.device}


@both
def test_a_teacher_on_another_accelerator_than_its_student_stays(device, tag):
    teacher = MLP().to(device)
    Training(entry(tag), distillation_teacher=teacher).until(2)
    assert devices(teacher) == {device}


def test_a_teacher_does_not_follow_offloaded_weights(device):
    student, teacher = MLP(), MLP()
    pytest.importorskip("accelerate").cpu_offload(student.fc1, torch.device("cpu"))
    optimizer = torch.optim.SGD(student.fc2.parameters())
    run = Training(
        entry("DistillationModifier"), student, lambda _: optimizer, distillation_teacher=teacher
    )
    x = torch.randn(4, 16)
    run.optimizer.loss_update(x.sum(), student_outputs=student(x), student_inputs=x)
    assert devices(teacher) == {x.device}


def test_a_teacher_that_does_not_fit_stays_on_the_cpu(device):
    if device.type != "cuda":
        pytest.skip("only CUDA's memory can be limited")
    student, teacher = MLP().to(device), MLP()
    teacher.ballast = nn.Linear(1 << 14, 1 << 14)
    run = Training(entry("DistillationModifier"), student, distillation_teacher=teacher)
    torch.cuda.empty_cache()
    room = torch.cuda.memory_reserved() + (1 << 29)
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    try:
        with pytest.warns(UserWarning, match="does not fit on cuda:0, so it runs on cpu"):
            run.until(2)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert devices(teacher) == {torch.device("cpu")}


def test_under_a_trainer_a_fused_optimizer_resumes_from_a_state_on_the_cpu(device):
    def train(steps, saved=None):
        torch.manual_seed(0)
        model, teacher = MLP().to(device), MLP()
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        recipe = entry("PerLayerDistillationModifier")
        bridge = TrainerBridge(recipe, {"distillation_teacher": teacher})
        if saved:
            model.load_state_dict(saved[0])
            optimizer.load_state_dict(saved[1])
        bridge.attach(model, optimizer, STEPS, steps[0], saved and saved[2])
        for step in steps:
            x, _ = batch(model, step)
            bridge.begin(step, step + 1)
            optimizer.zero_grad()
            optimizer.loss_update(model(x).sum(), student_inputs=x).backward()
            optimizer.step()
        return through_disk([part.state_dict() for part in (model, optimizer, bridge)])

    assert_same(train([1, 2], train([0]))[0], train([0, 1, 2])[0])


@pytest.mark.parametrize("rows", [16, 7, 1])
def test_layers_are_distilled_under_data_parallel(device, rows):
    if device.type != "cuda":
        pytest.skip("DataParallel needs CUDA")
    gradients = []
    for device_ids in ([0], [0, 0, torch.cuda.device_count() - 1]):
        torch.manual_seed(0)
        model = MLP().to(device)
        run = Training(entry("PerLayerDistillationModifier"), model, distillation_teacher=MLP())
        parallel, x = nn.DataParallel(model, device_ids), batch(model, 0)[0][:rows]
        parallel(-x)
        run.optimizer.loss_update(parallel(x).sum(), student_inputs=x).backward()
        gradients.append([param.grad for param in run.optimizer.param_groups[0]["params"]])
    torch.testing.assert_close(*gradients)
