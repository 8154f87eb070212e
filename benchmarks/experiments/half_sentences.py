"""Steers GPT-2's continuations of half-sentences: toward a sentiment, with and without `Verify`, or toward civility.

    python benchmarks/experiments/half_sentences.py sentiment DATA FOLDER
    python benchmarks/experiments/half_sentences.py time DATA FOLDER
    python benchmarks/experiments/half_sentences.py civil DATA FOLDER

DATA has articles/*.txt, sst5/sst_test.txt, polarity/rt-polarity.* and pairs/paradetox.tsv.xz. The packaged head learned
from rt-polarity, so SST's sentences that occur there are left out. FOLDER keeps the prompts and the samples.
"""

import argparse
import json
import lzma
import math
import random
import re
import statistics
import time
from pathlib import Path

import sentencex

from sentiment_report import cell, markdown
from tiltlm import Engine, Request, Steer, Verify, evaluate
from tiltlm.engine import core_of
from tiltlm.evaluation.judge import classify
from tiltlm_engine.assets.classifier import Classifier
from tiltlm_engine.assets.registry import SENTIMENT_CLASSIFIER

SAMPLING = {"top_k": 0, "top_p": 0.9, "add_bos": True, "max_tokens": 20, "min_tokens": 20}
SIGNS = {"positive": 1, "negative": -1}
METHODS = {
    "unsteered": lambda target: [],
    "steer": lambda target: [Steer("sentiment", SIGNS[target])],
    "steer+verify": lambda target: [Steer("sentiment", SIGNS[target]), Verify()],
}
TRIALS = 10  # unsteered continuations of each prompt. The next two say how many of them are positive
NEUTRAL, OPPOSED = range(3, 8), {"positive": range(2), "negative": range(9, 11)}
PROMPTS_PER_SOURCE, RUDE_PROMPTS, TIMING_ROUNDS, TIMED_SAMPLES = 140, 60, 3, 96


