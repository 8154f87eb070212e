"""The warm-up: its check of graphs against eager steps, and the state that it leaves."""

import gc

import pytest
import torch

import tiny
from faults import run_out_of_memory
from graph_helpers import assert_matches_eager, graph_devices, graphs_of, make_request, small_engine
from tiltlm import LogitBias, warmup
from tiltlm.engine import core_of
from tiltlm.warmup import warm_up
from tiltlm_engine.controls.pplm.executor import PPLMExecutor


@pytest.fixture
def plain_steps_only(monkeypatch):
    monkeypatch.setattr(warmup, "_control_cases", lambda model: {})
    monkeypatch.setattr(warmup, "_capture_graphs", lambda core, fields: None)
    monkeypatch.setattr(warmup, "_capture_prefills", lambda core, runner: None)
    monkeypatch.setattr(warmup, "SAMPLER_CASES", {"plain steps": {}})


@pytest.fixture(autouse=True)
def few_prefill_buckets(monkeypatch):
    monkeypatch.setattr("tiltlm_engine.core.CPU_PREFILL_TOKENS", 32)


def inject_capture_fault(engine, monkeypatch, fault):
    """Makes each graph capture record `fault(work)` in place of `work()`."""
    recorder = graphs_of(engine)._recorder
    record = recorder.record
    monkeypatch.setattr(recorder, "record", lambda work, pool: record(lambda: fault(work), pool))


def scale_hidden_states_fault(engine, factor):
    """Returns a fault that scales the LM head's input. A positive factor changes every logit but no token's rank."""
    lm_head = core_of(engine).runner.model.lm_head

    def fault(work):
        linear, lm_head.projection = lm_head.projection, lambda states: linear(states * factor)
        try:
            return work()
        finally:
            lm_head.projection = linear

    return fault


@graph_devices
@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(x, marks=pytest.mark.slow) for x in range(2, 24))])
@pytest.mark.slow
def test_graphs_stay_on_in_bfloat16_with_the_prefix_cache(device, seed, plain_steps_only, monkeypatch, caplog):
    model = tiny.model("llama", num_attention_heads=2, num_key_value_heads=1)
    torch.manual_seed(seed)
    engine, runs, steps = (
        tiny.engine_on(device, tiny.add_weight_noise(model), dtype="bfloat16"),
        [],
        warmup._record_steps,
    )
    monkeypatch.setattr(warmup, "_record_steps", lambda *args: runs.append(steps(*args)) or runs[-1])
    monkeypatch.setattr(core_of(engine), "reset_counters", lambda: None)
    warm_up(core_of(engine))
    assert graphs_of(engine).enabled and graphs_of(engine).events and not caplog.text
    assert engine.stats().cached_tokens == 0 and [len(run) for run in runs] == [warmup.CHECKED_TOKENS] * 2


@graph_devices
def test_rounding_that_changes_a_token_leaves_graphs_on(device, plain_steps_only, monkeypatch, caplog):
    engine = small_engine(device, dtype="bfloat16")
    run_scaled = scale_hidden_states_fault(engine, 1.01)
    inject_capture_fault(engine, monkeypatch, lambda work: [ids + 1 for ids in run_scaled(work)])
    warm_up(core_of(engine))
    assert graphs_of(engine).enabled and graphs_of(engine).events and not caplog.text


@graph_devices
@pytest.mark.parametrize("fault", ["other tokens", "other logits", "NaN"])
def test_an_injected_fault_turns_graphs_off(device, fault, plain_steps_only, monkeypatch, caplog):
    engine = small_engine(device, max_batch=1)
    faults = {
        "other tokens": lambda work: [ids * 0 for ids in work()],
        "other logits": scale_hidden_states_fault(engine, 1.01),
        "NaN": scale_hidden_states_fault(engine, torch.nan),
    }
    inject_capture_fault(engine, monkeypatch, faults[fault])
    warm_up(core_of(engine))
    assert caplog.text.count("running without CUDA graphs, since that of plain steps failed") == 1
    assert not graphs_of(engine).enabled and graphs_of(engine).events[-1].failure
    assert_matches_eager(engine, [make_request(3, 4)])


@graph_devices
@pytest.mark.parametrize("name", ["PPLM", "look-ahead", "guidance"])
def test_a_control_whose_graph_does_nothing_turns_graphs_off(device, name, monkeypatch, caplog):
    engine = small_engine(device, max_batch=1)
    recorder, controls = graphs_of(engine)._recorder, warmup._control_cases(core_of(engine).runner)
    record = recorder.record

    def without_replay(work, pool):
        replay, results = record(work, pool)
        return (lambda: None) if pool.startswith("a pass with aux" if name == "guidance" else name) else replay, results

    monkeypatch.setattr(recorder, "record", without_replay)
    warmup._check_graphs(core_of(engine), name, controls[name])
    assert f"since that of {name} failed" in caplog.text and not graphs_of(engine).enabled


def meta_tensor_bytes():
    gc.collect()
    storages = (x.untyped_storage() for x in gc.get_objects() if type(x) is torch.Tensor and x.is_meta)
    return sum({x._cdata: x.nbytes() for x in storages}.values())


@pytest.mark.slow
def test_int4_keeps_no_copy_of_the_weights():
    meta_gpu = pytest.importorskip("meta_gpu")
    sizes = {"num_hidden_layers": 1, "vocab_size": 4096}
    with meta_gpu.MetaGpu().make_core("llama-8b", max_batch=1, weights="int4", **sizes) as core:
        before = meta_tensor_bytes()
        warm_up(core)
        assert core.runner.graphs.enabled and not core.runner._executors
        assert 0 <= meta_tensor_bytes() - before < 4 << 20  # the smallest matrix has 10 MB


@pytest.mark.slow
@graph_devices
def test_the_warm_up_resets_the_stats_and_captures_every_ordinary_step(device, caplog, capsys, monkeypatch):
    engine = small_engine(device, max_batch=2)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    warm_up(core_of(engine))
    assert engine.stats() == small_engine(device, max_batch=2).stats() and not caplog.text
    assert "warming up, 1 of 14: PPLM" in capsys.readouterr().err
    captures = len(graphs_of(engine).events)
    biased, penalised = make_request(3, 3, LogitBias({5: 2})), make_request(2, 4, presence_penalty=1.0)
    assert_matches_eager(engine, [biased, penalised, make_request(5, 3)])
    assert len(graphs_of(engine).events) == captures and graphs_of(engine).enabled


@pytest.mark.slow
@graph_devices
def test_the_warm_up_skips_a_control_that_runs_out_of_memory(device, caplog, monkeypatch):
    monkeypatch.setattr(PPLMExecutor, "after_forward", lambda *args: run_out_of_memory())
    monkeypatch.setattr("tiltlm.warmup.SAMPLER_CASES", {"plain steps": {}})
    engine = small_engine(device, max_batch=1)
    warm_up(core_of(engine))
    assert "the warm-up of PPLM failed" in caplog.text
    assert assert_matches_eager(engine, [make_request(3, 3)])["a whole step"] and graphs_of(engine).enabled
