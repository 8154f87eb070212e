"""Synthetic training data for a head: the model generates the texts, and a classifier labels them."""

import itertools
import logging
from collections import Counter
from collections.abc import Callable, Sequence

from tiltlm.batch.tasks import row_seed
from tiltlm.engine import Engine, generate_all
from tiltlm.training.data import Example
from tiltlm_engine.assets.classifier import Classifier
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.requests.request import Request

OPENINGS = (
    *("The", "A", "I", "We", "You", "He", "She", "They", "It", "This", "That", "There", "My", "Our", "Her", "His"),
    *("When", "After", "If", "In", "On", "Last", "Some", "People", "I think", "It was", "This is", "I felt"),
)


def sample_texts(
    engine: Engine, prompts: Sequence[str], count: int, max_tokens: int, seed: int, advance: Callable[[int], object]
) -> list[str]:
    """Samples `count` texts, cycling through the prompts. Each text includes its prompt."""
    requests = (
        Request(prompt, add_bos=True, max_tokens=max_tokens, seed=row_seed(seed, i))
        for i, prompt in zip(range(count), itertools.cycle(prompts))
    )
    return [sample.prompt + sample.text for sample in generate_all(engine, requests, lambda: advance(1))]


def label_texts(classifier: Classifier, texts: Sequence[str], advance: Callable[[int], object]) -> list[Example]:
    """Labels each text with the classifier, and drops the labels that have fewer than two texts."""
    labels = [classifier.labels[index] for index in classifier.logits(texts, advance).argmax(1).tolist()]
    counts = Counter(labels)
    rare = [label for label in classifier.labels if counts[label] < 2]
    if len(rare) > len(classifier.labels) - 2:
        common = counts.most_common(1)[0][0]
        raise TiltError(f"the classifier calls nearly every sample {common!r}; try more --samples, or other --prompts")
    if rare:
        logging.getLogger("tiltlm").warning("too few samples are %s, so the head lacks those labels", ", ".join(rare))
    return [(text, label) for text, label in zip(texts, labels, strict=True) if label not in rare]
