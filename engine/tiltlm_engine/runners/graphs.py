"""Replays work as CUDA graphs: one for each shape of its inputs, and the first of each kind checked against eager."""

import contextlib
import copy
import logging
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tiltlm_engine.models.graph_input import GraphInput, Work

KEPT_GRAPHS = 64
TOLERANCE = 0.01  # of a result's largest value
Recorder = Callable[[Callable[[], list[Tensor]]], tuple[Callable[[], object], list[Tensor]]]


@dataclass(frozen=True)
class _Graph:
    inputs: list[Tensor]
    replay: Callable[[], object]
    results: list[Tensor]


class Graphs:
    def __init__(self, record: Recorder | None) -> None:
        """With no recorder, everything runs eagerly."""
        self._record = record
        self._graphs: OrderedDict[Hashable, _Graph] = OrderedDict()
        self._checked: set[str] = set()

    @property
    def enabled(self) -> bool:
        return self._record is not None

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Runs eagerly for a while, so that a step's operations can be watched."""
        record, self._record = self._record, None
        try:
            yield
        finally:
            self._record = record

    def run(self, name: str, work: Work, inputs: Any, times: int = 1) -> list[Tensor]:
        """The last results of `work(inputs)`, done so many times. Changes reach only the inputs' resident tensors."""
        if self.enabled:
            signature, tensors, _ = _parts(inputs)
            key = name, signature
            if graph := self._graphs.get(key):
                self._graphs.move_to_end(key)
                for own, given in zip(graph.inputs, tensors, strict=True):
                    own.copy_(given)
            else:
                inputs = _mapped(inputs, lambda leaf, resident: leaf if resident else _cloned(leaf))
                inputs, results = self._first_time(key, work, inputs)
                graph, times = self._graphs.get(key), times - 1
            if graph and times:
                for _ in range(times):
                    graph.replay()
                results = graph.results
            if graph:
                return [result.clone() for result in results]  # graphs share their memory
        for _ in range(times):
            results = work(inputs)
        return results

    def _first_time(self, key: tuple[str, Hashable], work: Work, inputs: Any) -> tuple[Any, list[Tensor]]:
        """Do the work once, which also compiles its kernels, and record it. Gives the inputs to go on with."""
        assert self._record
        name, checked = key[0], key[0] in self._checked
        eager = inputs if checked else _mapped(inputs, lambda leaf, _: _cloned(leaf))
        results = work(eager)
        _, tensors, residents = _parts(inputs)
        try:
            graph = _Graph(tensors, *self._record(lambda: work(inputs)))
            if not checked:
                graph.replay()
                if not all(map(_close, graph.results + residents, results + _parts(eager)[2])):
                    raise RuntimeError("its results differ from the eager step's")
        except RuntimeError as error:
            logging.getLogger("tiltlm").warning("running eagerly, since the CUDA graph of %s failed: %s", name, error)
            self._record = None
            self._graphs.clear()
            for own, right in zip(residents, _parts(eager)[2], strict=True):
                own.copy_(right)
            places = iter(residents)
            return _mapped(eager, lambda leaf, resident: next(places) if resident else leaf), results
        self._checked.add(name)
        self._graphs[key] = graph
        if len(self._graphs) > KEPT_GRAPHS:
            self._graphs.popitem(last=False)
        return inputs, results


def cuda_recorder(device: torch.device) -> Recorder:
    stream, pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    def record(work: Callable[[], list[Tensor]]) -> tuple[Callable[[], object], list[Tensor]]:
        # Not `torch.cuda.graph`, which waits for the device and empties the allocator's cache.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(device), torch.cuda.stream(stream):
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                results = work()
            finally:
                graph.capture_end()
        return graph.replay, results

    return record


def _mapped(value: Any, change: Callable[[Any, bool], Any]) -> Any:
    """A copy with each leaf changed. `change` is told whether the leaf is resident."""
    if isinstance(value, list | tuple):
        change(len(value), False)
        return [_mapped(item, change) for item in value]
    if isinstance(value, dict):
        return {change(name, False): _mapped(item, change) for name, item in value.items()}
    if not isinstance(value, GraphInput):
        return change(value, False)
    change(type(value), False)
    twin = copy.copy(value)
    for name, item in vars(value).items():
        vars(twin)[name] = change(item, True) if name in value.resident else _mapped(item, change)
    return twin


def _parts(inputs: Any) -> tuple[Hashable, list[Tensor], list[Tensor]]:
    """All that a graph fixes, the tensors to copy, and the resident ones."""
    signature: list[Hashable] = []
    copied: list[Tensor] = []
    residents: list[Tensor] = []

    def note(leaf: Any, resident: bool) -> Any:
        if isinstance(leaf, Tensor):
            (residents if resident else copied).append(leaf)
            signature.append((leaf.shape, leaf.dtype, resident and (leaf.data_ptr(), leaf.stride())))
        else:
            signature.append(leaf)
        return leaf

    _mapped(inputs, note)
    return tuple(signature), copied, residents


def _cloned(leaf: Any) -> Any:
    return leaf.clone() if isinstance(leaf, Tensor) else leaf


def _close(replayed: Tensor, eager: Tensor) -> bool:
    largest = float(eager.nan_to_num(0, 0, 0).abs_().max())
    return torch.allclose(replayed, eager, rtol=0, atol=TOLERANCE * largest, equal_nan=True)
