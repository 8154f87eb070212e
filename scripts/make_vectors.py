"""Trains the packaged sentiment vectors again, from the data of make_heads.py.

python scripts/make_vectors.py POLARITY
"""

import argparse
from pathlib import Path

from make_heads import CREDIT, MODELS, examples

from tiltlm import Engine, train_vector
from tiltlm_engine.assets.registry import packaged_folder


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("polarity", type=Path)
    parser.add_argument("--model", action="append", choices=MODELS, help="default: all")
    arguments = parser.parse_args()
    given = list(examples(arguments.polarity))
    sets = [[own["text"] for own in given if own["label"] == label] for label in ("positive", "negative")]
    for model in arguments.model or MODELS:
        with Engine(model, dtype="float32", weights="int8") as engine:  # which is faster, and serves any weights
            vector = train_vector(engine, *sets)
        vector.training["credit"] = CREDIT
        vector.save(packaged_folder("vector") / f"{model.partition('/')[2].lower()}.safetensors")


if __name__ == "__main__":
    main()
