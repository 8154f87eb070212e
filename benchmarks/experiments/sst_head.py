"""How often a head gives SST-5's sentences that are not neutral the right polarity.

    tiltlm head train sst_train.txt -o sst.safetensors --model openai-community/gpt2-medium --test sst_dev.txt
    python benchmarks/experiments/sst_head.py sst.safetensors sst_dev.txt

The labels run from 1, very negative, to 5.
"""

import sys
from pathlib import Path

import torch

from tiltlm import Engine, Head
from tiltlm.engine import core_of
from tiltlm.training.data import read_labelled
from tiltlm.training.frozen_model import frozen_model
from tiltlm.training.heads import mean_hidden_states, tokenise


def main(head_file, sentences):
    head = Head.load(head_file)
    assert head.labels == tuple("12345"), head.labels
    texts, labels = zip(*((text, label) for text, label in read_labelled(Path(sentences)) if label != "3"), strict=True)
    engine, positive = Engine(head.model, dtype="float32"), torch.tensor([label > "3" for label in labels])
    ids = tokenise(texts, core_of(engine).vocabulary, core_of(engine).positions)
    features = mean_hidden_states(frozen_model(engine), ids, lambda tokens: None)
    probs = (features @ head.weight.T + head.bias).softmax(1)
    by_side = (probs[:, 3:].sum(1) > probs[:, :2].sum(1)) == positive
    by_class = torch.where(positive, probs.argmax(1) > 2, probs.argmax(1) < 2)
    print(f"{len(texts)} sentences. The likelier side is right on {by_side.float().mean():.1%}.")
    print(f"The likeliest class, with neutral as a miss, is right on {by_class.float().mean():.1%}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
