import torch

from recipemgr.model.calibration import Calibration
from recipemgr.model.centring import centred
from tests.toys import ConvNet


def test_a_change_of_weights_keeps_the_mean_output_and_the_model_stays_as_it_was_trained():
    model, x = ConvNet(groups=2).eval(), torch.randn(8, 4, 6, 6)
    before = model(x).mean(0)
    with centred(Calibration(model, []), [x]):
        model.fc.weight.data += 1
        torch.testing.assert_close(model(x).mean(0), before)
        for layer in (model.conv, model.mix):
            layer.weight.data += 0.1
        trained = model(x + 1)
    torch.testing.assert_close(model(x + 1), trained)
    assert not any(module._forward_hooks for module in model.modules())
