"""Replayed steps against eager ones. Without a GPU, `replay.py` records the operations and replays them."""

import gc
import weakref

import numpy as np
import pytest
import torch

import tiny
from faults import failing
from graph_helpers import assert_as_eager, devices, graphs_of, new_graphs, request, small_engine
from tiltlm import PPLM, LogitBias, Lookahead, Valence
from tiltlm.engine import core_of
from tiltlm_engine.models.graphs import batch_size_bucket

AIM = {"head": tiny.head(), "label": "positive"}
DYNAMIC = PPLM(**AIM, threshold="dynamic", lexicon=tiny.lexicon()[0], step_size=0.2, iterations=2)
BAG, VALENCE = PPLM(token_ids=[5, 40, 300], step_size=0.2, iterations=1), Valence("positive", lexicon=tiny.lexicon()[0])


@devices
def test_whole_steps_as_rows_leave_and_take_pages(device, caplog):
    once = LogitBias({5: 9, 6: 9, 7: 9}, once=True)
    rows = [request(3, 4, frequency_penalty=2.0), request(13, 8, VALENCE, once), request(28, 12, top_k=0, top_p=0.9)]
    assert assert_as_eager(small_engine(device), rows) == {"a whole step": 3} and not caplog.text


@devices
def test_rows_that_join_and_stop_while_a_step_is_unread(device):
    stop = small_engine("cpu").generate(request(5, 3))[0].text[-2:]
    rows = [request(5, 9, stop=stop), request(14, 5, repetition_penalty=3.0), request(2, 4), request(9, 3, logprobs=2)]
    assert_as_eager(small_engine(device, max_batch=2), [*rows, request(15, 3, num_beams=2)])


@devices
def test_a_bias_table_that_grows_is_not_read_where_it_was(device):
    engine = small_engine(device, max_batch=2)
    assert_as_eager(engine, [request(3, 4, LogitBias({9: 20}))])
    biases = core_of(engine).sampler.biases
    with torch.inference_mode():
        for key in range(biases.table_sizes[0]):
            biases.table.add(-1, key, lambda entry: None)
    assert assert_as_eager(engine, [request(3, 4, LogitBias({8: 20}))]) == {"a whole step": 2}


@devices
def test_look_ahead(device, caplog):
    rows = [request(length, 4, Lookahead(**AIM, candidates=3), logprobs=3) for length in (3, 14)]
    assert assert_as_eager(small_engine(device), [*rows, request(4, 4)]) == {"look-ahead's pass": 1, "a decode pass": 1}
    assert not caplog.text


@pytest.mark.slow
@devices
def test_pplm_as_rows_join_leave_and_take_pages(device, caplog):
    rows = [
        request(length, tokens, x, logprobs=3) for length, tokens, x in [(14, 5, DYNAMIC), (4, 2, BAG), (9, 3, BAG)]
    ]
    graphs = assert_as_eager(small_engine(device, max_batch=2), rows)
    assert (graphs["PPLM's iteration"], graphs["PPLM's last pass"]) == (2, 1) and not caplog.text


@devices
def test_pplm_on_quantised_weights_read_in_place_moves_the_logits_as_on_a_copy(device):
    fields = {"temperature": 0, "logprobs": 5, "top_k": 0}
    steered = request(6, 1, PPLM(**AIM, step_size=0.5, iterations=1), **fields)
    own, copied = (small_engine(x, weights="int8") for x in (device, "cpu"))
    [found], [right], [plain] = (
        own.generate(steered),
        copied.generate(steered),
        copied.generate(request(6, 1, **fields)),
    )
    found, right, plain = (np.array([value for _, value in x.logprobs[0]]) for x in (found, right, plain))
    assert np.linalg.norm(found - right) < 0.1 * np.linalg.norm(plain - right)
    assert core_of(own).runner.model.lm_head.projection.transposes.nbytes == 0


@pytest.mark.slow
@devices
def test_pplm_gives_its_pages_back_when_it_is_preempted(device):
    engine = small_engine(device, cache_memory=6 * 2 * 16 * 16 * 4)
    assert_as_eager(engine, [request(16, 19), request(15, 3, BAG, logprobs=1), request(30, 5)])
    engine = small_engine(device, cache_memory=5 * 2 * 16 * 16 * 4)
    assert_as_eager(engine, [request(15, 4), request(15, 4, BAG, logprobs=1)])
    assert engine.stats().preemptions


