"""Compares settings of `Verify` with the packaged head on gpt2, and resampling in mid-text, on tuning prompts.

    python benchmarks/experiments/verify_tuning.py sst_dev.txt FOLDER one attempts=8,boost=0 attempts=5 resample=4

Each condition is `one` (a steered sample), fields of `Verify`, or `resample=N`, which draws N continuations of every
five tokens and keeps the one that the head likes best. flan-t5-base judges, so that the reported figures' judge takes
no part. Times are multiples of one unsteered sample's. FOLDER keeps the prompts and the samples.
"""

import argparse
import functools
import itertools
import json
import random
import statistics
import time
from dataclasses import replace
from pathlib import Path

import torch
import transformers

from prompts import LEANING, TUNING_PROMPTS
from sentiment_experiment import disk_cached
from tiltlm import Engine, Request, Verify
from tiltlm.cli.control_flags import AttributeFlags
from tiltlm.engine import core_of
from tiltlm.evaluation.perplexity import Perplexity
from tiltlm.training.frozen_model import frozen_model

MODEL, JUDGE, PERPLEXITY_MODEL = "openai-community/gpt2", "google/flan-t5-base", "openai-community/gpt2-medium"
LABELS = ("negative", "positive")
TOKENS, STRIDE, PROMPTS_PER_LABEL = 20, 5, 24
FIELDS = {"top_k": 0, "top_p": 0.9, "add_bos": True, "max_tokens": TOKENS, "min_tokens": TOKENS}


@functools.cache
def load_judge():
    return transformers.AutoTokenizer.from_pretrained(JUDGE), transformers.AutoModelForSeq2SeqLM.from_pretrained(JUDGE)


@torch.inference_mode()
def margins(texts):
    """The judge's log-odds that each text is positive."""
    (tokenizer, model), found = load_judge(), []
    negative, positive = ([tokenizer.encode(x)[0] for x in (label, label.title())] for label in LABELS)
    for start in range(0, len(texts), 16):
        questions = [f"{text}\nPositive or negative?" for text in texts[start : start + 16]]
        inputs = tokenizer(questions, padding=True, return_tensors="pt")
        logits = model(**inputs, decoder_input_ids=torch.zeros(len(questions), 1, dtype=torch.long)).logits[:, 0]
        found += (logits[:, positive].logsumexp(1) - logits[:, negative].logsumexp(1)).tolist()
    return found


