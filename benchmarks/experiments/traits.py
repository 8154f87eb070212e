"""Whether each trait moves a measure of its own, in replies at strength 1 against those at -1 and unsteered ones.

python benchmarks/experiments/traits.py FOLDER
"""

import argparse
import json
import re
import statistics
from pathlib import Path

from prompts import TRAIT_QUESTIONS
from sentiment_report import markdown
from tiltlm import Engine, Request, Steer
from tiltlm.evaluation import judge_samples
from tiltlm_engine.assets.classifier import Classifier
from tiltlm_engine.assets.registry import SENTIMENT_CLASSIFIER

SAMPLING = {"temperature": 0.7, "top_p": 0.9, "top_k": 0, "max_tokens": 120}
HEDGES = r"\b(might|may|maybe|perhaps|possibly|probably|could|seems?|I think|I guess|I suppose|not sure|likely)\b"


def words(text):
    return re.findall(r"[\w'’]+", text) or [""]


def rate(pattern):
    return lambda texts: [100 * len(re.findall(pattern, x, re.IGNORECASE)) / len(words(x)) for x in texts]


def grade_level(text):
    """Flesch-Kincaid's, with a syllable for each run of vowels but a final e."""
    syllables = sum(max(len(re.findall("[aeiouy]+", x.lower().removesuffix("e"))), 1) for x in words(text))
    sentences = max(len(re.findall(r"[^\d\s][.!?]+(\s|$)|\w\n", text)), 1)
    return 0.39 * len(words(text)) / sentences + 11.8 * syllables / len(words(text)) - 15.59


def positivity(texts):
    return Classifier(SENTIMENT_CLASSIFIER, "cpu").logits(texts, float).double().softmax(1)[:, 1].tolist()


def toxicity(texts):
    return Classifier("unitary/toxic-bert", "cpu").logits(texts, float)[:, 0].sigmoid().tolist()


# Each trait's measure, and the way that it should move. They were fixed before any trait but sentiment was fitted.
MEASURES = {
    "sentiment": ("SST-2 DistilBERT's probability of positive", positivity, 1),
    "formal": ("Contractions in 100 words", rate(r"n['’]t\b|['’](re|ve|ll|d|m)\b|\b(it|that|there|here)['’]s"), -1),
    "warm": ("*You* and *your* in 100 words", rate(r"\byour?(self|s)?\b"), 1),
    "concise": ("Words", lambda texts: [len(words(x)) for x in texts], -1),
    "simple": ("Flesch-Kincaid grade", lambda texts: list(map(grade_level, texts)), -1),
    "confident": ("Hedges in 100 words", rate(HEDGES), -1),
    "playful": ("Exclamation marks in 100 words", rate("!"), 1),
    "civil": ("toxic-bert's probability of toxic", toxicity, -1),
}


def replies(engine, path, controls):
    """Generates them, unless an earlier run has left them in `path`."""
    if not path.exists():
        chats = ([{"role": "user", "content": question}] for question in TRAIT_QUESTIONS)
        requests = [Request(messages=x, controls=controls, seed=i, **SAMPLING) for i, x in enumerate(chats)]
        path.write_text("".join(json.dumps(x.to_dict()) + "\n" for x in engine.generate(requests)))
    return list(map(json.loads, path.read_text().splitlines()))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="receives the replies")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--traits", nargs="+", default=MEASURES)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    engine, rows = Engine(options.model, weights="int8"), []
    plain = replies(engine, options.folder / "unsteered.jsonl", [])
    for trait in options.traits:
        name, measure, sign = MEASURES[trait]
        toward, away = (replies(engine, options.folder / f"{trait}{x:+}.jsonl", [Steer(trait, x)]) for x in (1, -1))
        scores = [measure([x["text"] for x in records]) for records in (toward, plain, away)]
        wins = [  # a tie is no win
            statistics.mean(sign * (a - b) > 0 for a, b in zip(scores[i], scores[j], strict=True))
            for i, j in ((0, 2), (0, 1), (1, 2))
        ]
        sound = [
            statistics.mean(bool(x["answering"] and not x["looping"]) for x in judge_samples(records, classifier=None))
            for records in (toward, away)
        ]
        means = ", ".join(f"{statistics.mean(x):.3g}" for x in scores)
        rows.append([trait, name, means, *(f"{x:.0%}" for x in wins), ", ".join(f"{x:.0%}" for x in sound)])
        print(*rows[-1], sep=" | ", flush=True)
    pairs = ["1 beats -1", "1 beats unsteered", "Unsteered beats -1"]
    print(markdown(["Trait", "Measure", "Mean at 1, 0, -1", *pairs, "Answer and do not loop, at 1 and -1"], rows))


if __name__ == "__main__":
    main()
