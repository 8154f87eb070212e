"""Captures a function as a CUDA graph (on a CPU, a tape of native calls) for each input shape, and replays it.

The graphs of one name share a memory pool. A capture can reuse the blocks of a larger one but not of smaller ones, so
a shape that is larger than all before it starts a new pool, and the others are captured again as they are needed.
A caller whose shapes are many, or grow geometrically, can keep the pool instead.
"""

import contextlib
import copy
import logging
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, is_dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tiltlm_engine.base.staged_writes import byte_offsets, pack
from tiltlm_kernels.backends import next_power_of_2
from tiltlm_kernels.recorders import CaptureInvalidated, Recorder, TapeRecorder, record_without_gc
from tiltlm_kernels.tape import NotReplayable
from tiltlm_kernels.transfer import upload, upload_into

MAX_EVENTS = 4096
Key = tuple[Hashable, ...]
# It must not modify its inputs, and every other tensor that it uses must keep its address, as weights do.
Work = Callable[[Any], list[Tensor]]


def batch_size_bucket(rows: int) -> int:
    """Pads a batch size: to a power of two, from 16 to a multiple of 16, and from 256 by up to an eighth."""
    return min(next_power_of_2(rows), rows + -rows % max(16, next_power_of_2(rows) // 16))


def coarse_bucket(size: int) -> int:
    """Rounds up to 256, 4,096 or a higher power of 16, for a dimension whose padding costs little."""
    return 16 ** max(-(-(size - 1).bit_length() // 4), 2)


class GraphInput:
    """Its tensors and arrays are copied into a graph's input buffers. Its other fields are part of the graph's key."""


@dataclass(frozen=True)
class GraphEvent:
    name: str
    shape: str
    failure: str | None  # why the work runs eagerly. None means that it was captured


def is_out_of_memory(error: Exception) -> bool:
    """Also checks the message, since torch's CPU allocator has no exception type for it."""
    in_message = any(words in str(error) for words in ("out of memory", "allocate memory"))
    return in_message or isinstance(error, MemoryError | torch.OutOfMemoryError)


class _Inputs:
    """A graph's static inputs. Those that come from numpy arrays are views of one buffer, and take one upload."""

    def __init__(self, arrays: list[Any], buffer: Callable[[int, torch.dtype, int], Tensor]) -> None:
        """`buffer` returns memory for an argument's index, a dtype and a number of elements."""
        self._offsets = byte_offsets([x for x in arrays if type(x) is np.ndarray])
        self._packed, offsets = buffer(-1, torch.uint8, self._offsets[-1]), iter(self._offsets)
        self.tensors = [
            self._packed[next(offsets) :][: x.nbytes].view(torch.as_tensor(x).dtype).view(x.shape)
            if type(x) is np.ndarray
            else buffer(i, x.dtype, x.numel()).view(x.shape)
            for i, x in enumerate(arrays)
        ]
        is_in_place = self._packed.is_cpu and all(type(x) is np.ndarray for x in arrays)
        self._host_views = [x.numpy() for x in self.tensors] if is_in_place else None

    def load(self, arrays: list[Any]) -> None:
        if self._host_views:
            for view, array in zip(self._host_views, arrays, strict=True):
                view[...] = array
            return
        if on_host := [x for x in arrays if type(x) is np.ndarray]:
            self._packed.copy_(pack(on_host, self._offsets, self._packed.device), non_blocking=True)
        for tensor, array in zip(self.tensors, arrays, strict=True):
            if type(array) is not np.ndarray:
                upload_into(tensor, array)

    def numel(self) -> int:
        return sum(x.numel() for x in self.tensors)


class _Graph(NamedTuple):
    inputs: _Inputs
    replay: Callable[[], object]
    outputs: list[Tensor]


class Graphs:
    def __init__(self, recorder: Recorder | None, device: torch.device) -> None:
        """Starts an empty cache of graphs, which `recorder` captures. With no recorder, everything runs eagerly."""
        self._recorder, self._device, self._paused = recorder, device, False
        self.events: deque[GraphEvent] = deque(maxlen=MAX_EVENTS)
        self._graphs: dict[str, dict[Key, _Graph]] = {}  # by name
        self._buffers: dict[Hashable, Tensor] = {}  # static inputs, which graphs share
        self._misses: Counter[tuple[str, Key]] = Counter()  # the uses of a shape that had no graph
        self._has_run: set[tuple[str, Key]] = set()  # eagerly, which comes before a tape
        self._uncapturable: set[tuple[str, Key]] = set()

    @property
    def enabled(self) -> bool:
        return self._recorder is not None and not self._paused

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Runs eagerly inside the `with` body, so that a step's operations can be observed."""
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
        """Drops all graphs and input buffers. Call it before replacing any tensor that the graphs read."""
        self._buffers, self._misses, self._has_run = {}, Counter(), set()
        for name in list(self._graphs):
            self._drop(name)

    def run(self, name: str, work: Work, inputs: Any, times: int = 1, keeps_pool: bool = False) -> list[Tensor]:
        """Runs `work(inputs)` `times` times, from a graph if it can. The results are valid until the next call.

        `work` gets each numpy array of the inputs as a tensor on the device. With `keeps_pool`, a larger shape drops
        no graph.
        """
        if self._paused or not self._recorder:
            return self.run_eagerly(name, work, inputs, times)
        leaves, arrays = list[Hashable](), list[Any]()
        _flatten((inputs,), leaves, arrays)
        graph = self._graphs.get(name, {}).get(key := tuple(leaves))
        buffers = graph.inputs if graph else _Inputs(arrays, self._input_buffer)
        buffers.load(arrays)
        if not graph:
            remaining = iter(buffers.tensors)
            inputs = _map_arrays(inputs, lambda _: next(remaining))
            # The run and the capture each get a copy, since `work` may set its fields or cache what it computes.
            results, graph = self._run_and_capture(
                name, key, buffers, lambda: work(_map_arrays(inputs, lambda x: x)), keeps_pool
            )
            times -= 1
        for _ in range(times):
            if graph:
                graph.replay()
            results = graph.outputs if graph else work(inputs)
        return results

    def run_eagerly(self, name: str, work: Work, inputs: Any, times: int = 1) -> list[Tensor]:
        inputs = _map_arrays(inputs, lambda x: upload(x, self._device))
        return [work(inputs) for _ in range(times)][-1]

    def _run_and_capture(
        self, name: str, key: Key, inputs: _Inputs, work: Callable[[], list[Tensor]], keeps_pool: bool
    ) -> tuple[list[Tensor], _Graph | None]:
        """Runs `work` exactly once, since it may advance a recurrent state. Returns its results, and any graph."""
        if not isinstance(self._recorder, TapeRecorder):  # the run compiles its kernels, which a capture must not do
            return work(), self._capture(name, key, inputs, work, keeps_pool)
        # An eager run comes first, so that what `work` makes once and keeps does not lie in the tapes' shared memory.
        if (name, key) not in self._has_run:
            self._has_run.add((name, key))
            return work(), None
        results = list[Tensor]()

        def recorded() -> list[Tensor]:
            results.extend(work())
            return results

        # This runs it, unless this shape is not to be recorded. A pool of tapes grows, so none is dropped.
        graph = self._capture(name, key, inputs, recorded, keeps_pool=True)
        return results or work(), graph

    def _capture(
        self, name: str, key: Key, inputs: _Inputs, work: Callable[[], list[Tensor]], keeps_pool: bool
    ) -> _Graph | None:
        """Captures `work`, or returns None if it must run eagerly. Out of memory, it retries with backoff."""
        assert self._recorder
        self._misses[name, key] += 1
        if (name, key) in self._uncapturable or self._misses[name, key].bit_count() > 1:  # on miss 1, 2, 4, ...
            return None
        others = self._graphs.get(name)
        if others is not None and not keeps_pool and all(inputs.numel() > x.inputs.numel() for x in others.values()):
            self._drop(name)  # the largest shape so far needs a new memory pool, so the others are captured again
        labels = [
            x if isinstance(x, str) else type(x).__name__ for x in key if isinstance(x, str) or is_dataclass(type(x))
        ]
        shape = " ".join([*dict.fromkeys(labels), *(str(list(x.shape)) for x in inputs.tensors)])
        self._graphs.setdefault(name, {})
        try:
            graph = self._graphs[name][key] = _Graph(inputs, *record_without_gc(self._recorder, work, name))
        except RuntimeError as error:
            if isinstance(self._recorder, TapeRecorder) and not isinstance(error, NotReplayable):
                raise  # the work itself failed
            reason, invalidated = str(error).partition("\n")[0], isinstance(error, CaptureInvalidated)
            self._uncapturable |= set() if is_out_of_memory(error) else {(name, key)}
        else:
            del self._misses[name, key]
            self.events.append(GraphEvent(name, shape, None))
            return graph
        if invalidated:  # handled here, since the exception's traceback holds the capture's memory
            self.turn_off(name, reason)
        else:
            self.events.append(GraphEvent(name, shape, reason))
            logging.getLogger("tiltlm").warning("one shape of %s runs eagerly, as its capture failed: %s", name, reason)
            self._drop(name)
        return None

    def _drop(self, name: str) -> None:
        del self._graphs[name]
        if self._recorder:
            self._recorder.release(name)  # frees the memory pool that the graphs of this name share

    def _input_buffer(self, index: int, dtype: torch.dtype, count: int) -> Tensor:
        """Returns static memory for argument `index`, which graphs of a similar size share."""
        if (key := (index, dtype, next_power_of_2(count))) not in self._buffers:
            self._buffers[key] = torch.empty(key[2], dtype=dtype, device=self._device)
        return self._buffers[key][:count]


def _map_arrays(value: Any, function: Callable[[Any], Tensor]) -> Any:
    """A copy of nested inputs with `function` applied to each array and tensor, in the order of `_flatten`."""
    if isinstance(value, list | tuple):
        return [_map_arrays(item, function) for item in value]
    if not isinstance(value, GraphInput):
        return function(value) if isinstance(value, Tensor | np.ndarray) else value
    mapped = copy.copy(value)
    vars(mapped).update({name: _map_arrays(item, function) for name, item in vars(value).items()})
    return mapped


def _flatten(items: Iterable[Any], key: list[Any], arrays: list[Any]) -> None:
    """Appends the arrays and tensors of nested inputs to `arrays`, and their shapes and all other leaves to `key`."""
    for item in items:
        if (kind := type(item)) is np.ndarray or kind is Tensor:
            key += item.dtype, item.shape
            arrays.append(item)
        elif kind is list or kind is tuple:
            _flatten(item, key, arrays)
        elif GraphInput in kind.__mro__:
            key.append(kind)
            _flatten(vars(item).values(), key, arrays)
        else:
            key += (item,)
