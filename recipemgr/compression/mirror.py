"""How much of the change in an image classifier's outputs costs accuracy.

Part of a model's logits is noise of its own: the mirror image of a photograph gets other ones,
which are as good. A compressed model loses some of that noise. This moves it away from the dense
model, but not from the truth. With logits d on an image, m on its mirror image and c from the
candidate, the noise of m is independent of the others', so the squared error truly grows by
|c - m|^2 - |d - m|^2, which is |c - d|^2 - 2 (c - d)(m - d).
"""

from __future__ import annotations

from dataclasses import replace

from torch import Tensor

from recipemgr.model.augmentation import is_image
from recipemgr.model.calibration import Calibration, inputs_of
from recipemgr.model.calling import map_tensors

_RIVALS = 5  # the classes that count, as the unlikely ones turn no decision
_LEAST_HARM = 0.5
_MOST_TURNED = 0.025  # of the surer half of the decisions


def mirrored(data: Calibration) -> Calibration | None:
    """Return the mirror images of the samples, if those are images."""
    inputs = [inputs_of(data.model, batch) for batch in data.batches]
    if not all(map(is_image, inputs)):
        return None
    return replace(data, batches=[(map_tensors(x, lambda t: t.flip(3)), None) for x in inputs])


def is_as_good(dense: Tensor, mirror: Tensor) -> bool:
    """Tell whether mirroring keeps the class, unlike that of a digit. Noise turns close calls."""
    sureness = dense.log_softmax(1).amax(1)
    turned = (dense.argmax(1) != mirror.argmax(1))[sureness >= sureness.median()]
    return bool(turned.float().mean() <= _MOST_TURNED)


def harmful_share(dense: Tensor, mirror: Tensor, found: Tensor) -> float:
    """Estimate the share of the squared change that is error, and add its standard error."""
    rivals = (dense + mirror).topk(min(dense.shape[1], _RIVALS)).indices
    leads = (logits.gather(1, rivals) for logits in (dense, mirror, found))
    dense, mirror, found = (own - own.mean(1, keepdim=True) for own in leads)
    # Logits that all shrink alike keep their order, so what the others share with d is made d.
    scaled = (own * (dense.square().sum() / (own * dense).sum()) for own in (found, mirror))
    change, noise = (own - dense for own in scaled)
    whole = change.square().sum(1)
    harm = whole - 2 * (change * noise).sum(1)
    share = harm.sum() / whole.sum()
    error = (harm - share * whole).norm() / whole.sum()
    return float((share + error).nan_to_num(1).clamp(_LEAST_HARM, 1))
