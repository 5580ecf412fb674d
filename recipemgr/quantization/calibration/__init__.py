"""Setting activation ranges from data, without training."""

from recipemgr.quantization.calibration.passes import DEFAULT_METHOD, calibrate
from recipemgr.quantization.calibration.statistics import Method

__all__ = ["DEFAULT_METHOD", "Method", "calibrate"]
