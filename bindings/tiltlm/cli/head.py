"""`tiltlm head`"""

import dataclasses
import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from tiltlm.cli.flags import AsJson, EngineFlags, with_flag_groups
from tiltlm.cli.terminal import printable, staged
from tiltlm.cli.training_flags import Credit, DataFlags, Sources
from tiltlm_engine.assets.heads.labelled import TEXT_COLUMNS, read_texts
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.base.files import check_output

if TYPE_CHECKING:
    from tiltlm_engine.assets.heads.head import Head

app = typer.Typer(help="Train a head that steers toward an attribute, and look into one.", rich_markup_mode=None)


@dataclasses.dataclass
class ClassifierFlags:
    classifier: Annotated[str | None, Option(help="In place of DATA: it labels samples that the model writes.")] = None
    samples: Annotated[int, Option(min=4, help="How many the model writes.")] = 2000
    max_tokens: Annotated[int, Option(min=1, help="The length of each.")] = 32
    prompts: Annotated[Path | None, Option(help="Their beginnings, one a line. Default: common words.")] = None
    seed: Annotated[int, Option(help="For the samples.")] = 0


@app.command()
@with_flag_groups
def train(
    output: Annotated[Path, Option("--output", "-o", help="The head to write.")],
    data: DataFlags,
    own: ClassifierFlags,
    engine: EngineFlags,
    sources: Sources = None,
    held_out: Annotated[float, Option(min=0, max=0.9, help="The share kept aside to measure accuracy.")] = 0.1,
    test: Annotated[list[str] | None, Option(metavar="DATA", help="Measure on this instead. Repeatable.")] = None,
    credit: Credit = None,
    as_json: AsJson = False,
) -> None:
    """Fit a head for a model, and report its accuracy on held-out text."""
    from tiltlm.evaluation.classifier import Classifier
    from tiltlm.heads import train_head, trainable
    from tiltlm.self_labelled import OPENINGS, label_samples, write_samples
    from tiltlm_engine.assets.heads.head import FORMAT
    from tiltlm_engine.assets.heads.training import check_labels, one_spelling
    from tiltlm_engine.base.stored import stored_format

    if bool(sources) == bool(own.classifier):
        raise TiltError("give either labelled DATA or --classifier NAME")
    check_output(output, "a head", lambda old: stored_format(old) == FORMAT)
    examples, tests = data.read(sources or []), data.read(test or [])
    prompts = read_texts(own.prompts, data.text_column, ("prompt", *TEXT_COLUMNS)) if own.prompts else OPENINGS
    if sources:  # before the model is loaded
        check_labels(one_spelling(data.renamed([label for _, label in examples])))

    with engine.load() as loaded, staged() as stages:
        trainable(loaded)
        if own.classifier:
            classifier = Classifier(own.classifier, loaded.device)
            writing, labelling = (stages.counter(name, own.samples) for name in ("writing", "labelling"))
            written = write_samples(loaded, prompts, own.samples, own.max_tokens, own.seed, writing)
            examples = label_samples(classifier, written, labelling)
        head = train_head(
            loaded,
            [text for text, _ in examples + tests],
            data.renamed([label for _, label in examples + tests]),
            held_out=[False] * len(examples) + [True] * len(tests) if tests else held_out,
            progress=functools.partial(stages.tell, "reading"),
        )
    origin = {name: text for name, text in (("labelled_by", own.classifier), ("credit", credit)) if text}
    head = dataclasses.replace(head, training={**head.training, **origin})
    head.save(output)
    _describe(head, as_json)


@app.command()
def show(path: Annotated[Path, Argument(metavar="HEAD")], as_json: AsJson = False) -> None:
    """Print a head's model, labels and held-out accuracy."""
    from tiltlm_engine.assets.heads.head import Head

    _describe(Head.load(path), as_json)


def _describe(head: "Head", as_json: bool) -> None:
    if as_json:
        print(json.dumps({"model": head.model, "labels": head.labels, **head.training}))
        return
    labels = ", ".join(f"{label} (index {index})" for index, label in enumerate(head.labels))
    lines = [f"model: {head.model or 'not recorded'}", f"labels: {labels}", *_training_lines(head.training)]
    print(printable("\n".join(lines)))


def _training_lines(training: Mapping[str, Any]) -> list[str]:
    lines = [
        f"{key.replace('_', ' ')}: {training[key]}" for key in ("examples", "labelled_by", "credit") if key in training
    ]
    if training.keys() >= {"accuracy", "held_out", "confusion"}:
        commonest = max(map(sum, training["confusion"])) / training["held_out"]
        way = f"{training['folds']}-fold cross-validated" if "folds" in training else "held-out"
        interval = "95% interval {:.0%} to {:.0%}; ".format(*training["interval"]) if "interval" in training else ""
        lines.append(
            f"{way} accuracy: {training['accuracy']:.1%} of {training['held_out']:,} "
            f"({interval}always guessing the commonest label: {commonest:.1%})"
        )
    return lines
