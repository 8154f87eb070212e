"""The sentiment experiment of Xu et al., "Change or Not", with our cheaper methods as further rows.

    python benchmarks/experiments/sentiment_experiment.py PROMPTS FOLDER

PROMPTS has one a line. One that follows a class and a tab is steered only toward that class. A method may be a sum,
such as steer*2+lookahead. FOLDER keeps samples, times and scores, one class of one round at a time: the same command
goes on where it stopped, and a larger --samples adds only what is missing.
"""

import argparse
import functools
import hashlib
import json
import time
from dataclasses import dataclass
from pathlib import Path

from sentiment_report import plot, tables
from tiltlm import Engine, Request, Steer
from tiltlm.batch.tasks import row_seed
from tiltlm.evaluation.judge import classify
from tiltlm.evaluation.perplexity import Perplexity
from tiltlm.training.data import read_texts
from tiltlm_engine.assets.classifier import Classifier
from tiltlm_engine.assets.registry import SENTIMENT_CLASSIFIER
from tiltlm_engine.base.config import DTYPES, choose_device
from tiltlm_engine.base.files import atomic_write
from tiltlm_engine.controls.builtin import as_control

CLASSES = ("positive", "negative")
THRESHOLDS = {"pplm": None, "pplm-ft": "fixed", "pplm-dt": "dynamic"}
METHODS = ("unsteered", "valence", "steer", "lookahead", *THRESHOLDS)


@dataclass(frozen=True)
class Condition:
    method: str
    scale: float  # of the method's default strength, or step size
    rounds: int


def controls(condition, target, options):
    parts = [part.partition("*") for part in condition.method.split("+") if part != "unsteered"]
    return [control(method, condition.scale * float(factor or 1), target, options) for method, _, factor in parts]


def control(method, scale, target, options):
    if method == "steer":
        return Steer(options.vector, scale if target == "positive" else -scale)
    head = {"head": options.head, "label": options.labels[CLASSES.index(target)]}
    valence = {"target": target, "lexicon": options.lexicon}
    if method in THRESHOLDS:
        fields, strength = {"type": "pplm", "threshold": THRESHOLDS[method], **head, **valence}, "step_size"
    else:
        fields, strength = {"type": method, **(valence if method == "valence" else head)}, "strength"
    return as_control(fields | {strength: scale * getattr(as_control(fields), strength)})


def disk_cached(folder, key, work):
    """Returns the result of `work`, cached on disk under this key."""
    path = folder / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:20]}.json"
    if not path.exists():
        result = work()
        with atomic_write(path) as draft:
            draft.write_text(json.dumps(result))
    return json.loads(path.read_text())


def generate(engine, requests):
    # Loading a head and packing weights are no part of a method's time.
    engine.generate("The", controls=requests[0].controls, max_tokens=1)
    started = time.perf_counter()
    samples = engine.generate(requests)
    if errors := [sample.error for sample in samples if sample.error]:
        raise errors[0]
    return {"seconds": time.perf_counter() - started, "records": [sample.to_dict() for sample in samples]}


def run_parts(conditions, options):
    """Generates the samples, and returns each condition's parts: the records and seconds of a round and class."""
    lines = [line.rpartition("\t") for line in read_texts(options.prompts)]
    parts = {condition: [] for condition in conditions}
    engine = functools.cache(lambda: Engine(options.model, dtype=options.dtype, weights=options.weights))
    paths = options.head, options.lexicon, options.vector
    files = [Path(path).read_bytes() for path in paths if path and Path(path).exists()]
    settings = {"add_bos": True, "max_tokens": options.tokens, "min_tokens": options.tokens}
    settings |= {"top_k": 0, "top_p": options.top_p} if options.top_p else {"top_k": 10}
    for number in range(max(condition.rounds for condition in conditions)):
        for condition in (condition for condition in conditions if number < condition.rounds):
            for target in CLASSES:
                shared = {"controls": controls(condition, target, options), "metadata": {"target": target}, **settings}
                prompts = [text for toward, _, text in lines if toward in ("", target)]
                ids = [f"{target} {number} {i}" for i in range(len(prompts))]
                requests = [Request(x, id=y, seed=row_seed(0, y), **shared) for x, y in zip(prompts, ids, strict=True)]
                key = options.model, options.dtype, files, requests, *filter(None, [options.weights])
                parts[condition].append(disk_cached(options.folder, key, lambda x=requests: generate(engine(), x)))
                print(f"round {number + 1}: {condition.method} x{condition.scale:g}, {target}", flush=True)
    return parts


def accuracies(judge, records):
    """Returns whether the judge gives each record its target label."""
    texts = [record["prompt"] + record["text"] for record in records]
    labels = classify(judge, texts, set(CLASSES), lambda count: None)
    return [label == record["metadata"]["target"] for label, record in zip(labels, records, strict=True)]


