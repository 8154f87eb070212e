"""Trains a probe on ParaDetox's pairs, and scores it on sentences that neither training nor its report has seen.

python benchmarks/experiments/rudeness_probe.py paradetox.tsv.xz
"""

import argparse
import random
import re
from pathlib import Path

import numpy as np
from scipy.stats import mannwhitneyu

from tiltlm import Engine, train_vector
from tiltlm.training.data import read_labelled

COLUMNS = "toxic", "neutral1"


def bare(text):
    """The rude sentences are in lower case with spaces around punctuation, and many rewrites are not."""
    return " ".join(re.findall(r"\w+", text.lower()))


def distinct_pairs(path):
    """Returns the pairs in a random order, less those that share a sentence with an earlier one."""
    texts, pairs, seen = [text for text, _ in read_labelled(path, pair=COLUMNS)], [], set()
    for pair in zip(texts[::2], texts[1::2], strict=True):
        if len(words := set(map(bare, pair)) - {""}) == 2 and not words & seen:
            pairs.append(pair)
            seen |= words
    return random.Random(0).sample(pairs, len(pairs))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--method", default="mean")
    parser.add_argument("--pairs", type=int, default=400, help="to train on, and as many to test on")
    args = parser.parse_args()
    engine, pairs = Engine(args.model), distinct_pairs(args.data)
    for name, spell in (("as written", str), ("without case or punctuation", bare)):
        rude, polite = ([spell(pair[side]) for pair in pairs[: 2 * args.pairs]] for side in (0, 1))
        vector = train_vector(engine, rude[: args.pairs], polite[: args.pairs], method=args.method)
        layer, threshold = (vector.training["probe"][key] for key in ("layer", "above"))
        unit = vector.directions[layer] / vector.directions[layer].norm()
        above, below = (
            np.array([float(x[0] @ unit) for x in engine.hidden_states(side[args.pairs :], [layer], "mean")])
            for side in (rude, polite)
        )
        auc = mannwhitneyu(above, below).statistic / (len(above) * len(below))
        accuracy = ((above > threshold).mean() + (below <= threshold).mean()) / 2
        report = vector.training["separation"][layer]
        print(f"{name}: block {layer}, AUC {auc:.3f}, accuracy {accuracy:.1%}; the report had {report}", flush=True)


if __name__ == "__main__":
    main()
