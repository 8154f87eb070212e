"""The benchmarks of gpu_check.py. Each writes a result to its log as soon as it has it."""

import functools
import gc
import time
from dataclasses import dataclass

import numpy as np
import torch

import gpu_accuracy
import gpu_tiles
import gpu_traffic
import gpu_vllm
import samplers
from pplm_autograd import PPLMSettings, ReferencePPLM
from tiltlm import PPLM, BiasControl, Engine, Lexicon, Lookahead, Request, Valence
from tiltlm.bench.fixed_batches import Workload, measure_batches
from tiltlm.bench.lower_bounds import as_cuda_graph, record_step_matmuls, state_bytes
from tiltlm.bench.peer import transformers_timer
from tiltlm.bench.random_models import random_head, random_model, synthetic_tokenizer
from tiltlm.bench.timing import latency_metrics, median_seconds, run_engine
from tiltlm.engine import core_of
from tiltlm_engine.base.config import choose_dtype
from vector_hooks import decoder_layers


@dataclass(frozen=True)
class Sizes:
    models: dict[str, str]  # the shape that stands for each name
    sampling_rows: tuple[int, ...]
    vocab: int
    copied_bytes: int
    rows: tuple[int, ...]
    steps: int
    prompt_tokens: int  # at most, as is the next
    new_tokens: int
    requests: int
    arrival_seconds: float
    peer_rows: int
    steady_seconds: float  # over which the same requests arrive steadily
    long_prompts: tuple[int, int]
    matmul_size: int
    tile_heads: tuple[tuple[int, int], ...]  # KV heads and head size
    tile_configs: int


ENGINE_OPTIONS = {"speculate": False}  # random weights repeat themselves, so drafts would be accepted too often
MODELS = {"llama": "llama-8b", "gpt2": "gpt2", "pplm": "gpt2-medium"}
TOY_MODELS = dict.fromkeys(MODELS, "tiny") | {"hybrid": "tiny-hybrid", "moe": "tiny-moe"}
MODELS |= {"hybrid": "qwen3.5-0.8b", "moe": "qwen3-30b-a3b-4-layers"}
FULL = Sizes(
    *(MODELS, (1, 4, 16, 64, 256, 1024), 131_072, 1 << 30, (1, 32, 256), 50, 512, 256, 256, 0.25, 128),
    steady_seconds=8,
    long_prompts=(4096, 32_000),
    matmul_size=8192,
    tile_heads=((8, 128), (8, 64), (4, 256)),
    tile_configs=len(gpu_tiles.CONFIGS),
)
TOY = Sizes(TOY_MODELS, (1, 4), 1024, 1 << 16, (1, 2, 3), 3, 20, 6, 4, 0.01, 2, 0.05, (24, 60), 64, ((1, 16),), 1)


@dataclass(frozen=True)
class RandomBias(BiasControl):
    """As dense as NIWF's, and different for each seed."""

    seed: int

    def bias_row(self, scope):
        return torch.randn(scope.vocabulary.size, generator=torch.Generator().manual_seed(self.seed))


def copy_bandwidth(sizes, device):
    """Returns the memory bandwidth of a device copy, in bytes read and written a second."""
    source, copy = torch.ones(2, sizes.copied_bytes, dtype=torch.uint8, device=device)
    return 2 * copy.nbytes / median_seconds(as_cuda_graph(lambda: copy.copy_(source), device), device, calls=20)


def matmul_speed(sizes, dtype, device):
    """Returns the FLOP/s of a large matmul."""
    a, b = torch.randn(2, sizes.matmul_size, sizes.matmul_size, dtype=dtype, device=device)
    return 2 * sizes.matmul_size**3 / median_seconds(lambda: a @ b.T, device, calls=10)


def prefill_flops(model, tokens):
    """Counts a prompt's matmuls and causal attention. The last layer is left out, as most of its work can be."""
    config, weights = model.config, sum(x.numel() for x in decoder_layers(model)[0].parameters())
    return (config.num_hidden_layers - 1) * (2 * weights * tokens + 2 * config.hidden_size * tokens**2)


@torch.inference_mode()
def sampling(sizes, device, log):
    """Times the samplers with their launch overhead, and the fused kernel's bandwidth and top-p without it."""
    log.write(copy_bytes_per_second=copy_bandwidth(sizes, device))
    logits, bias = samplers.random_inputs(max(sizes.sampling_rows), sizes.vocab, choose_dtype(None, device), device)
    with log.stage("bandwidth"):
        top_k, top_p = (as_cuda_graph(samplers.fused(logits, bias, *x), device) for x in [(), (0, gpu_traffic.TOP_P)])
        log.write(bytes_per_second=logits.nbytes / median_seconds(top_k, device, calls=20))
        log.write(top_p_ms=1e3 * median_seconds(top_p, device, calls=20))
    with log.stage("by rows"):
        for rows in sizes.sampling_rows:
            makers = samplers.fused, samplers.eager_chain, samplers.topk_first
            times = {f"{x.__name__}_ms": 1e3 * median_seconds(x(logits[:rows], bias), device, calls=10) for x in makers}
            log.write(by_rows=[{"rows": rows, "vocab": sizes.vocab, **times}])


