"""Replays work as CUDA graphs, or on a CPU as tapes: one for each shape of its inputs.

The graphs of one name share a memory pool. A capture can reuse the blocks of a larger one but not of smaller ones, so
a shape that is larger than all before it starts a new pool, and the others are captured again as they are needed.
"""

import contextlib
import copy
import gc
import logging
import math
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tiltlm_kernels.backends import power_of_two
from tiltlm_kernels.tape import Tape
from tiltlm_kernels.transfer import upload, upload_into

KEPT_EVENTS = 4096
Signature = tuple[Hashable, ...]
# Besides its inputs, which it leaves as they are, it may use only tensors that never move, such as weights.
Work = Callable[[Any], list[Tensor]]
Captured = tuple[Callable[[], object], list[Tensor]]  # the replay, and the tensors that it leaves its results in
_capturing = threading.Lock()
_abandoned: list[torch.cuda.CUDAGraph] = []


def row_bucket(rows: int) -> int:
    """Batches are padded to a power of two, from 16 rows on to a multiple of 16, and from 256 on by up to an eighth."""
    return min(power_of_two(rows), rows + -rows % max(16, power_of_two(rows) // 16))


def coarse_bucket(size: int) -> int:
    """256, 4,096 and so on, for a size that costs little."""
    return 16 ** max(-(-(size - 1).bit_length() // 4), 2)


class GraphInput:
    """Its tensors and arrays are copied to the graph's before a replay. Its other fields choose the graph."""


@dataclass(frozen=True)
class GraphEvent:
    name: str
    shape: str
    failure: str | None  # why the work runs eagerly. None means that it was captured


def is_out_of_memory(error: Exception) -> bool:
    """torch's CPU allocator has no exception of its own."""
    said = any(words in str(error) for words in ("out of memory", "allocate memory"))
    return said or isinstance(error, MemoryError | torch.OutOfMemoryError)


@dataclass(frozen=True)
class _Graph:
    inputs: list[Tensor]
    replay: Callable[[], object]
    results: list[Tensor]

    def run(self) -> list[Tensor]:
        self.replay()
        return self.results


class Graphs:
    def __init__(self, recorder: "Recorder | None", device: torch.device) -> None:
        """With no recorder, everything runs eagerly."""
        self._recorder, self._device, self._paused = recorder, device, False
        self.events: deque[GraphEvent] = deque(maxlen=KEPT_EVENTS)
        self._graphs: dict[str, dict[Signature, _Graph]] = {}  # by name
        self._buffers: dict[Hashable, Tensor] = {}  # for inputs. Graphs share them, so one more holds no memory
        self._misses: Counter[tuple[str, Signature]] = Counter()  # the uses of a shape that had no graph
        self._broken: set[tuple[str, Signature]] = set()

    @property
    def enabled(self) -> bool:
        return self._recorder is not None and not self._paused

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Runs eagerly for a while, so that a step's operations can be watched."""
        try:
            self._paused = True
            yield
        finally:
            self._paused = False

    def turn_off(self, name: str, reason: str) -> None:
        self.events.append(GraphEvent(name, "all", reason))
        logging.getLogger("tiltlm").warning("running without CUDA graphs, since that of %s failed: %s", name, reason)
        self.clear()
        self._recorder = None

    def clear(self) -> None:
        """For when the tensors that the graphs read are about to be replaced."""
        self._buffers, self._misses = {}, Counter()
        for name in list(self._graphs):
            self._drop(name)

    def run(self, name: str, work: Work, inputs: Any, times: int = 1) -> list[Tensor]:
        """The last results of `work(inputs)`, done so many times. They last until the next call.

        The work gets each of the inputs' arrays as a tensor on the device.
        """
        if self._paused or not self._recorder:
            inputs = _mapped(inputs, lambda x: upload(x, self._device) if isinstance(x, np.ndarray) else x)
            return [work(inputs) for _ in range(times)][-1]
        signature, given = _parts(inputs)
        graph = self._graphs.get(name, {}).get(signature)
        own = graph.inputs if graph else [self._buffer(place, x) for place, x in enumerate(given)]
        for target, source in zip(own, given, strict=True):
            upload_into(target, source)
        if not graph:
            places = iter(own)
            inputs = _mapped(inputs, lambda x: next(places) if isinstance(x, Tensor | np.ndarray) else x)
            results, times = work(inputs), times - 1  # which also compiles its kernels, as a capture must not
            graph = self._captured(name, signature, own, lambda: work(inputs))
        for _ in range(times):
            results = graph.run() if graph else work(inputs)
        return results

    def _captured(
        self, name: str, signature: Signature, inputs: list[Tensor], work: Callable[[], list[Tensor]]
    ) -> _Graph | None:
        """If memory ran out, the shape is tried again at ever longer intervals."""
        assert self._recorder
        self._misses[key := (name, signature)] += 1
        if key in self._broken or self._misses[key].bit_count() > 1:
            return None
        if name in self._graphs and all(_size(inputs) > _size(x.inputs) for x in self._graphs[name].values()):
            self._drop(name)
        shape = " ".join(str(part) for part in signature if not isinstance(part, type))
        self._graphs.setdefault(name, {})
        try:
            graph = self._graphs[name][signature] = _Graph(inputs, *record_alone(self._recorder, work, name))
        except RuntimeError as error:
            reason, invalidated = str(error).partition("\n")[0], isinstance(error, CaptureInvalidated)
            self._broken |= set() if is_out_of_memory(error) else {key}
        else:
            del self._misses[key]
            self.events.append(GraphEvent(name, shape, None))
            return graph
        if invalidated:  # outside the handler, whose traceback holds the capture's memory
            self.turn_off(name, reason)
        else:
            self.events.append(GraphEvent(name, shape, reason))
            logging.getLogger("tiltlm").warning("one shape of %s runs eagerly, as its capture failed: %s", name, reason)
            self._drop(name)
        return None

    def _drop(self, name: str) -> None:
        del self._graphs[name]
        if self._recorder:
            self._recorder.release(name)

    def _buffer(self, place: int, like: Tensor | np.ndarray) -> Tensor:
        count, dtype = math.prod(like.shape), torch.as_tensor(like).dtype
        if (key := (place, dtype, power_of_two(count))) not in self._buffers:
            self._buffers[key] = torch.empty(key[2], dtype=dtype, device=self._device)
        return self._buffers[key][:count].view(like.shape)


def _size(inputs: list[Tensor]) -> int:
    return sum(x.numel() for x in inputs)


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """A copy with each leaf changed."""
    if isinstance(value, list | tuple):
        return [_mapped(item, change) for item in value]
    if not isinstance(value, GraphInput):
        return change(value)
    change(type(value))
    twin = copy.copy(value)
    vars(twin).update({name: _mapped(item, change) for name, item in vars(value).items()})
    return twin


def _parts(inputs: Any) -> tuple[Signature, list[Tensor | np.ndarray]]:
    """All that a graph fixes, and what is copied to it."""
    leaves: list[Any] = []
    _mapped(inputs, leaves.append)
    signature = [f"{x.dtype}{list(x.shape)}" if isinstance(x, Tensor | np.ndarray) else x for x in leaves]
    return tuple(signature), [x for x in leaves if isinstance(x, Tensor | np.ndarray)]


class CaptureInvalidated(RuntimeError):
    """CUDA did not complete a capture."""


def record_alone(recorder: "Recorder", work: Callable[[], list[Tensor]], pool: str = "") -> Captured:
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
        """No work is done until the replay. A pool's graphs share memory, so one spoils another's results."""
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
        """Once the pool's graphs are gone. A capture cannot take the allocator's idle blocks, so they are freed."""
        self._handles.pop(pool, None)  # it has ended with its last graph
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


Recorder = CudaRecorder | TapeRecorder
