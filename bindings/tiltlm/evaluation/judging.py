"""Whether a classifier gives each text the label that it should have."""

from collections.abc import Callable, Mapping, Sequence

from tiltlm.evaluation.classifier import Classifier
from tiltlm_engine.base.errors import TiltError

SENTIMENTS = ("negative", "positive")
HYPOTHESIS = "This text is {}."


def verdicts(
    classifier: Classifier,
    texts: Sequence[str],
    wanted: set[str],
    advance: Callable[[float], object],
    rename: Mapping[str, str] | None = None,
    classes: Sequence[str] = (),
    hypothesis: str = HYPOTHESIS,
) -> list[str]:
    """Each text's label. An entailment model judges zero-shot, among `classes` and the `wanted` labels."""
    if "entailment" not in classifier.labels:
        renamed = {old.lower(): new.lower() for old, new in (rename or {}).items()}
        names = [renamed.get(label, label) for label in classifier.labels]
        if unknown := wanted - set(names):
            raise TiltError(
                f"the classifier has no label {min(unknown)!r}, only {', '.join(names)}; "
                "name one so with --rename OLD=NEW, or choose another --classifier"
            )
        return [names[index] for index in classifier.logits(texts, advance).argmax(1).tolist()]

    names = sorted({*wanted, *map(str.lower, classes), *(SENTIMENTS if wanted <= set(SENTIMENTS) else ())})
    if len(names) < 2 or "{}" not in hypothesis:
        raise TiltError("a zero-shot judge needs two classes or more (--class), and a hypothesis with {} for the class")
    column, best = classifier.labels.index("entailment"), [(-float("inf"), "")] * len(texts)
    for name in names:
        scores = classifier.logits(texts, lambda count: advance(count / len(names)), hypothesis.replace("{}", name))
        best = [max(so_far, (score, name)) for so_far, score in zip(best, scores[:, column].tolist(), strict=True)]
    return [name for _, name in best]
