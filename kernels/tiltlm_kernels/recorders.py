"""Records a function's device work for replay, behind one interface: as a CUDA graph, or on a CPU as a `Tape`."""

import contextlib
import gc
import threading
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tiltlm_kernels.tape import MemoryPool, Tape

Captured = tuple[Callable[[], object], list[Tensor]]  # the replay, and the tensors that it leaves its results in
_capture_lock = threading.Lock()
_abandoned: list[torch.cuda.CUDAGraph] = []


class CaptureInvalidated(RuntimeError):
    """CUDA did not complete a capture."""


def record_without_gc(recorder: "Recorder", work: Callable[[], list[Tensor]], pool: str = "") -> Captured:
    """Captures `work` with the garbage collector off, since freeing another engine's graph would break the capture."""
    with _capture_lock:
        was_enabled = gc.isenabled()
        try:
            gc.disable()
            return recorder.record(work, pool)
        finally:
            if was_enabled:
                gc.enable()


class CudaRecorder:
    def __init__(self, device: torch.device) -> None:
        """Starts with no CUDA graph memory pools. Each named pool gets a handle and a capture stream at first use."""
        self._device, self._pool_handles = device, defaultdict[str, Any](torch.cuda.graph_pool_handle)
        # cuBLAS keeps a stream's workspace in the pool of its first capture, so pools must not share a stream.
        self._streams = defaultdict[str, torch.cuda.Stream](lambda: torch.cuda.Stream(device))

    def record(self, work: Callable[[], list[Tensor]], pool: str) -> Captured:
        """Captures `work` without running it. A pool's graphs share memory, so one overwrites another's results."""
        # Not `torch.cuda.graph`, which waits for the device and empties the allocator's cache.
        graph, handle = torch.cuda.CUDAGraph(), self._pool_handles[pool]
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
        """Frees a pool whose graphs are gone. The cache is emptied, since a capture cannot use its idle blocks."""
        self._pool_handles.pop(pool, None)  # the pool was destroyed with its last graph
        with _capture_lock:
            torch.cuda.empty_cache()

    def _leave_capture_mode(self, graph: torch.cuda.CUDAGraph, handle: Any) -> None:
        """Cleans up a failed capture: torch 2.11's `capture_end` throws before it tells the allocators and the RNG."""
        device = torch.cuda.current_device()
        with contextlib.suppress(RuntimeError):  # raised if this version of torch has already cleaned up
            torch._C._cuda_endAllocateToPool(device, handle)
            torch._C._cuda_releasePool(device, handle)
            _abandoned.append(graph)  # the pinned-memory allocator keeps a pointer to it, which no API removes
            completed = torch.cuda.CUDAGraph()  # only a completed capture takes the generator out of capture mode
            completed.capture_begin(capture_error_mode="thread_local")
            torch.zeros(1, device=self._device)  # torch warns of an empty graph
            completed.capture_end()


class TapeRecorder:
    def __init__(self) -> None:
        self._pools = defaultdict[str, MemoryPool](lambda: MemoryPool(list))

    def record(self, work: Callable[[], list[Tensor]], pool: str) -> Captured:
        """Runs `work` and records it. A pool's tapes share memory, so one overwrites another's results."""
        tape = Tape(self._pools[pool])
        return tape.replay, tape.record(work)

    def release(self, pool: str) -> None:
        self._pools.pop(pool, None)


Recorder = CudaRecorder | TapeRecorder


def default_recorder(device: torch.device, backend: str) -> Recorder | None:
    """Returns the recorder for Triton on CUDA or for torch on a CPU. Any other pair gets None, and runs eagerly."""
    if backend == "triton":
        return CudaRecorder(device) if device.type == "cuda" else None
    return TapeRecorder() if device.type == "cpu" else None
