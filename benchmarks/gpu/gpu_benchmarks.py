"""The benchmarks of gpu_check.py. Each writes a result to its log as soon as it has it."""

import functools
import time
from dataclasses import dataclass

import numpy as np
import torch

import gpu_traffic
import samplers
from pplm_autograd import PPLMSettings, ReferencePPLM
from tiltlm import PPLM, BiasControl, Engine, Lexicon, Lookahead, Request, Valence
from tiltlm.bench.fixed_batches import Workload, measure_batches
from tiltlm.bench.lower_bounds import as_cuda_graph
from tiltlm.bench.random_models import random_head, random_model, synthetic_tokenizer
from tiltlm.bench.timing import median_seconds
from tiltlm.engine import core_of
from tiltlm_engine.base.config import choose_dtype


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


MODELS = {"llama": "llama-8b", "gpt2": "gpt2", "pplm": "gpt2-medium"}
FULL = Sizes(MODELS, (1, 4, 16, 64, 256, 1024), 131_072, 1 << 30, (1, 32, 256), 50, 512, 256, 256, 0.25, 128)
TOY = Sizes(dict.fromkeys(MODELS, "tiny"), (1, 4), 1024, 1 << 16, (1, 2, 3), 3, 20, 6, 4, 0.01, 2)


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


def start_engine(name, sizes, device, log):
    """Returns an engine, the bytes of weights that its step reads, and a lexicon that gives every token a valence."""
    with log.stage("loading and warming up"):
        model = build_model(name, sizes, device)
        tokenizer = synthetic_tokenizer(model.config.vocab_size)
        engine = Engine.from_model(model, tokenizer)
        log.watch(core_of(engine))
    lookups = {id(x.weight) for x in model.modules() if isinstance(x, torch.nn.Embedding)}
    weights = [x for x in model.parameters() if id(x) not in lookups or x is model.get_output_embeddings().weight]
    valences = torch.rand(len(tokenizer), generator=torch.Generator().manual_seed(0)).tolist()
    lexicon = Lexicon({word.strip("▁"): valences[token] for word, token in tokenizer.get_vocab().items()})
    return engine, sum(x.nbytes for x in weights), lexicon


def time_decode_step(engine, rows, sizes, controls=lambda row: []):
    """Returns the median seconds of a step once all rows decode, and the mean bytes of KV cache that it reads."""
    core, outbox = core_of(engine), []
    prompts = gpu_traffic.prompts(rows, sizes.prompt_tokens, core.vocabulary.size)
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
    cache = core.runner.kv_cache
    return float(np.median(np.diff(times))), float(tokens) * len(cache.windows) * cache.block_bytes / cache.block_size


def decoding(name, sizes, device, log):
    """Times decode steps, steering's overhead, mixed traffic and look-ahead; for GPT-2 also against `generate`."""
    log.write(copy_bytes_per_second=copy_bandwidth(sizes, device))
    engine, weight_bytes, lexicon = start_engine(name, sizes, device, log)
    with log.stage("steady steps"):
        for rows in sizes.rows:
            seconds, cache_bytes = time_decode_step(engine, rows, sizes)
            speed = (weight_bytes + cache_bytes) / seconds
            log.write(steps=[{"rows": rows, "ms": 1e3 * seconds, "bytes_per_second": speed}])
    with log.stage("different controls"):
        steered = time_decode_step(engine, rows, sizes, lambda row: [RandomBias(row, once=True)])[0]
        log.write(controls={"rows": rows, "unsteered_ms": 1e3 * seconds, "steered_ms": 1e3 * steered})
    controls, vocab = [Valence("positive", lexicon=lexicon)], len(engine.tokenizer)
    with log.stage("mixed traffic"):
        engine.generate([1], controls=controls, max_tokens=1)  # computes the bias, which the peer has none of
        core_of(engine).reset_prefix_cache()
        log.write(traffic=gpu_traffic.through_the_engine(engine, gpu_traffic.arrivals(sizes, vocab, 0), controls))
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


def peer(name, sizes, device, log):
    """Times transformers on the same traffic: eagerly, and then with a static cache and `torch.compile`."""
    model = build_model(name, sizes, device)
    warm_up, timed = (gpu_traffic.arrivals(sizes, model.config.vocab_size, seed) for seed in (1, 0))
    for mode in ("eager", "compiled"):
        with log.stage(f"warming up, {mode}"):
            gpu_traffic.through_transformers(model, warm_up, sizes, mode == "compiled", max_tokens=4)
        with log.stage(f"mixed traffic, {mode}"):
            log.write(**{mode: gpu_traffic.through_transformers(model, timed, sizes, mode == "compiled")})


def pplm(sizes, device, log):
    """Times batched PPLM against the one-row autograd version in float32."""
    engine, _, lexicon = start_engine("pplm", sizes, device, log)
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


BENCHMARKS = {"draw": sampling, "pplm": pplm}
for _name in ("llama", "gpt2"):
    BENCHMARKS |= {_name: functools.partial(decoding, _name), f"{_name}-peer": functools.partial(peer, _name)}
