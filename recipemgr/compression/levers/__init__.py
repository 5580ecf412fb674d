"""The ways to make a model faster. A new one is a file here, and a line in ``LEVERS``."""

from recipemgr.compression.levers.base import Lever
from recipemgr.compression.levers.channels import Channels
from recipemgr.compression.levers.heads import Heads
from recipemgr.compression.levers.precision import Precision
from recipemgr.compression.levers.resolution import Resolution
from recipemgr.compression.levers.zeros import Zeros

__all__ = ["LEVERS", "Lever"]

# In the order in which they act.
LEVERS: tuple[Lever, ...] = (
    Resolution(),
    Heads(),
    Channels(),
    Zeros(),
    Precision(),
)
