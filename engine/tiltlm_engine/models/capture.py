"""Captures work on a GPU as a CUDA graph, and on a CPU as a tape."""

import contextlib
import gc
import threading
from collections import defaultdict
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from tiltlm_kernels.tape import Tape

Captured = tuple[Callable[[], object], list[Tensor]]  # the replay, and the tensors that it leaves its results in
_capturing = threading.Lock()
_abandoned: list[torch.cuda.CUDAGraph] = []


class CaptureInvalidated(RuntimeError):
    """CUDA did not complete a capture."""


class Recorder(Protocol):
    def record(self, work: Callable[[], list[Tensor]], pool: str) -> Captured:
        """On a GPU no work is done until the replay. A pool's graphs share memory, so one spoils another's results."""

    def release(self, pool: str) -> None:
        """Once all the pool's graphs are gone."""


def record_alone(recorder: Recorder, work: Callable[[], list[Tensor]], pool: str = "") -> Captured:
    """With no garbage collection, which could free another engine's graph. That would break the capture."""
    with _capturing:
        collecting = gc.isenabled()
        try:
            gc.disable()
            return recorder.record(work, pool)
        finally:
            if collecting:
                gc.enable()


class CudaRecorder:
    def __init__(self, device: torch.device) -> None:
        self._device, self._handles = device, defaultdict[str, Any](torch.cuda.graph_pool_handle)
        # cuBLAS keeps a stream's workspace in the pool of its first capture, so pools must not share a stream.
        self._streams = defaultdict[str, torch.cuda.Stream](lambda: torch.cuda.Stream(device))

    def record(self, work: Callable[[], list[Tensor]], pool: str) -> Captured:
        # Not `torch.cuda.graph`, which waits for the device and empties the allocator's cache.
        graph, handle = torch.cuda.CUDAGraph(), self._handles[pool]
        with torch.cuda.device(self._device), torch.cuda.stream(self._streams[pool]):
            graph.capture_begin(handle, capture_error_mode="thread_local")
            try:
                return graph.replay, work()
            finally:
                try:
                    graph.capture_end()
                except RuntimeError as error:
                    self._leave_capture_mode(graph, handle)
                    raise CaptureInvalidated(error.__context__ or error) from error

    def release(self, pool: str) -> None:
        """A handle ends with its last graph. A capture cannot take the allocator's idle blocks, so they are freed."""
        self._handles.pop(pool, None)
        with _capturing:
            torch.cuda.empty_cache()

    def _leave_capture_mode(self, graph: torch.cuda.CUDAGraph, handle: Any) -> None:
        """In torch 2.11, `capture_end` throws before it tells the allocators and the random generator."""
        device = torch.cuda.current_device()
        with contextlib.suppress(RuntimeError):  # raised where torch has done it
            torch._C._cuda_endAllocateToPool(device, handle)
            torch._C._cuda_releasePool(device, handle)
            _abandoned.append(graph)  # the pinned-memory allocator keeps a pointer to it, which no API removes
            completed = torch.cuda.CUDAGraph()  # only a completed capture takes the generator out of capture mode
            completed.capture_begin(capture_error_mode="thread_local")
            torch.zeros(1, device=self._device)  # torch warns of an empty graph
            completed.capture_end()


class TapeRecorder:
    """It does the work as it records it, and each tape has memory of its own."""

    def record(self, work: Callable[[], list[Tensor]], pool: str) -> Captured:
        tape = Tape()
        return tape.replay, tape.record(work)

    def release(self, pool: str) -> None:
        pass
