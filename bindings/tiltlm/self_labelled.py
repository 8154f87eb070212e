"""Training text for a head that needs no data: the model writes it, and a classifier labels it."""

import itertools
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from tiltlm.batch.tasks import row_seed
from tiltlm.engine import Engine, completed
from tiltlm.evaluation.classifier import Classifier
from tiltlm_engine.assets.heads.labelled import Example
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.requests.request import Request
from tiltlm_engine.requests.results import Completion

OPENINGS = (
    *("The", "A", "I", "We", "You", "He", "She", "They", "It", "This", "That", "There", "My", "Our", "Her", "His"),
    *("When", "After", "If", "In", "On", "Last", "Some", "People", "I think", "It was", "This is", "I felt"),
)


def write_samples(
    engine: Engine, prompts: Sequence[str], count: int, tokens: int, seed: int, advance: Callable[[int], object]
) -> list[str]:
    requests = (Request(x, add_bos=True, max_tokens=tokens) for x in itertools.islice(itertools.cycle(prompts), count))
    return [sample.prompt + sample.text for sample in sampled(engine, requests, seed, lambda: advance(1))]


def sampled(engine: Engine, requests: Iterable[Request], seed: int, advance: Callable[[], object]) -> list[Completion]:
    """In order, each under a seed of its own. A failure raises."""
    seeded, samples = (replace(request, seed=row_seed(seed, place)) for place, request in enumerate(requests)), {}
    for place, [sample] in completed(engine, seeded):
        if sample.error:
            raise sample.error
        samples[place] = sample
        advance()
    return [samples[place] for place in sorted(samples)]


def label_samples(classifier: Classifier, texts: Sequence[str], advance: Callable[[int], object]) -> list[Example]:
    labels = [classifier.labels[index] for index in classifier.logits(texts, advance).argmax(1).tolist()]
    counts = Counter(labels)
    rare = [label for label in classifier.labels if counts[label] < 2]
    if len(rare) > len(classifier.labels) - 2:
        common = counts.most_common(1)[0][0]
        raise TiltError(f"the classifier calls nearly every sample {common!r}; try more --samples, or other --prompts")
    if rare:
        logging.getLogger("tiltlm").warning("too few samples are %s, so the head lacks those labels", ", ".join(rare))
    return [(text, label) for text, label in zip(texts, labels, strict=True) if label not in rare]
