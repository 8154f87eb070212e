"""Steps replayed from CUDA graphs, against eager ones. Without a GPU, `replay.py` emulates the graphs."""

import gc
import weakref

import numpy as np
import pytest
import torch

import tiny
from faults import inject_fault
from graph_helpers import assert_matches_eager, graph_devices, graphs_of, make_graphs, make_request, small_engine
from tiltlm import PPLM, LogitBias, Lookahead, Valence
from tiltlm.engine import core_of
from tiltlm_engine.models.graphs import batch_size_bucket

HEAD_TARGET = {"head": tiny.head(), "label": "positive"}
DYNAMIC_PPLM = PPLM(**HEAD_TARGET, threshold="dynamic", lexicon=tiny.lexicon()[0], step_size=0.2, iterations=2)
BAG_PPLM = PPLM(token_ids=[5, 40, 300], step_size=0.2, iterations=1)
VALENCE = Valence("positive", lexicon=tiny.lexicon()[0])


@graph_devices
def test_whole_step_graphs_match_eager_as_sequences_finish_and_grow(device, caplog):
    once = LogitBias({5: 9, 6: 9, 7: 9}, once=True)
    penalised, top_p = make_request(3, 4, frequency_penalty=2.0), make_request(28, 12, top_k=0, top_p=0.9)
    requests = [penalised, make_request(13, 8, VALENCE, once), top_p]
    expected = {"a prefill pass": 1, "sampling after a prefill": 1, "a whole step": 3}
    assert assert_matches_eager(small_engine(device), requests) == expected and not caplog.text


@graph_devices
def test_sequences_join_and_stop_under_async_scheduling(device):
    stop = small_engine("cpu").generate(make_request(5, 3))[0].text[-2:]
    requests = [make_request(5, 9, stop=stop), make_request(14, 5, repetition_penalty=3.0), make_request(2, 4)]
    requests += [make_request(9, 3, logprobs=2), make_request(15, 3, num_beams=2)]
    assert_matches_eager(small_engine(device, max_batch=2), requests)


@graph_devices
def test_a_graph_is_recaptured_when_the_bias_table_grows(device):
    engine = small_engine(device, max_batch=2)
    assert_matches_eager(engine, [make_request(3, 4, LogitBias({9: 20}))])
    biases = core_of(engine).sampler.biases
    with torch.inference_mode():
        for key in range(biases.table_sizes[0]):
            biases.table.add(-1, key, lambda entry: None)
    expected = {"a prefill pass": 1, "sampling after a prefill": 2, "a whole step": 2}
    assert assert_matches_eager(engine, [make_request(3, 4, LogitBias({8: 20}))]) == expected


@graph_devices
def test_lookahead_graphs_match_eager(device, caplog):
    requests = [make_request(length, 4, Lookahead(**HEAD_TARGET, candidates=3), logprobs=3) for length in (3, 14)]
    graphs = assert_matches_eager(small_engine(device), [*requests, make_request(4, 4)])
    assert graphs == {"a prefill pass": 1, "look-ahead's pass": 1, "a decode pass": 1}
    assert not caplog.text


@pytest.mark.slow
@graph_devices
def test_pplm_graphs_match_eager_as_sequences_join_finish_and_grow(device, caplog):
    requests = [make_request(*case, logprobs=3) for case in [(14, 5, DYNAMIC_PPLM), (4, 2, BAG_PPLM), (9, 3, BAG_PPLM)]]
    graphs = assert_matches_eager(small_engine(device, max_batch=2), requests)
    assert (graphs["PPLM's iteration"], graphs["PPLM's last pass"]) == (2, 1) and not caplog.text


@graph_devices
def test_pplm_on_quantised_weights_matches_the_cpu_without_transposed_copies(device):
    fields = {"temperature": 0, "logprobs": 5, "top_k": 0}
    steered = make_request(6, 1, PPLM(**HEAD_TARGET, step_size=0.5, iterations=1), **fields)
    with tiny.c_kernels(False):  # which would round the inputs too
        engine, cpu_engine = (small_engine(x, weights="int8") for x in (device, "cpu"))
        [actual] = engine.generate(steered)
        [expected] = cpu_engine.generate(steered)
        [plain] = cpu_engine.generate(make_request(6, 1, **fields))
    actual, expected, plain = (np.array([value for _, value in x.logprobs[0]]) for x in (actual, expected, plain))
    assert np.linalg.norm(actual - expected) < 0.1 * np.linalg.norm(plain - expected)
    assert core_of(engine).runner.model.lm_head.projection.transpose_cache.nbytes == 0


@pytest.mark.slow
@graph_devices
def test_pplm_frees_its_kv_blocks_when_preempted(device):
    engine = small_engine(device, cache_memory=6 * 2 * 16 * 16 * 4)
    assert_matches_eager(engine, [make_request(16, 19), make_request(15, 3, BAG_PPLM, logprobs=1), make_request(30, 5)])
    engine = small_engine(device, cache_memory=5 * 2 * 16 * 16 * 4)
    assert_matches_eager(engine, [make_request(15, 4), make_request(15, 4, BAG_PPLM, logprobs=1)])
    assert engine.stats().preemptions


@graph_devices
def test_graphs_are_recaptured_after_a_failed_step(device):
    engine, faults = small_engine(device), [1]
    engine.generate(make_request(3, 4))
    with inject_fault(engine, lambda rows: faults and faults.pop() / 0):
        graphs = assert_matches_eager(engine, [make_request(4, 4, min_tokens=1)])  # which samples outside a graph
    assert graphs["a prefill pass"] == graphs["a whole step"] == 2


