"""The old import path of `Workload`."""

from tiltlm.bench.measuring import Workload

__all__ = ["Workload"]
