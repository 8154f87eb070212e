"""Retrains the packaged sentiment heads.

    python scripts/make_heads.py POLARITY

POLARITY is a folder with rt-polarity.pos and rt-polarity.neg (Pang and Lee, 2005) and the three *_labelled.txt files
of Kotzias et al. (2015), in UTF-8.
"""

import argparse
import json
import re
import tempfile
from pathlib import Path

from tiltlm.cli import app
from tiltlm_engine.assets.registry import packaged_folder

MODELS = ("openai-community/gpt2", "openai-community/gpt2-medium", "HuggingFaceTB/SmolLM2-135M-Instruct")
CREDIT = (
    "Trained on the sentence polarity data of Bo Pang and Lillian Lee (2005) and the Sentiment Labelled Sentences "
    "of Kotzias, Denil, de Freitas and Smyth (2015), both CC BY 4.0"
)


def detokenise(sentence):
    """Restores capitals and spacing to Pang and Lee's lower-case, tokenised sentences, as a model would write them."""
    sentence = re.sub(r'" (.*?) "', r'"\1"', sentence.strip())
    sentence = re.sub(r" ([.,;:!?)])", r"\1", sentence).replace("( ", "(")
    return re.sub(r"(^\W*|(?<!\.)[.!?] )[a-z]|\bi\b", lambda match: match[0].upper(), sentence)


def read_examples(folder):
    for label in ("negative", "positive"):
        with (folder / f"rt-polarity.{label[:3]}").open(encoding="utf-8") as lines:
            yield from ({"text": detokenise(line), "label": label} for line in lines)
    for name in ("amazon_cells", "imdb", "yelp"):
        with (folder / f"{name}_labelled.txt").open(encoding="utf-8") as lines:
            for text, label in (line.rsplit("\t", 1) for line in lines):
                yield {"text": text.strip(), "label": "positive" if int(label) else "negative"}


def parse_arguments(description):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("polarity", type=Path)
    parser.add_argument("--model", action="append", choices=MODELS, help="default: all")
    return parser.parse_args()


def train_packaged_heads(arguments):
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "polarity.jsonl")
        data.write_text("".join(json.dumps(example) + "\n" for example in read_examples(arguments.polarity)))
        for model in arguments.model or MODELS:
            output = packaged_folder("head") / f"{model.partition('/')[2].lower()}.safetensors"
            flags = ["--model", model, "--dtype", "float32", "--credit", CREDIT, "--output", str(output)]
            app(["head", "train", str(data), *flags], standalone_mode=False)


if __name__ == "__main__":
    train_packaged_heads(parse_arguments(__doc__))
