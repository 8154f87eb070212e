"""Retrains the packaged sentiment vectors, from the data of make_heads.py.

python scripts/make_vectors.py POLARITY
"""

from make_heads import CREDIT, MODELS, parse_arguments, read_examples

from tiltlm import Engine, train_vector
from tiltlm_engine.assets.registry import packaged_folder


def train_packaged_vectors(arguments):
    examples = list(read_examples(arguments.polarity))
    sets = [[row["text"] for row in examples if row["label"] == label] for label in ("positive", "negative")]
    for model in arguments.model or MODELS:
        with Engine(model, dtype="float32", weights="int8") as engine:  # faster, and the vector suits any weights
            vector = train_vector(engine, *sets)
        vector.training["credit"] = CREDIT
        vector.save(packaged_folder("vector") / f"{model.partition('/')[2].lower()}.safetensors")


if __name__ == "__main__":
    train_packaged_vectors(parse_arguments(__doc__))
