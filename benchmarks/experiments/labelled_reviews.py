"""Runs the manual's command that turns 20 products into 200 verified reviews, and has a second judge check the labels.

    python benchmarks/experiments/labelled_reviews.py examples/inventory.csv FOLDER

The second judge takes no part in the command. FOLDER keeps the job, so the same command resumes it. Other flags go
to `tiltlm batch`, such as `--limit 2`.
"""

import argparse
import itertools
import json
import shlex
import statistics
import subprocess
import sys
import time
from pathlib import Path

from tiltlm.evaluation.diversity import is_looping
from tiltlm.evaluation.judge import classify
from tiltlm_engine.assets.classifier import Classifier
from tiltlm_engine.assets.registry import SENTIMENT_CLASSIFIER
from tiltlm_engine.base.config import choose_device

LABELS = ("positive", "negative")
TEMPLATE = "You bought the {name}, a {kind}. Write your review of it, in two sentences."
SETTINGS = ["--sentiment", "positive", "--sentiment", "negative", "-n", "5", "--max-tokens", "160", "--seed", "0"]
SETTINGS += ["--verify", SENTIMENT_CLASSIFIER, "--min-score", "0.99", "--attempts", "8", "--unique"]


def bigrams(text):
    return list(itertools.pairwise(text.split()))


def closest_similarity(texts):
    """The highest Jaccard index of any two texts' pairs of words, by a search that shares no code with --unique."""
    sets = [set(bigrams(text.lower())) for text in texts]
    return max((len(x & y) / max(len(x | y), 1) for x, y in itertools.combinations(sets, 2)), default=0)


def table_row(name, records):
    texts = [x["text"] for x in records]
    pairs = [pair for text in texts for pair in bigrams(text)]
    cells = [name, len(records), len({text.strip().lower() for text in texts}), f"{closest_similarity(texts):.2f}"]
    cells += [f"{statistics.fmean(bool(x[key]) for x in records):.1%}" for key in ("verified", "agrees", "loops")]
    cells += [f"{statistics.fmean(x['attempts'] for x in records):.2f}", f"{len(set(pairs)) / len(pairs):.2f}"]
    return f"| {' | '.join(map(str, cells))} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("products", help="a table with the columns name and kind")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--weights", default="int8")
    parser.add_argument("--second-judge", default="facebook/bart-large-mnli")
    options, more = parser.parse_known_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    table = options.folder / "reviews.csv"
    command = ["batch", options.products, "--model", options.model, "--weights", options.weights, "--chat"]
    command += ["--template", TEMPLATE, *SETTINGS, "--table", str(table), *more]
    print("tiltlm", shlex.join(command), flush=True)
    started = time.perf_counter()
    subprocess.run([sys.executable, "-m", "tiltlm", *command], check=True)
    print(f"The command took {time.perf_counter() - started:.0f} s.\n")

    records = [json.loads(line) for line in Path(f"{table}.jsonl").read_text().splitlines()]
    judge = Classifier(options.second_judge, choose_device(None))
    verdicts = classify(judge, [x["text"] for x in records], set(LABELS), lambda count: None)
    for record, verdict in zip(records, verdicts, strict=True):
        record["label"] = record["id"].rpartition(":")[2]
        record |= {"agrees": verdict == record["label"], "loops": is_looping(record["token_ids"])}
    print("| Label | Reviews | Distinct | Closest pair | Verified | Second judge agrees | Loops | Attempts | Dist-2 |")
    print("|---" * 9 + "|")
    for label in LABELS:
        print(table_row(label, [x for x in records if x["label"] == label]))
    print(table_row("both", records))
    for heading, shown in [("Disputed", [x for x in records if not x["agrees"]]), ("Every tenth", records[::10])]:
        print(f"\n{heading}:", *(f"{x['label']}: {x['text']!r}" for x in shown), sep="\n")


if __name__ == "__main__":
    main()