@graph_devices
def test_an_engine_frees_its_cache_without_the_garbage_collector(device):
    engine = small_engine(device, cuda_graphs=False)
    engine.generate(make_request(3, 2))
    cache = weakref.ref(core_of(engine).runner.kv_cache)
    gc.disable()
    try:
        del engine
        assert cache() is None
    finally:
        gc.enable()


class GraphUnsafeWork:
    """Doubles its input and adds a counter. `fault` names one way to do so that a CUDA graph cannot replay."""

    def __init__(self, fault, device):
        self.fault, self.tensor, self.number = fault, torch.zeros(2, device=device), 0.0

    def change(self):
        self.number += 1
        self.tensor = self.tensor + 1 if self.fault == "a replaced tensor" else self.tensor.add_(1)

    def __call__(self, x):
        if self.fault == "item":
            return [2 * x + self.tensor[0].item()]
        if self.fault == "a host constant":
            return [x * torch.tensor([2.0, 2.0], device=x.device) + self.tensor]
        return [2 * x + (self.number if self.fault == "a frozen value" else self.tensor)]


@pytest.mark.parametrize("device", [tiny.REPLAYED], indirect=True)
@pytest.mark.parametrize(
    ("fault", "symptom"),
    [
        (None, None),
        ("item", "a failed capture"),
        ("a host constant", "a failed capture"),
        ("a replaced tensor", "a wrong result"),
        ("a frozen value", "a wrong result"),
    ],
)
def test_emulated_replay_exposes_graph_unsafe_work(device, fault, symptom):
    (graphs, torch_device), symptoms = make_graphs(device), set()
    work = GraphUnsafeWork(fault, torch_device)
    for step in range(3):
        [result] = graphs.run("it", work, np.array([step, 7], np.float32))
        symptoms |= {"a wrong result"} if result.tolist() != [3 * step, 14 + step] else set()
        work.change()
    symptoms |= {"a failed capture" for event in graphs.events if event.failure}
    assert symptoms == {symptom} - {None} and len(graphs.events) == 1


@graph_devices
def test_a_shape_whose_capture_runs_out_of_memory_is_retried_later(device, caplog):
    (graphs, _), runs, out_of_memory = make_graphs(device), [], [True]

    def work(x):
        runs.append(len(x))
        if not gc.isenabled() and len(x) == 2 and out_of_memory:  # only a capture runs with the collector off
            raise torch.OutOfMemoryError("CUDA out of memory")
        return [x + 1]

    def run(size, value):
        assert graphs.run("it", work, np.full(size, value))[0].tolist() == [value + 1] * size

    run(2, 1), run(2, 2), run(2, 3), run(3, 4), run(1, 0)
    out_of_memory.clear()
    run(2, 5), runs.clear()
    run(1, 6), run(2, 7), run(3, 8)
    assert [bool(event.failure) for event in graphs.events] == [True, True, False, False, False]
    assert runs == [] and gc.isenabled() and "out of memory" in caplog.text


@graph_devices
def test_a_new_largest_shape_drops_only_the_graphs_of_its_name(device):
    graphs, _ = make_graphs(device)
    for name, size in [("a", 2), ("b", 1), ("a", 1), ("a", 2), ("a", 3), ("b", 1), ("a", 1), ("a", 3), ("a", 1)]:
        assert graphs.run(name, lambda x: [x + 1], np.full(size, size))[0].tolist() == [size + 1] * size
    assert [x.name + x.shape[-2] for x in graphs.events] == ["a2", "b1", "a1", "a3", "a1"]


@graph_devices
def test_graphs_share_their_input_buffers(device):
    graphs, _ = make_graphs(device)
    for rows in range(33, 65):
        graphs.run("it", lambda x: [x.sum()], np.ones((rows, 1024), np.float32))
    assert sum(buffer.nbytes for buffer in graphs._buffers.values()) == 64 * 1024 * 4


@pytest.mark.cuda
@pytest.mark.parametrize("enabled", [True, False])
def test_a_gpu_has_graphs_and_a_warm_up_unless_they_are_turned_off(enabled, monkeypatch):
    warmed = []
    monkeypatch.setattr("tiltlm.engine.warm_up", warmed.append)
    assert graphs_of(small_engine("cuda", cuda_graphs=enabled, warm_up=enabled)).enabled == enabled == bool(warmed)


def test_batch_size_buckets_are_few_and_pad_little():
    assert sorted({batch_size_bucket(rows) for rows in range(1, 65)}) == [1, 2, 4, 8, 16, 32, 48, 64]
    assert all(0 <= batch_size_bucket(rows) - rows < max(16, rows / 8) for rows in range(1, 5000))
    assert len({batch_size_bucket(rows) for rows in range(1, 16_385)}) < 70


@pytest.mark.cuda
@pytest.mark.parametrize("family", ["gpt2", "gemma"])
def test_beams_on_a_gpu_match_the_cpu(family):
    fields = {"num_beams": 4, "n": 2, "unique_first_token": True, "max_tokens": 20}
    cpu, gpu = (tiny.engine(family, device=device).generate("The lake", **fields) for device in ("cpu", "cuda"))
    assert [x.token_ids for x in gpu] == [x.token_ids for x in cpu]
