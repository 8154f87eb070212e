"""Captures work on a GPU as a CUDA graph, and on a CPU as a tape."""

import gc
import threading
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from tiltlm_kernels.tape import Tape

Captured = tuple[Callable[[], object], list[Tensor]]  # the replay, and the tensors that it leaves its results in
_capturing = threading.Lock()


class Recorder(Protocol):
    def record(self, work: Callable[[], list[Tensor]]) -> Captured:
        """On a GPU no work is done until the replay. Graphs share memory, so a replay may spoil others' results."""

    def reset(self) -> None:
        """After a failure, or once all its graphs are gone."""


def record_alone(recorder: Recorder, work: Callable[[], list[Tensor]]) -> Captured:
    """With no garbage collection, which could free another engine's graph. That would break the capture."""
    with _capturing:
        collecting = gc.isenabled()
        try:
            gc.disable()
            return recorder.record(work)
        finally:
            if collecting:
                gc.enable()


class CudaRecorder:
    def __init__(self, device: torch.device) -> None:
        self._device, self._stream, self._pool = device, torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    def record(self, work: Callable[[], list[Tensor]]) -> Captured:
        # Not `torch.cuda.graph`, which waits for the device and empties the allocator's cache.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                results = work()
            finally:
                graph.capture_end()
        return graph.replay, results

    def reset(self) -> None:
        """A pool ends with its last graph. A capture cannot take the allocator's idle blocks, so they are freed."""
        self._pool = torch.cuda.graph_pool_handle()
        with _capturing:
            torch.cuda.empty_cache()


class TapeRecorder:
    """It does the work as it records it, and each tape has memory of its own."""

    def record(self, work: Callable[[], list[Tensor]]) -> Captured:
        tape = Tape()
        return tape.replay, tape.record(work)

    def reset(self) -> None:
        pass
