"""CUDA graph capture against a fake of torch's capture state, and graph memory against a fake of its allocator."""

import contextlib
import gc
import weakref
from collections import Counter, defaultdict

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

from graph_helpers import make_graphs
from tiltlm import PPLM, Guidance, Lookahead, Request
from tiltlm.bench.random_models import random_head
from tiltlm_engine.models.graphs import Graphs
from tiltlm_kernels.recorders import CudaRecorder

pytest.importorskip("triton")
from meta_gpu import MetaGpu, step, submit


class FakeCuda:
    """The state that ATen's CUDAGraph.cpp and the two caching allocators keep across a capture."""

    def __init__(self, version, monkeypatch):
        self.version, self.invalidated, self.generator_capturing, self.count = version, False, False, 0
        self.device_captures, self.host_captures, self.references = set(), {}, Counter()
        cuda = {
            "CUDAGraph": lambda: FakeGraph(self),
            "graph_pool_handle": self.new_handle,
            "empty_cache": self.empty_cache,
            "Stream": lambda device: None,
            "current_device": lambda: 0,
            **dict.fromkeys(("device", "stream"), contextlib.nullcontext),
        }
        for name, value in cuda.items():
            monkeypatch.setattr(torch.cuda, name, value)
        monkeypatch.setattr(torch._C, "_cuda_endAllocateToPool", self.end_allocating, raising=False)
        monkeypatch.setattr(torch._C, "_cuda_releasePool", self.release_pool, raising=False)

    def new_handle(self):
        self.count += 1
        return 0, self.count

    def end_allocating(self, device, pool):
        if pool not in self.device_captures:
            raise RuntimeError("endAllocatePool: not currently recording to mempool_id")
        self.device_captures.remove(pool)

    def release_pool(self, device, pool):
        self.references[pool] -= 1

    def empty_cache(self):
        if self.device_captures:
            raise RuntimeError("captures_underway.empty() INTERNAL ASSERT FAILED")


class FakeGraph:
    """Stands in for `torch.cuda.CUDAGraph`, and updates a `FakeCuda` as that version of torch would."""

    def __init__(self, cuda):
        self.cuda, self.ended = cuda, False

    def capture_begin(self, pool=None, capture_error_mode="global"):
        cuda, self.pool = self.cuda, pool or self.cuda.new_handle()
        assert self.pool not in cuda.host_captures and cuda.references.get(self.pool, 1) > 0
        cuda.generator_capturing = cuda.version == "2.11"  # later versions keep this state for each capture
        cuda.device_captures.add(self.pool)
        cuda.host_captures[self.pool] = weakref.ref(self)  # its filter holds a raw pointer
        cuda.references[self.pool] += 1

    def capture_end(self):
        cuda, failed, self.cuda.invalidated = self.cuda, self.cuda.invalidated, False
        if not (failed and cuda.version == "2.11"):
            cuda.end_allocating(0, self.pool)
            del cuda.host_captures[self.pool]
        if failed:
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
        cuda.generator_capturing, self.ended = False, True

    def replay(self):
        raise AssertionError("no graph is to be replayed")

    def __del__(self):
        if self.ended:
            self.cuda.release_pool(0, self.pool)


@pytest.mark.parametrize("version", ["2.11", "2.13"])
@pytest.mark.parametrize("raises", [True, False], ids=["by the work", "by another thread"])
def test_an_invalidated_capture_falls_back_to_eager(version, raises, monkeypatch, caplog):
    cuda, cpu = FakeCuda(version, monkeypatch), torch.device("cpu")
    graphs = Graphs(CudaRecorder(cpu), cpu)

    def work(x):
        cuda.invalidated = bool(cuda.device_captures) and len(x) == 1
        if cuda.invalidated and raises:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        return [x + 1]

    for name, size in [("a", 2), ("b", 2), ("b", 1), ("b", 1), ("a", 2)]:
        assert graphs.run(name, work, np.full(size, size))[0].tolist() == [size + 1] * size
    gc.collect()
    assert not graphs.enabled and caplog.text.count("running without CUDA graphs") == 1
    assert ("not permitted" if raises else "a previous error") in graphs.events[-1].failure
    assert not cuda.device_captures and not cuda.generator_capturing
    assert all(graph() for graph in cuda.host_captures.values())
    assert sorted(cuda.references.values()) == ([0, 0, 0] if version == "2.11" else [0, 1])


@pytest.mark.cuda
def test_on_a_gpu_a_host_sync_invalidates_a_capture():
    graphs, device = make_graphs("cuda")
    for _ in range(2):
        assert graphs.run("it", lambda x: [x + x.sum().item()], np.ones(2))[0].tolist() == [3, 3]
    torch.cuda.empty_cache()
    assert not graphs.enabled and torch.rand(2, device=device).isfinite().all()


class PoolTrackingGpu(MetaGpu):
    """Measures each graph pool. As in torch's caching allocator, its segments are split but never joined or freed."""

    def __init__(self):
        super().__init__()
        self.pools, self.capturing = defaultdict(list), None

    def record(self, work, pool):
        self.capturing = self.pools[pool]
        try:
            return super().record(work, pool)
        finally:
            self.capturing = None

    def release(self, pool):
        self.pools.pop(pool, None)

    def on_operation(self, func, args, kwargs):
        out = super().on_operation(func, args, kwargs)
        for x in tree_leaves(out) if self.capturing is not None and not func._schema.is_mutable else ():
            size = x.untyped_storage().nbytes()
            fitting = [segment for segment in self.capturing if segment["free"] >= size]
            if not fitting:
                self.capturing.append({"size": size, "free": size})
            segment = min(fitting or self.capturing[-1:], key=lambda segment: segment["free"])
            segment["free"] -= size
            weakref.finalize(x.untyped_storage(), lambda part=segment, n=size: part.update(free=part["free"] + n))
        return out


CONTROLS = {
    "look-ahead": [Lookahead(head=random_head(4096), label="positive", candidates=64)],
    "guidance": [Guidance("a")],
    "PPLM": [PPLM(token_ids=[4, 5], iterations=1)],
    "none": [],
}


@pytest.mark.parametrize("kind", CONTROLS)
def test_graph_memory_after_rising_batch_sizes_equals_that_of_the_largest(kind):
    def pool_bytes(sizes):
        gpu = PoolTrackingGpu()
        with gpu.make_core("llama-8b", max_batch=48, num_hidden_layers=1, vocab_size=1024) as core:
            for rows in sizes:
                submit(core, [Request([5, 6], n=rows, max_tokens=3, ignore_eos=True, controls=CONTROLS[kind])])
                while core.has_work:
                    step(core)
        return {name: sum(segment["size"] for segment in pool) for name, pool in gpu.pools.items()}

    rising, largest = pool_bytes([8, 16, 32, 48]), pool_bytes([48])
    for name in rising.keys() & {"a prefill pass", "sampling after a prefill"}:  # whose pools are never dropped
        assert 0 < rising.pop(name) <= 3 * largest.pop(name)
    assert rising == largest and all(largest.values())


def test_a_one_token_prompt_joins_a_batch_that_guidance_has_doubled():
    with MetaGpu().make_core("tiny", max_batch=64) as core:
        submit(core, [Request([5 + i], controls=[Guidance()], max_tokens=9, ignore_eos=True) for i in range(32)])
        step(core)
        batch = core.batch
        submit(core, [Request([7], max_tokens=9, ignore_eos=True)])
        step(core)
        assert core.batch is batch and core.stats().running == 33  # a failed step would have rebuilt the batch
