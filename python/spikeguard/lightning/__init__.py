"""spikeguard for Lightning: a drop-in `SpikeDetection`, and the full guard as `GuardCallback`."""

from ._exception import TrainingSpikeException
from ._guard_callback import GuardCallback
from ._spike_detection import SpikeDetection

__all__ = ["GuardCallback", "SpikeDetection", "TrainingSpikeException"]
