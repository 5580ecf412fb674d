"""Post-training calibration: activation ranges from data, and a warning if they do harm."""

from recipemgr.quantization.calibration.ranges import DEFAULT_METHOD, calibrate
from recipemgr.quantization.calibration.statistics import Method

__all__ = ["DEFAULT_METHOD", "Method", "calibrate"]