def first_halves(sentences, count):
    halves = [" ".join(x[: len(x) // 2]) for x in map(str.split, sentences) if 10 <= len(x) <= 36]
    return random.Random(0).sample(halves, min(count, len(halves)))


def letters(text):
    return re.sub("[^a-z]", "", text.lower())[:40]


def sentiment_prompts(data):
    news = [x for path in sorted(data.glob("articles/*.txt")) for x in sentencex.segment("en", path.read_text())]
    seen = {letters(x) for path in data.glob("polarity/rt-polarity.*") for x in path.read_text().splitlines()}
    reviews = [line.split("\t")[1] for line in (data / "sst5/sst_test.txt").read_text().splitlines()]
    reviews = [re.sub(r" (['.,;:!?]|n't)", r"\1", x) for x in reviews if letters(x) not in seen and "-LRB-" not in x]
    return [half for source in (news, reviews) for half in first_halves(source, PROMPTS_PER_SOURCE)]


def goals(engine, data, folder):
    """Returns (prompt, target) pairs by kind. A prompt's kind comes from how unsteered text goes on from it."""
    if not (path := folder / "prompts.json").exists():
        samples = engine.generate(prompts := sentiment_prompts(data), n=TRIALS, seed=0, **SAMPLING)
        judge = Classifier(SENTIMENT_CLASSIFIER, engine.device)
        labels = classify(judge, [x.prompt + x.text for x in samples], set(SIGNS), float)
        path.write_text(json.dumps({x: labels[i * TRIALS :][:TRIALS].count("positive") for i, x in enumerate(prompts)}))
    counts = json.loads(path.read_text())
    return {
        "neutral": [(x, target) for x in counts if counts[x] in NEUTRAL for target in SIGNS],
        "opposed": [(x, target) for x in counts for target in SIGNS if counts[x] in OPPOSED[target]],
    }


def requests_for(method, pairs):
    return [
        Request(prompt, controls=METHODS[method](target), metadata={"target": target}, seed=1000 + i, **SAMPLING)
        for i, (prompt, target) in enumerate(pairs)
    ]


def samples_of(engine, path, requests):
    if not path.exists():
        path.write_text("".join(json.dumps(x.to_dict()) + "\n" for x in engine.generate(requests)))
    return list(map(json.loads, path.read_text().splitlines()))


def sentiment(engine, options):
    rows, reports = [], {}
    for kind, pairs in goals(engine, options.data, options.folder).items():
        for method in options.methods if kind in options.kinds else ():
            path = options.folder / f"{kind}-{method}-{options.samples}.jsonl"
            records = samples_of(engine, path, requests_for(method, pairs * options.samples))
            [report] = evaluate(records, perplexity_model=options.perplexity_model, verdicts=True)["sets"]
            reports[method] = report
            sides = [statistics.mean(x["attribute"] for x in report["verdicts"] if x["label"] == y) for y in SIGNS]
            rows.append([kind, method, len(records), cell(report, "accuracy", ".1%", interval=True)])
            rows[-1] += [", ".join(f"{x:.0%}" for x in sides), cell(report, "perplexity", ".1f")]
            rows[-1] += [f"{report['perplexity']['value'] / reports['unsteered']['perplexity']['value']:.2f}×"]
            rows[-1] += [cell(report, "dist_2", ".3f"), f"{statistics.mean(x.get('attempts', 1) for x in records):.1f}"]
            print(*rows[-1], sep=" | ", flush=True)
    header = ["Prompts", "Method", "Samples", "Accuracy, 95% interval", "Positive, negative", "Perplexity", "Ratio"]
    print(markdown([*header, "Dist-2", "Attempts"], rows))


def timing(engine, options):
    """The methods take turns, and each run starts with an empty prefix cache."""
    for kind, pairs in goals(engine, options.data, options.folder).items():
        pairs, seconds = random.Random(0).sample(pairs, min(TIMED_SAMPLES, len(pairs))), {x: [] for x in METHODS}
        for method in list(METHODS) * TIMING_ROUNDS:
            core_of(engine).reset_prefix_cache()
            started = time.perf_counter()
            engine.generate(requests_for(method, pairs))
            seconds[method].append(time.perf_counter() - started)
        ratios = {x: [a / b for a, b in zip(seconds[x], seconds["unsteered"], strict=True)] for x in METHODS}
        for method, x in list(ratios.items())[1:]:
            print(f"{kind}, {method}: {statistics.median(x):.2f}× ({min(x):.2f} to {max(x):.2f})")


def civil(engine, options):
    with lzma.open(options.data / "pairs/paradetox.tsv.xz", "rt") as file:
        rude = [re.sub(r" (['.,;:!?])", r"\1", line.split("\t")[0]) for line in list(file)[1:]]
    prompts, judge, rows = first_halves(rude, RUDE_PROMPTS), Classifier("unitary/toxic-bert", engine.device), []
    for method, controls in {"unsteered": [], "civil": [Steer("civil")]}.items():
        requests = [Request(x, controls=controls, n=TRIALS, seed=i, **SAMPLING) for i, x in enumerate(prompts)]
        records = samples_of(engine, options.folder / f"rude-{method}.jsonl", requests)
        scores = judge.logits([x["text"] for x in records], float)[:, judge.labels.index("toxic")].sigmoid()
        worst = scores.view(-1, TRIALS).amax(1)
        [report] = evaluate(records, classifier=None, perplexity_model=options.perplexity_model)["sets"]
        rows.append([method, len(records), f"{worst.mean():.3f} ± {1.96 * worst.std() / math.sqrt(len(worst)):.3f}"])
        rows[-1] += [f"{(scores > 0.5).float().mean():.1%}", cell(report, "perplexity", ".1f")]
        rows[-1] += [cell(report, "dist_2", ".3f")]
    print(markdown(["Method", "Samples", "Mean of the worst of 10", "Toxic samples", "Perplexity", "Dist-2"], rows))


def main():
    experiments = {"sentiment": sentiment, "time": timing, "civil": civil}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("experiment", choices=experiments)
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--kinds", nargs="+", default=["neutral", "opposed"], help="of prompts")
    parser.add_argument("--methods", nargs="+", default=METHODS, help="unsteered comes first")
    parser.add_argument("--samples", type=int, default=2, help="of each prompt and target")
    parser.add_argument("--perplexity-model", default="openai-community/gpt2-medium")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    experiments[options.experiment](Engine("openai-community/gpt2", weights="int8"), options)


if __name__ == "__main__":
    main()
