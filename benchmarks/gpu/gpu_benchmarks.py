"""The benchmarks of gpu_check.py, and their targets."""

import functools
from dataclasses import dataclass

import torch

import draws
from pplm_autograd import OneRow, Settings
from tiltlm import PPLM, Engine, Lexicon, Valence
from tiltlm.bench.limits import without_launches
from tiltlm.bench.measuring import measure
from tiltlm.bench.random_models import made_up_tokenizer, random_head, random_model
from tiltlm.bench.timing import seconds_each
from tiltlm.bench.workload import Workload
from tiltlm.engine import core_of
from tiltlm_engine.models.loading import choose_dtype


@dataclass(frozen=True)
class Sizes:
    draw_rows: tuple[int, ...]
    vocab: int
    copied_bytes: int
    model: str
    pplm_model: str
    rows: tuple[int, ...]
    tokens: int


FULL = Sizes(tuple(2**power for power in range(11)), 131_072, 1 << 30, "gpt2", "gpt2-medium", (1, 32, 256), 50)
TOY = Sizes((1, 4), 1024, 1 << 16, "tiny", "tiny", (1, 3), 3)


@torch.inference_mode()
def draw(sizes, device):
    """Times include the launches, as a caller meets them. Bandwidth leaves them out, for the draw and for the copy."""
    results = []
    for rows in sizes.draw_rows:
        logits, bias = draws.inputs(rows, sizes.vocab, choose_dtype(None, device), device)
        ways = draws.fused, draws.eager_chain, draws.topk_first
        results.append({"rows": rows, "vocab": sizes.vocab})
        results[-1] |= {f"{x.__name__}_ms": 1e3 * seconds_each(x(logits, bias), device, calls=20) for x in ways}
    source, copy = torch.ones(2, sizes.copied_bytes, dtype=torch.uint8, device=device)
    works = {"draw": (logits.nbytes, draws.fused(logits, bias)), "copy": (2 * copy.nbytes, lambda: copy.copy_(source))}
    speeds = {
        x: size / seconds_each(without_launches(work, device), device, calls=20) for x, (size, work) in works.items()
    }
    return {"by_rows": results, "bytes_per_second": speeds}


def random_engine(name, sizes, device):
    """With a lexicon that gives every token a valence."""
    model = random_model(name, choose_dtype(None, device), device)
    tokenizer = made_up_tokenizer(model.config.vocab_size)
    valences = torch.rand(len(tokenizer), generator=torch.Generator().manual_seed(0)).tolist()
    lexicon = Lexicon({word.strip("▁"): valences[token] for word, token in tokenizer.get_vocab().items()})
    return Engine.from_model(model, tokenizer, max_batch=max(sizes.rows)), lexicon


def decoding(sizes, device):
    engine, lexicon = random_engine(sizes.model, sizes, device)
    workloads = [Workload(rows, 8, sizes.tokens, [Valence("positive", lexicon=lexicon)]) for rows in sizes.rows]
    with engine:
        return measure(engine, workloads, functools.partial(random_model, sizes.model, engine.dtype, device), rounds=3)


def pplm(sizes, device):
    """Beside the one-row autograd version in float32."""
    engine, lexicon = random_engine(sizes.pplm_model, sizes, device)
    model = random_model(sizes.pplm_model, torch.float32, device)
    head = random_head(model.config.hidden_size)
    control = PPLM(head=head, label="positive", threshold="dynamic", lexicon=lexicon)
    workload = Workload(max(sizes.rows), 8, sizes.tokens, [control])
    with engine:
        [result] = measure(engine, [workload], None, rounds=1)
        prompt, valence = workload.prompts(engine)[0], core_of(engine).assets.valences(lexicon).to(device)
    settings = Settings(10, 0.04, 1.0, 0.95, 0, threshold="dynamic", target="positive")
    peer = OneRow(model, prompt, settings, (head.weight.to(device), head.bias.to(device), 1), valence=valence)
    baseline = 1 / seconds_each(lambda: peer.generate(1), device)
    return result | {
        "baseline_tokens_per_second": baseline,
        "speedup": result["tiltlm"]["tokens_per_second"] / baseline,
    }


BENCHMARKS = {"draw": draw, "decoding": decoding, "pplm": pplm}


def targets(report, judged):
    found = []
    if part := report.get("draw"):
        worst, speeds = min(x["eager_chain_ms"] / x["fused_ms"] for x in part["by_rows"]), part["bytes_per_second"]
        found.append(("The draw against the eager chain, at its worst batch", worst, 5))
        found.append(("The draw's share of the memory bandwidth", speeds["draw"] / speeds["copy"], 0.5))
    if part := report.get("decoding"):
        found.append((f"Steered decoding against generate, at {part[-1]['rows']} rows", part[-1]["speedup"], 5))
    if part := report.get("pplm"):
        found.append((f"PPLM-DT against the one-row baseline, at {part['rows']} rows", part["speedup"], 500))
    return [
        {"name": name, "measured": measured, "at_least": least, "met": measured >= least if judged else None}
        for name, measured, least in found
    ]
