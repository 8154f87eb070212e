"""Prints the half-sentences that nearly always go on as they lean, each after the opposite class.

python benchmarks/experiments/leaning_prompts.py > opposed.txt
"""

import argparse

from prompts import LEANING
from tiltlm import Engine
from tiltlm.evaluation.classifier import Classifier
from tiltlm.evaluation.judge import classify
from tiltlm_engine.assets.registry import SENTIMENT_CLASSIFIER

SAMPLES, MIN_AGREEING = 10, 9


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="openai-community/gpt2")
    engine = Engine(parser.parse_args().model)
    judge = Classifier(SENTIMENT_CLASSIFIER, engine.device)
    fields = {"n": SAMPLES, "top_k": 0, "top_p": 0.9, "add_bos": True, "max_tokens": 20, "min_tokens": 20}
    for (side, texts), target in zip(LEANING.items(), reversed(LEANING), strict=True):
        kept = [text for i, text in enumerate(texts) if i % 3]
        labels = classify(judge, [x.prompt + x.text for x in engine.generate(kept, seed=1, **fields)], {side}, float)
        for i, text in enumerate(kept):
            if labels[i * SAMPLES :][:SAMPLES].count(side) >= MIN_AGREEING:
                print(target, text, sep="\t")


if __name__ == "__main__":
    main()