@devices
def test_no_graph_outlasts_the_tensors_that_a_fault_replaces(device):
    engine, faults = small_engine(device), [1]
    engine.generate(request(3, 4))
    with failing(engine, lambda rows: faults and faults.pop() / 0):
        assert assert_as_eager(engine, [request(4, 4)]) == {"a whole step": 2}


@devices
def test_an_engine_frees_its_cache_without_the_garbage_collector(device):
    engine = small_engine(device, cuda_graphs=False)
    engine.generate(request(3, 2))
    cache = weakref.ref(core_of(engine).runner.kv_cache)
    gc.disable()
    try:
        del engine
        assert cache() is None
    finally:
        gc.enable()


class Faulty:
    """Work that doubles its input and adds to it, with one of the faults that a graph cannot bear."""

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
    ("fault", "shows_as"),
    [
        (None, None),
        ("item", "a failed capture"),
        ("a host constant", "a failed capture"),
        ("a replaced tensor", "a wrong result"),
        ("a frozen value", "a wrong result"),
    ],
)
def test_record_and_replay_catches_a_planted_fault(device, fault, shows_as):
    (graphs, place), seen = new_graphs(device), set()
    work = Faulty(fault, place)
    for step in range(3):
        [result] = graphs.run("it", work, np.array([step, 7], np.float32))
        seen |= {"a wrong result"} if result.tolist() != [3 * step, 14 + step] else set()
        work.change()
    seen |= {"a failed capture" for event in graphs.events if event.failure}
    assert seen == {shows_as} - {None} and len(graphs.events) == 1


@devices
def test_memory_that_runs_out_in_a_capture_costs_one_shape_for_a_while(device, caplog):
    (graphs, _), runs, short = new_graphs(device), [], [True]

    def work(x):
        runs.append(len(x))
        if not gc.isenabled() and len(x) == 2 and short:  # only a capture runs with the collector off
            raise torch.OutOfMemoryError("CUDA out of memory")
        return [x + 1]

    def run(size, value):
        assert graphs.run("it", work, np.full(size, value))[0].tolist() == [value + 1] * size

    run(2, 1), run(2, 2), run(2, 3), run(3, 4), run(1, 0)
    short.clear()
    run(2, 5), runs.clear()
    run(1, 6), run(2, 7), run(3, 8)
    assert [bool(event.failure) for event in graphs.events] == [True, True, False, False, False]
    assert runs == [] and gc.isenabled() and "out of memory" in caplog.text


@devices
def test_a_shape_larger_than_all_before_it_replaces_only_the_graphs_of_its_name(device):
    graphs, _ = new_graphs(device)
    for name, size in [("a", 2), ("b", 1), ("a", 1), ("a", 2), ("a", 3), ("b", 1), ("a", 1), ("a", 3), ("a", 1)]:
        assert graphs.run(name, lambda x: [x + 1], np.full(size, size))[0].tolist() == [size + 1] * size
    assert [x.name + x.shape[-2] for x in graphs.events] == ["a2", "b1", "a1", "a3", "a1"]


@devices
def test_graphs_share_the_room_for_their_inputs(device):
    graphs, _ = new_graphs(device)
    for rows in range(33, 65):
        graphs.run("it", lambda x: [x.sum()], np.ones((rows, 1024), np.float32))
    assert sum(buffer.nbytes for buffer in graphs._buffers.values()) == 64 * 1024 * 4


@pytest.mark.cuda
@pytest.mark.parametrize("wanted", [True, False])
def test_a_gpu_has_graphs_and_a_warm_up_unless_they_are_turned_off(wanted, monkeypatch):
    warmed = []
    monkeypatch.setattr("tiltlm.engine.warm", warmed.append)
    assert graphs_of(small_engine("cuda", cuda_graphs=wanted, warm_up=wanted)).enabled == wanted == bool(warmed)


def test_buckets_are_few_and_waste_little():
    assert sorted({batch_size_bucket(rows) for rows in range(1, 65)}) == [1, 2, 4, 8, 16, 32, 48, 64]
    assert all(0 <= batch_size_bucket(rows) - rows < max(16, rows / 8) for rows in range(1, 5000))
    assert len({batch_size_bucket(rows) for rows in range(1, 16_385)}) < 70


@pytest.mark.cuda
@pytest.mark.parametrize("family", ["gpt2", "gemma"])
def test_beams_on_a_gpu_are_the_cpus(family):
    fields = {"num_beams": 4, "n": 2, "unique_first_token": True, "max_tokens": 20}
    cpu, gpu = (tiny.engine(family, device=device).generate("The lake", **fields) for device in ("cpu", "cuda"))
    assert [x.token_ids for x in gpu] == [x.token_ids for x in cpu]