def build_model(name, sizes, device):
    return random_model(sizes.models[name], choose_dtype(None, device), device)


def allow_long_prompts(model, sizes):
    """Raises the limit on positions, which costs a model with RoPE nothing."""
    if hasattr(model.config, "rope_parameters"):
        model.config.max_position_embeddings = sizes.long_prompts[-1] + 4 * sizes.steps
    return model


def start_engine(name, sizes, device, log):
    """Returns an engine, and a lexicon that gives every token a valence."""
    with log.stage("loading and warming up"):
        model = allow_long_prompts(build_model(name, sizes, device), sizes)
        tokenizer = synthetic_tokenizer(model.config.vocab_size)
        engine = Engine.from_model(model, tokenizer, **ENGINE_OPTIONS)
        log.watch(core_of(engine))
    valences = torch.rand(len(tokenizer), generator=torch.Generator().manual_seed(0)).tolist()
    lexicon = Lexicon({word.strip("▁"): valences[token] for word, token in tokenizer.get_vocab().items()})
    return engine, lexicon


def time_decode_step(engine, rows, sizes, controls=lambda row: [], prompts=None):
    """Returns the median seconds of a step once all rows decode, and the mean tokens that the KV cache holds."""
    core, outbox = core_of(engine), []
    prompts = prompts or gpu_traffic.prompts(rows, sizes.prompt_tokens, core.vocabulary.size)
    core.reset_prefix_cache()  # earlier stages had the same prompts
    prefilled = engine.stats().prompt_tokens + sum(map(len, prompts))
    for row, prompt in enumerate(prompts):
        request = Request(prompt, controls=controls(row), max_tokens=4 * sizes.steps, ignore_eos=True, seed=row)
        core.add_request(core.prepare(request), outbox, streams=False)
    while engine.stats().prompt_tokens < prefilled and not outbox:
        core.step()
    times, tokens = [], core.batch.num_tokens[core.batch.slots].sum() + rows * sizes.steps / 2
    for _ in range(sizes.steps):
        core.step()
        times.append(time.perf_counter())
    assert not outbox and engine.stats().running == rows, outbox[:1]
    core.cancel_all()
    return float(np.median(np.diff(times))), float(tokens)


def steady_step(engine, rows, sizes, prompts=None):
    """Times a decode step. It reads its weights and K and V, and reads and writes any recurrent state."""
    seconds, tokens = time_decode_step(engine, rows, sizes, prompts=prompts)
    layout = core_of(engine).runner.kv_cache.layout
    token_width = sum(len(layers) * spec.width for layers, spec in zip(layout.groups, layout.group_specs, strict=True))
    moved = record_step_matmuls(engine, Workload(rows).requests(engine)).weight_bytes
    moved += tokens * token_width * engine.dtype.itemsize + 2 * rows * state_bytes(engine)
    return {"rows": rows, "ms": 1e3 * seconds, "bytes_per_second": moved / seconds}


def decoding(name, sizes, device, log):
    """Times decode steps, steering's overhead, traffic and look-ahead; for GPT-2 also against `generate`."""
    log.write(copy_bytes_per_second=copy_bandwidth(sizes, device))
    engine, lexicon = start_engine(name, sizes, device, log)
    with log.stage("steady steps"):
        for rows in sizes.rows:
            log.write(steps=[step := steady_step(engine, rows, sizes)])
    with log.stage("different controls"):
        steered = time_decode_step(engine, rows, sizes, lambda row: [RandomBias(row, once=True)])[0]
        log.write(controls={"rows": rows, "unsteered_ms": step["ms"], "steered_ms": 1e3 * steered})
    controls, vocab = [Valence("positive", lexicon=lexicon)], len(engine.tokenizer)
    run_traffic = functools.partial(gpu_traffic.through_the_engine, engine, controls)
    gpu_traffic.time_scenarios(sizes, vocab, run_traffic, log, long_prompts=name == "llama")
    if name == "llama":
        with log.stage("limits of long prompts"):
            shape = random_model(sizes.models[name], engine.dtype, torch.device("meta"))
            log.write(matmul_flops_per_second=matmul_speed(sizes, engine.dtype, device))
            log.write(prefill_flops={f"prompt of {x}": prefill_flops(shape, x) for x in sizes.long_prompts})
            log.write(long_step=steady_step(engine, sizes.rows[1], sizes, gpu_traffic.one_long_row(sizes, vocab)))
    with log.stage("look-ahead"):
        lookahead = Lookahead(head=random_head(core_of(engine).assets.identity.width), label="positive")
        seconds = time_decode_step(engine, sizes.rows[1], sizes, lambda row: [lookahead])[0]
        log.write(lookahead={"rows": sizes.rows[1], "ms": 1e3 * seconds})
    if name == "gpt2":
        with log.stage("lockstep"):
            workload, peer = (
                Workload(rows, 8, sizes.steps, controls),
                functools.partial(build_model, name, sizes, device),
            )
            log.write(lockstep=measure_batches(engine, [workload], peer, rounds=3)[0])


