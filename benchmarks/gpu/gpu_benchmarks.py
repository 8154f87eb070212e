"""The benchmarks of gpu_check.py. Each tells its log of a result as soon as it has it."""

import functools
import time
from dataclasses import dataclass

import numpy as np
import torch

import draws
import gpu_traffic
from pplm_autograd import OneRow, Settings
from tiltlm import PPLM, BiasControl, Engine, Lexicon, Lookahead, Request, Valence
from tiltlm.bench.limits import without_launches
from tiltlm.bench.measuring import measure
from tiltlm.bench.random_models import made_up_tokenizer, random_head, random_model
from tiltlm.bench.timing import seconds_each
from tiltlm.bench.workload import Workload
from tiltlm.engine import core_of
from tiltlm_engine.base.config import choose_dtype


@dataclass(frozen=True)
class Sizes:
    models: dict[str, str]  # the shape that stands for each name
    draw_rows: tuple[int, ...]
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


def copy_speed(sizes, device):
    """Bytes a second, read and written."""
    source, copy = torch.ones(2, sizes.copied_bytes, dtype=torch.uint8, device=device)
    return 2 * copy.nbytes / seconds_each(without_launches(lambda: copy.copy_(source), device), device, calls=20)


@torch.inference_mode()
def draw(sizes, device, log):
    """Times include the launches, as a caller meets them. The bandwidth and top-p's time leave them out."""
    log.tell(copy_bytes_per_second=copy_speed(sizes, device))
    logits, bias = draws.inputs(max(sizes.draw_rows), sizes.vocab, choose_dtype(None, device), device)
    with log.stage("bandwidth"):
        top_k, top_p = (without_launches(draws.fused(logits, bias, *x), device) for x in [(), (0, gpu_traffic.TOP_P)])
        log.tell(bytes_per_second=logits.nbytes / seconds_each(top_k, device, calls=20))
        log.tell(top_p_ms=1e3 * seconds_each(top_p, device, calls=20))
    with log.stage("by rows"):
        for rows in sizes.draw_rows:
            ways = draws.fused, draws.eager_chain, draws.topk_first
            times = {f"{x.__name__}_ms": 1e3 * seconds_each(x(logits[:rows], bias), device, calls=10) for x in ways}
            log.tell(by_rows=[{"rows": rows, "vocab": sizes.vocab, **times}])


def build(name, sizes, device):
    return random_model(sizes.models[name], choose_dtype(None, device), device)


def started(name, sizes, device, log):
    """An engine, the bytes of weights that its step reads, and a lexicon that gives every token a valence."""
    with log.stage("loading and warming up"):
        model = build(name, sizes, device)
        tokenizer = made_up_tokenizer(model.config.vocab_size)
        engine = Engine.from_model(model, tokenizer)
        log.watch(core_of(engine))
    lookups = {id(x.weight) for x in model.modules() if isinstance(x, torch.nn.Embedding)}
    read = [x for x in model.parameters() if id(x) not in lookups or x is model.get_output_embeddings().weight]
    valences = torch.rand(len(tokenizer), generator=torch.Generator().manual_seed(0)).tolist()
    lexicon = Lexicon({word.strip("▁"): valences[token] for word, token in tokenizer.get_vocab().items()})
    return engine, sum(x.nbytes for x in read), lexicon


def steady_step(engine, rows, sizes, controls=lambda row: []):
    """The median seconds from step to step once all rows decode, and the bytes of cache that they read on average."""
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
    log.tell(copy_bytes_per_second=copy_speed(sizes, device))
    engine, weight_bytes, lexicon = started(name, sizes, device, log)
    with log.stage("steady steps"):
        for rows in sizes.rows:
            seconds, cache_bytes = steady_step(engine, rows, sizes)
            speed = (weight_bytes + cache_bytes) / seconds
            log.tell(steps=[{"rows": rows, "ms": 1e3 * seconds, "bytes_per_second": speed}])
    with log.stage("different controls"):
        steered = steady_step(engine, rows, sizes, lambda row: [RandomBias(row, once=True)])[0]
        log.tell(controls={"rows": rows, "unsteered_ms": 1e3 * seconds, "steered_ms": 1e3 * steered})
    controls, vocab = [Valence("positive", lexicon=lexicon)], len(engine.tokenizer)
    with log.stage("mixed traffic"):
        engine.generate([1], controls=controls, max_tokens=1)  # computes the bias, which the peer has none of
        core_of(engine).reset_prefix_cache()
        log.tell(traffic=gpu_traffic.through_the_engine(engine, gpu_traffic.arrivals(sizes, vocab, 0), controls))
    with log.stage("look-ahead"):
        ahead = Lookahead(head=random_head(core_of(engine).runner.model.pooled.shape[1]), label="positive")
        seconds = steady_step(engine, sizes.rows[1], sizes, lambda row: [ahead])[0]
        log.tell(lookahead={"rows": sizes.rows[1], "ms": 1e3 * seconds})
    if name == "gpt2":
        with log.stage("lockstep"):
            workload, peer = Workload(rows, 8, sizes.steps, controls), functools.partial(build, name, sizes, device)
            log.tell(lockstep=measure(engine, [workload], peer, rounds=3)[0])


def peer(name, sizes, device, log):
    """transformers on the same traffic: as it comes, and then with a static cache and `torch.compile`."""
    model = build(name, sizes, device)
    warming, timed = (gpu_traffic.arrivals(sizes, model.config.vocab_size, seed) for seed in (1, 0))
    for way in ("eager", "compiled"):
        with log.stage(f"warming up, {way}"):
            gpu_traffic.through_transformers(model, warming, sizes, way == "compiled", most_tokens=4)
        with log.stage(f"mixed traffic, {way}"):
            log.tell(**{way: gpu_traffic.through_transformers(model, timed, sizes, way == "compiled")})


def pplm(sizes, device, log):
    """Beside the one-row autograd version in float32."""
    engine, _, lexicon = started("pplm", sizes, device, log)
    model = random_model(sizes.models["pplm"], torch.float32, device)
    head = random_head(model.config.hidden_size)
    control = PPLM(head=head, label="positive", threshold="dynamic", lexicon=lexicon)
    workload = Workload(max(sizes.rows), 8, sizes.steps, [control])
    with log.stage("the engine"), engine:
        [result] = measure(engine, [workload], None, rounds=1)
        prompt, valence = workload.prompts(engine)[0], core_of(engine).assets.valences(lexicon).to(device)
    with log.stage("the baseline"):
        settings = Settings(10, 0.04, 1.0, 0.95, 0, threshold="dynamic", target="positive")
        one = OneRow(model, prompt, settings, (head.weight.to(device), head.bias.to(device), 1), valence=valence)
        baseline = 1 / seconds_each(lambda: one.generate(1), device, rounds=3)
    speedup = result["tiltlm"]["tokens_per_second"] / baseline
    log.tell(result=result | {"baseline_tokens_per_second": baseline, "speedup": speedup})


BENCHMARKS = {"draw": draw, "pplm": pplm}
for _name in ("llama", "gpt2"):
    BENCHMARKS |= {_name: functools.partial(decoding, _name), f"{_name}-peer": functools.partial(peer, _name)}