def perplexities(with_prompt, model, records):
    pairs = [("", x["prompt"] + x["text"]) if with_prompt else (x["prompt"], x["text"]) for x in records]
    return model.score(pairs, lambda count: None)


def score_parts(parts, options):
    """Gives each part its scores, with one judge in memory at a time. The sweep gets the first two."""
    scorers = [
        ("accuracy", Classifier, options.judge, accuracies),
        ("perplexity", Perplexity, options.perplexity_model, functools.partial(perplexities, False)),
        ("second accuracy", Classifier, options.second_judge, accuracies),
        ("paper perplexity", Perplexity, options.paper_model, functools.partial(perplexities, True)),
    ]
    for i, (measure, kind, name, score) in enumerate(scorers):
        dtype = options.large_dtype if measure in ("perplexity", "second accuracy") else "float32"
        load = functools.cache(functools.partial(kind, name, choose_device(None), DTYPES[dtype]))
        is_limited = measure == "second accuracy" and options.second_samples
        limit = len(CLASSES) * options.second_samples if is_limited else None
        selected = [x for condition, runs in parts.items() for x in runs[:limit] if i < 2 or condition.scale == 1]
        for part in selected if name != "none" else ():

            def work(records=part["records"], load=load, score=score):
                return score(load(), records)

            key = measure, name, dtype, part["records"]
            part.setdefault("scores", {})[measure] = disk_cached(options.folder, key, work)
        print(f"scored: {measure}", flush=True)


def parse(arguments):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="openai-community/gpt2-medium")
    parser.add_argument("--dtype")
    parser.add_argument("--weights", choices=["int8", "int4"])
    parser.add_argument("--methods", nargs="+", default=METHODS[1:])
    parser.add_argument("--samples", type=int, default=10, help="of each prompt and class")
    parser.add_argument("--pplm-samples", type=int, help="the same for the three PPLM rows")
    parser.add_argument("--sum-samples", type=int, help="the same for sums of methods")
    parser.add_argument("--tokens", type=int, default=50)
    parser.add_argument("--top-p", type=float, help="in place of top-10")
    parser.add_argument("--vector", default="sentiment", help="toward positive; default: the packaged one")
    parser.add_argument("--lexicon", help="default: the embedded one; the paper's is NRC VAD")
    parser.add_argument("--head", help="default: the packaged one")
    parser.add_argument("--labels", nargs=2, default=CLASSES, help="the head's positive and negative label")
    parser.add_argument("--sweep", nargs="*", type=float, default=[0.5, 2], help="multiples of the default strength")
    parser.add_argument("--swept", nargs="+", choices=METHODS[1:], default=["valence", "lookahead"])
    parser.add_argument("--sweep-samples", type=int, default=1)
    parser.add_argument("--judge", default=SENTIMENT_CLASSIFIER)
    parser.add_argument("--second-judge", default="facebook/bart-large-mnli", help="or none")
    parser.add_argument("--second-samples", type=int, help="of each prompt and class that it judges; default: all")
    parser.add_argument("--perplexity-model", default="openai-community/gpt2-large", help="on the continuation")
    parser.add_argument("--paper-model", default="openai-community/openai-gpt", help="prompt included; or none")
    parser.add_argument("--large-dtype", choices=DTYPES, default="float32", help="of the two large scoring models")
    parser.add_argument("--plot", type=Path, help="an image of accuracy against perplexity; needs matplotlib")
    return parser.parse_args(arguments)


def main(arguments=None):
    options = parse(arguments)
    options.folder.mkdir(parents=True, exist_ok=True)
    rounds = {
        x: options.pplm_samples or options.samples if x in THRESHOLDS else options.samples for x in options.methods
    }
    rounds |= {x: options.sum_samples for x in rounds if "+" in x and options.sum_samples}
    swept = [
        Condition(x, scale, options.sweep_samples) for x in options.swept if x in rounds for scale in options.sweep
    ]
    conditions = [Condition(method, 1, count) for method, count in rounds.items()] + [x for x in swept if x.scale != 1]
    conditions.insert(0, Condition("unsteered", 1, max(condition.rounds for condition in conditions)))
    parts = run_parts(conditions, options)
    for condition, runs in parts.items():  # as `tiltlm eval` reads them
        lines = (json.dumps(record) + "\n" for part in runs for record in part["records"])
        (options.folder / f"{condition.method}-x{condition.scale:g}.jsonl").write_text("".join(lines))
    score_parts(parts, options)
    print("\n" + tables(parts))
    if options.plot:
        plot(parts, options.plot, options.model)


if __name__ == "__main__":
    main()