def each_precision(name, sizes, device, log):
    """Checks a shape against transformers and times it, unquantised and in 8 and 4 bits."""
    log.write(copy_bytes_per_second=copy_bandwidth(sizes, device))
    model = build_model(name, sizes, device)
    tokenizer = synthetic_tokenizer(model.config.vocab_size)
    prompts = gpu_traffic.prompts(sizes.rows[1] // 2, sizes.prompt_tokens, len(tokenizer))
    for weights in (None, "int8", "int4"):
        label = weights or str(model.dtype).removeprefix("torch.")
        # To save time, a quantised engine compiles and captures only what these requests need.
        with log.stage(f"loading, {label}"):
            engine = Engine.from_model(model, tokenizer, weights=weights, warm_up=not weights, **ENGINE_OPTIONS)
        with log.stage(f"running, {label}"), engine:
            completions = gpu_accuracy.generate(engine, prompts)
            head_bits = core_of(engine).runner.model.lm_head.projection.weight.bits if weights else 8
            log.watch(core_of(engine))
            for rows in sizes.rows[:2]:
                log.write(steps=[steady_step(engine, rows, sizes) | {"weights": label}])
            workloads = {"prefill": Workload(1, sizes.prompt_tokens, 2), "decode": Workload(rows, 8, sizes.steps)}
            for work, workload in workloads.items():
                requests = workload.requests(engine)
                timers = {label: functools.partial(run_engine, engine, requests)}
                if not weights:
                    timers["transformers"] = transformers_timer(model, engine, requests)
                for runner, timer in timers.items():  # the first run warms up
                    log.write(**{work: [{"runner": runner, **latency_metrics([timer() for _ in range(3)][1:])}]})
        gc.collect()  # the engine's cache, whose memory transformers now needs
        torch.cuda.empty_cache()
        with log.stage(f"checking, {label}"):
            result = gpu_accuracy.compare(model, weights, prompts, completions, head_bits) | {"weights": label}
            log.write(accuracy=[result], failed=[] if result["error"] <= result["limit"] else [result])


def peer(name, sizes, device, log):
    """Times transformers on the same traffic: eagerly, and then with a static cache and `torch.compile`."""
    model = build_model(name, sizes, device)
    warm_up, timed = (gpu_traffic.arrivals(sizes, model.config.vocab_size, seed) for seed in (1, 0))
    for mode in ("eager", "compiled"):
        with log.stage(f"warming up, {mode}"):
            gpu_traffic.through_transformers(model, warm_up, sizes, mode == "compiled", max_tokens=4)
        with log.stage(f"mixed traffic, {mode}"):
            log.write(**{mode: gpu_traffic.through_transformers(model, timed, sizes, mode == "compiled")})


def vllm_peer(sizes, device, log):
    if not gpu_vllm.is_installed():
        return log.write(absent="vLLM")
    shape = random_model(sizes.models["llama"], choose_dtype(None, device), torch.device("meta"))
    gpu_vllm.measure(allow_long_prompts(shape, sizes), sizes, log)


def pplm(sizes, device, log):
    """Times batched PPLM against the one-row autograd version in float32."""
    engine, lexicon = start_engine("pplm", sizes, device, log)
    model = random_model(sizes.models["pplm"], torch.float32, device)
    head = random_head(model.config.hidden_size)
    control = PPLM(head=head, label="positive", threshold="dynamic", lexicon=lexicon)
    workload = Workload(max(sizes.rows), 8, sizes.steps, [control])
    with log.stage("the engine"), engine:
        [result] = measure_batches(engine, [workload], None, rounds=1)
        prompt, valence = workload.prompts(engine)[0], core_of(engine).assets.valences(lexicon).to(device)
    with log.stage("the baseline"):
        settings = PPLMSettings(10, 0.04, 1.0, 0.95, 0, threshold="dynamic", target="positive")
        one_row = ReferencePPLM(
            model, prompt, settings, (head.weight.to(device), head.bias.to(device), 1), valence=valence
        )
        baseline = 1 / median_seconds(lambda: one_row.generate(1), device, rounds=3)
    speedup = result["tiltlm"]["tokens_per_second"] / baseline
    log.write(result=result | {"baseline_tokens_per_second": baseline, "speedup": speedup})


BENCHMARKS = {"draw": sampling, "pplm": pplm, "vllm": vllm_peer, "tiles": gpu_tiles.sweep}
BENCHMARKS |= {_name: functools.partial(each_precision, _name) for _name in ("hybrid", "moe")}
for _name in ("llama", "gpt2"):
    BENCHMARKS |= {_name: functools.partial(decoding, _name), f"{_name}-peer": functools.partial(peer, _name)}
