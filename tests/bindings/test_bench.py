"""`tiltlm bench` on fixed batches: its report, its peer, its lower bounds and its random models."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import tiny
from tiltlm import PPLM, Engine, LogitBias
from tiltlm.bench import lower_bounds, timing
from tiltlm.bench.fixed_batches import Workload
from tiltlm.bench.peer import transformers_timer
from tiltlm.bench.random_models import random_model, synthetic_tokenizer

ROOT = Path(__file__).parents[2]
SMALL = "--rows", "3,1", "--new-tokens", 4, "--rounds", 1


def test_the_report_names_the_machine_and_has_every_size(run):
    report = json.loads(run("bench", *SMALL, "--prompt-tokens", "5,20", "--niwf", "--json", "--plot", "speed.png"))
    assert report["versions"]["torch"] == torch.__version__ and report["hardware"]["cpu"]
    assert [(x["rows"], x["prompt_tokens"]) for x in report["results"]] == [(1, 5), (1, 20), (3, 5), (3, 20)]
    stored = json.loads((ROOT / "tests" / "stored" / "bench-v1.json").read_text())
    assert report.keys() >= stored.keys() and report["results"][0].keys() >= stored["results"][0].keys()
    for result in report["results"]:
        ours, theirs = result["tiltlm"], result["transformers"]
        assert result["speedup"] == ours["tokens_per_second"] / theirs["tokens_per_second"]
        assert sum(result["step_shares"].values()) == pytest.approx(1) and min(result["step_shares"].values()) > 0
        assert theirs["has_all_controls"] and min(result["limit"].values()) > 0
        blocks = -(-(result["prompt_tokens"] + 2) // 16)
        assert result["peak_cache_bytes"] == result["rows"] * blocks * 16 * 2 * 2 * 32 * 4 < result["peak_memory_bytes"]
    assert Path("speed.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("method", ["pplm-dt", "lookahead", "valence"])
@pytest.mark.slow
def test_random_weights_take_any_method_with_no_download(run, method):
    table = run("bench", *SMALL, "--model", "tiny", "--random-weights", "--sentiment", "positive", "--method", method)
    assert table.count("8+4") == 4 and ("bias controls only" in table) == (method != "valence")


@pytest.mark.slow
@pytest.mark.parametrize("model", [[], ["--model", "tiny", "--random-weights"]])
def test_the_report_names_quantised_weights(run, model):
    report = json.loads(run("bench", *SMALL, *model, "--weights", "int4", "--niwf", "--json"))
    assert report["weights"] == "int4" and min(report["results"][0]["limit"].values()) > 0


def test_a_plugin_on_the_general_path_without_the_peer(run, tmp_path):
    tiny.model("opt").config.save_pretrained(tmp_path / "opt")
    Path("halved.py").write_text(
        "import dataclasses, tiltlm\n"
        "@tiltlm.register_control('halved')\n"
        "@dataclasses.dataclass(frozen=True)\n"
        "class Halved(tiltlm.StepControl):\n"
        "    def adjust(self, logits, rows):\n"
        "        return logits / 2\n"
    )
    flags = "--plugin", "halved.py", "--control", '{"type": "halved"}', "--no-peer", "--json"
    report = json.loads(run("bench", *SMALL, "--model", "opt", "--random-weights", *flags))
    assert (report["fast_path"], report["controls"]) == (False, [{"type": "halved"}])
    assert [result["transformers"] for result in report["results"]] == [None, None]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--rows", "1,x"], "--rows"),
        (["--new-tokens", "1"], "from 2"),
        (["--prompt-tokens", "8,1020"], "1,024 positions"),
        (["--plot", "missing/speed.png"], "folder"),
        (["--model", "someone/unknown", "--random-weights"], "gpt2-medium"),
    ],
)
def test_bad_flags_are_named(run, flags, message):
    assert message in run("bench", *flags, status=2)


def test_latencies_of_known_arrivals():
    arrivals = np.cumsum([[0.5, *[0.01] * 98, 0.2, 0.2], [0.7, *[0.01] * 96, 0.1, 0.1, 0.2, 0.2]], 1)
    metrics = timing.latency_metrics([timing.Run(arrivals, 2.0)])
    assert list(metrics.values()) == pytest.approx([600, 10, 10, 200, 101])


@pytest.mark.parametrize("family", ["gpt2", "gemma"])
def test_the_peer_writes_the_same_tokens_under_the_same_bias(family, monkeypatch):
    model, outputs = tiny.model(family, intermediate_size=48), []
    engine = Engine.from_model(tiny.model(family, intermediate_size=48), tiny.tokenizer())
    requests = Workload(3, 5, 6, [LogitBias({0: 4, 7: 3})], top_k=1).requests(engine)
    monkeypatch.setattr(model, "generate", lambda *a, generate=model.generate, **k: outputs.append(generate(*a, **k)))
    assert transformers_timer(model, engine, requests)().arrivals.shape == (3, 6)
    assert outputs[0][:, 5:].tolist() == [completion.token_ids for completion in engine.generate(requests)]
    assert 0 in outputs[0][:, 5:-1] and timing.run_engine(engine, requests).arrivals.shape == (3, 6)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize(
    ("controls", "passes", "heads"), [([], 1, 1), ([PPLM(head=tiny.head(), label=0, iterations=2)], 10, 10)]
)
def test_the_lower_bound_runs_all_of_a_steps_matmuls(monkeypatch, dtype, controls, passes, heads):
    engine, done = tiny.engine(dtype=dtype), []
    recorder = lower_bounds.record_step_matmuls(engine, Workload(3, 600, 4, controls).requests(engine))
    monkeypatch.setattr(lower_bounds, "linear", lambda x, weight: done.append(len(x) * weight.numel()))
    recorder.replay()
    body, head = 2 * 12 * 32 * 32, 448 * 32
    assert sum(done) == pytest.approx(3 * (passes * body + heads * head), rel=0.02) and not engine.has_work


def random_engine(shape, **options):
    model = random_model(shape, torch.float32, torch.device("cpu"))
    return model, Engine.from_model(model, synthetic_tokenizer(1000), **options)


@pytest.mark.parametrize("in_c", [True, False])
@pytest.mark.parametrize(("rows", "experts_read"), [(1, 2), (32, 8)])
def test_the_lower_bound_has_the_experts_that_a_step_reads(rows, experts_read, in_c):
    with tiny.c_kernels(in_c):
        _, engine = random_engine("tiny-moe")
        recorder = lower_bounds.record_step_matmuls(engine, Workload(rows).requests(engine))
        shapes = [tuple(product().shape) for product in recorder.products]
    assert shapes.count((2 * rows, 128)) == shapes.count((2 * rows, 64)) == 2  # gate and up, and down, in each layer
    attention, router, expert, lm_head = 64 * (128 + 64), 64 * 8, 3 * 64 * 64, 1024 * 64
    assert recorder.weight_bytes == pytest.approx(
        4 * (2 * (attention + router + experts_read * expert) + lm_head), rel=0.04
    )


def test_a_hybrids_state_has_the_size_of_transformers():
    model, engine = random_engine("tiny-hybrid")
    layers = model(torch.ones(1, 8, dtype=torch.int64)).past_key_values.layers[:3]
    expected = sum(4 * (x.recurrent_states[0].numel() + x.conv_states[0][..., 1:].numel()) for x in layers)
    assert lower_bounds.state_bytes(engine) == expected and lower_bounds.state_bytes(tiny.engine()) == 0


@pytest.mark.slow
@pytest.mark.parametrize("weights", [[], ["--weights", "int8"]], ids=["float32", "int8"])
@pytest.mark.parametrize("shape", ["tiny-hybrid", "tiny-moe"])
def test_a_hybrid_and_a_mixture_are_timed_on_the_fast_path(run, shape, weights):
    flags = "bench", *SMALL, "--model", shape, "--random-weights", *weights, "--vector", "sentiment"
    report = json.loads(run(*flags, "--json"))
    assert report["fast_path"] and all(min(x["limit"].values()) > 0 and x["speedup"] > 0 for x in report["results"])
    assert ("states_ms" in report["results"][0]["limit"]) == ("states" in run(*flags)) == (shape == "tiny-hybrid")


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("openai-community/gpt2", 124_439_808),
        ("gpt2-medium", 354_823_168),
        ("gpt2-large", 774_030_080),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", 134_515_008),
        ("llama-8b", 8_030_261_248),
        ("Qwen/Qwen3.5-0.8B", 752_393_024),  # its language model
        ("Qwen/Qwen3-30B-A3B", 30_532_122_624),
    ],
)
def test_random_models_have_the_real_sizes(name, parameters):
    assert random_model(name, torch.bfloat16, torch.device("meta")).num_parameters() == parameters


@torch.no_grad()
def test_a_random_mixture_spreads_a_text_over_its_experts(tmp_path):
    sizes = {"hidden_size": 512, "num_hidden_layers": 3, "num_attention_heads": 8, "moe_intermediate_size": 8}
    transformers.AutoConfig.for_model("qwen3_moe", vocab_size=1000, num_experts=64, **sizes).save_pretrained(tmp_path)
    model = random_model(str(tmp_path), torch.float32, torch.device("cpu"))
    for logits in model(torch.arange(256)[None], output_router_logits=True).router_logits:
        loads = logits.topk(8).indices.flatten().bincount(minlength=64)
        assert loads.min() > 0 and loads.max() < 3 * loads.float().mean()
