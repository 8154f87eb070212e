"""The warm-up: what it compares, and what it leaves behind."""

import gc

import pytest
import torch

import tiny
from faults import run_out_of_memory
from graph_helpers import assert_as_eager, devices, graphs_of, request, small_engine
from tiltlm import LogitBias, warming
from tiltlm.engine import core_of
from tiltlm.warming import warm_up


@pytest.fixture
def plain_steps_only(monkeypatch):
    monkeypatch.setattr(warming, "_model_controls", lambda model: {})
    monkeypatch.setattr(warming, "_sweep", lambda core, fields: None)
    monkeypatch.setattr(warming, "DRAWS", {"plain steps": {}})


def plant(engine, monkeypatch, fault):
    """`fault` wraps the work of each capture."""
    recorder = graphs_of(engine)._recorder
    record = recorder.record
    monkeypatch.setattr(recorder, "record", lambda work, pool: record(lambda: fault(work), pool))


def with_scaled_states(engine, factor):
    """A fault that changes every logit and, with a positive factor, no token's rank."""
    head = core_of(engine).runner.model.lm_head

    def fault(work):
        linear, head.projection = head.projection, lambda states: linear(states * factor)
        try:
            return work()
        finally:
            head.projection = linear

    return fault


@devices
@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(x, marks=pytest.mark.slow) for x in range(2, 24))])
def test_graphs_stay_on_in_bfloat16_with_the_prefix_cache(device, seed, plain_steps_only, monkeypatch, caplog):
    model = tiny.model("llama", num_attention_heads=2, num_key_value_heads=1)
    torch.manual_seed(seed)
    engine, runs, steps = tiny.on(device, tiny.jittered(model), dtype="bfloat16"), [], warming._steps
    monkeypatch.setattr(warming, "_steps", lambda *given: runs.append(steps(*given)) or runs[-1])
    monkeypatch.setattr(core_of(engine), "reset_counters", lambda: None)
    warm_up(core_of(engine))
    assert graphs_of(engine).enabled and graphs_of(engine).events and not caplog.text
    assert engine.stats().cached_tokens == 0 and [len(run) for run in runs] == [warming.CHECKED_TOKENS] * 2


@devices
def test_rounding_that_changes_a_token_is_no_fault(device, plain_steps_only, monkeypatch, caplog):
    engine = small_engine(device, dtype="bfloat16")
    plant(engine, monkeypatch, lambda work: [ids + 1 for ids in with_scaled_states(engine, 1.01)(work)])
    warm_up(core_of(engine))
    assert graphs_of(engine).enabled and graphs_of(engine).events and not caplog.text


@devices
@pytest.mark.parametrize("fault", ["other tokens", "other logits", "NaN"])
def test_a_planted_fault_turns_graphs_off(device, fault, plain_steps_only, monkeypatch, caplog):
    engine = small_engine(device, max_batch=1)
    faults = {
        "other tokens": lambda work: [ids * 0 for ids in work()],
        "other logits": with_scaled_states(engine, 1.01),
        "NaN": with_scaled_states(engine, torch.nan),
    }
    plant(engine, monkeypatch, faults[fault])
    warm_up(core_of(engine))
    assert caplog.text.count("running without CUDA graphs, since that of plain steps failed") == 1
    assert not graphs_of(engine).enabled and graphs_of(engine).events[-1].failure
    assert_as_eager(engine, [request(3, 4)])


@devices
@pytest.mark.parametrize("name", ["PPLM", "look-ahead", "guidance"])
def test_a_control_whose_graph_does_nothing_turns_graphs_off(device, name, monkeypatch, caplog):
    engine = small_engine(device, max_batch=1)
    recorder, controls = graphs_of(engine)._recorder, warming._model_controls(core_of(engine).runner)
    record = recorder.record

    def without_replay(work, pool):
        replay, results = record(work, pool)
        return (lambda: None) if pool.startswith("a pass with aux" if name == "guidance" else name) else replay, results

    monkeypatch.setattr(recorder, "record", without_replay)
    warming._check(core_of(engine), name, controls[name])
    assert f"since that of {name} failed" in caplog.text and not graphs_of(engine).enabled


def device_bytes():
    gc.collect()
    storages = (x.untyped_storage() for x in gc.get_objects() if type(x) is torch.Tensor and x.is_meta)
    return sum({x._cdata: x.nbytes() for x in storages}.values())


def test_int4_keeps_no_copy_of_the_weights():
    meta_gpu = pytest.importorskip("meta_gpu")
    sizes = {"num_hidden_layers": 1, "vocab_size": 4096}
    with meta_gpu.MetaGpu().running("llama-8b", max_batch=1, weights="int4", **sizes) as core:
        before = device_bytes()
        warm_up(core)
        assert core.runner.graphs.enabled and not core.runner._executors
        assert 0 <= device_bytes() - before < 4 << 20  # the smallest matrix has 10 MB


@pytest.mark.slow
@devices
def test_the_warm_up_leaves_no_trace_and_no_step_to_capture(device, caplog, capsys, monkeypatch):
    engine = small_engine(device, max_batch=2)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    warm_up(core_of(engine))
    assert engine.stats() == small_engine(device, max_batch=2).stats() and not caplog.text
    assert "warming up, 1 of 11: PPLM" in capsys.readouterr().err
    captures = len(graphs_of(engine).events)
    assert_as_eager(engine, [request(3, 3, LogitBias({5: 2})), request(2, 4, presence_penalty=1.0), request(5, 3)])
    assert len(graphs_of(engine).events) == captures and graphs_of(engine).enabled


@pytest.mark.slow
@devices
def test_the_warm_up_goes_on_without_a_control_that_does_not_fit(device, caplog, monkeypatch):
    monkeypatch.setattr(
        "tiltlm_engine.controls.pplm.executor.PPLMExecutor.after_forward", lambda *given: run_out_of_memory()
    )
    monkeypatch.setattr("tiltlm.warming.DRAWS", {"plain steps": {}})
    engine = small_engine(device, max_batch=1)
    warm_up(core_of(engine))
    assert "the warm-up of PPLM failed" in caplog.text
    assert assert_as_eager(engine, [request(3, 3)])["a whole step"] and graphs_of(engine).enabled