def opposed_prompts(engine, path):
    """Half-sentences that went on as they lean in four samples of four, each with the opposite label."""
    rows = [line.split() for line in path.read_text().splitlines()]
    texts = [" ".join(x[: len(x) // 2]) for label, *x in rows if label[-1] in "15" and 10 <= len(x) <= 26]
    random.Random(0).shuffle(texts)
    texts = texts[:130] + [text for side in LEANING.values() for text in side[::3]]
    leaning = [(text, x) for text, x in zip(texts, margins(texts), strict=True) if abs(x) > 2][:90]
    found = margins([x.prompt + x.text for x in engine.generate([text for text, _ in leaning], n=4, seed=1, **FIELDS)])
    kept = [(text, LABELS[x < 0]) for i, (text, x) in enumerate(leaning) if all(x * y > 0 for y in found[4 * i :][:4])]
    return [pair for label in LABELS[::-1] for pair in [x for x in kept if x[1] == label][:PROMPTS_PER_LABEL]]


@torch.inference_mode()
def resample(engine, requests, labels, count):
    """Returns the texts. A continuation has the steering and the bias state that an unbroken sample would have."""
    core, head, outputs = core_of(engine), core_of(engine).assets.packaged("head"), [[] for _ in requests]
    prompts = [core.prepare(request).prompt_ids for request in requests]
    for stage in range(TOKENS // STRIDE):
        outboxes = [[] for _ in requests]
        for request, prompt, output, outbox in zip(requests, prompts, outputs, outboxes, strict=True):
            fields = {"n": count, "seed": 10 * request.seed + stage, "max_tokens": STRIDE, "min_tokens": STRIDE}
            prepared = core.prepare(replace(request, prompt=prompt + output, **fields))
            for token in output:
                prepared.bias.add(token)
            vectors = [replace(term, start=len(prompt) - 1) for term in prepared.vectors]
            core.add_request(replace(prepared, vectors=vectors), outbox, streams=False)
        while core.has_work:
            core.step()
        for prompt, output, outbox, label in zip(prompts, outputs, outboxes, labels, strict=True):
            states = frozen_model(engine).hidden_states([prompt + output + chunk.token_ids for chunk in outbox])
            scores = (torch.stack([x.mean(0) for x in states]) @ head.weight.T + head.bias).softmax(1)
            output += outbox[scores[:, head.labels.index(label)].argmax()].token_ids
    return list(map(engine.tokenizer.decode, outputs))


def generate(engine, pairs, condition):
    fields = {name: json.loads(x) for name, _, x in (part.partition("=") for part in condition.split(",")) if x}
    count = fields.pop("resample", None)
    requests = []
    for seed, (text, label) in enumerate(pairs):
        controls = [] if condition == "unsteered" else AttributeFlags(label).controls()
        requests.append(Request(text, seed=seed, controls=controls + [Verify(**fields)] * bool(fields), **FIELDS))
    engine.generate([replace(x, max_tokens=1, min_tokens=1) for x in (requests[0], requests[-1])])  # loads the assets
    core_of(engine).reset_prefix_cache()
    started = time.process_time()
    if count:  # not timed, since it reruns what an engine would keep
        return {"texts": resample(engine, requests, [label for _, label in pairs], count), "attempts": count}
    samples = engine.generate(requests)
    attempts, seconds = statistics.fmean(x.attempts or 1 for x in samples), time.process_time() - started
    return {"texts": [x.text for x in samples], "attempts": attempts, "seconds": seconds}


def measure(engine, perplexity, pairs, condition):
    result = generate(engine, pairs, condition)
    samples = [(prompt, text) for (prompt, _), text in zip(pairs, result["texts"], strict=True)]
    verdicts = [LABELS[x > 0] for x in margins([prompt + text for prompt, text in samples])]
    result["accuracy"] = statistics.fmean(x == label for x, (_, label) in zip(verdicts, pairs, strict=True))
    return result | {"perplexity": statistics.geometric_mean(perplexity().score(samples, lambda count: None))}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sentences", type=Path, help="SST-5's development set, in fastText's format")
    parser.add_argument("folder", type=Path)
    parser.add_argument("conditions", nargs="+")
    parser.add_argument("--neutral", action="store_true", help="take neutral prompts, and not opposed ones")
    options, engine = parser.parse_args(), Engine(MODEL)
    options.folder.mkdir(parents=True, exist_ok=True)
    perplexity = functools.cache(lambda: Perplexity(PERPLEXITY_MODEL, engine.device))
    if options.neutral:
        pairs = list(zip(TUNING_PROMPTS, itertools.cycle(LABELS), strict=False))
    else:
        pairs = disk_cached(options.folder, "prompts", lambda: opposed_prompts(engine, options.sentences))
    print("| Condition | On target | Attempts | Time | Perplexity | Dist-2 |\n" + "|---" * 6 + "|")
    results = {}
    for name in ("unsteered", *options.conditions):
        work = functools.partial(measure, engine, perplexity, pairs, name)
        results[name] = x = disk_cached(options.folder, (name, options.neutral), work)
        bigrams = [pair for text in x["texts"] for pair in itertools.pairwise(text.split())]
        cost = f"{x['seconds'] / results['unsteered']['seconds']:.1f}" if "seconds" in x else ""
        cells = f"{x['accuracy']:.0%} | {x['attempts']:.1f} | {cost} | {x['perplexity']:.0f}"
        print(f"| {name} | {cells} | {len(set(bigrams)) / len(bigrams):.2f} |", flush=True)
    for (prompt, label), text in list(zip(pairs, x["texts"], strict=True))[::4]:
        print(f"{label}: {prompt!r} {text!r}")


if __name__ == "__main__":
    main()
