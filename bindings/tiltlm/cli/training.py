"""`tiltlm head` and `tiltlm vector`, which both train on labelled texts."""

import dataclasses
import functools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

import tiltlm
from tiltlm.cli.flags import AsJson, EngineFlags, prompt_field, renamings, with_flag_groups
from tiltlm.cli.terminal import printable, show_sample, staged
from tiltlm.training.labelled import TEXT_COLUMNS, plain_label, read_labelled, read_texts
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.base.files import check_output

head_app = Typer(help="Train a head that steers toward an attribute, and look into one.", rich_markup_mode=None)
vector_app = Typer(help="Train a steering vector, look into one, and convert it.", rich_markup_mode=None)
Sources = Annotated[
    list[str] | None,
    Argument(metavar="DATA...", help="A table of texts and labels; or LABEL=FILE, with texts of one label."),
]
Credit = Annotated[str | None, Option(help="The data's source and terms, to record in the file.")]
Output = Annotated[Path, Option("--output", "-o", help="The vector to write: .safetensors, or .gguf for llama.cpp.")]
VectorFile = Annotated[Path, Argument(metavar="VECTOR")]
SAMPLE_PROMPTS, SAMPLE_QUESTIONS = ("The lake", "Last year we"), ("Tell me about your town.", "What is a good hobby?")


@dataclasses.dataclass
class DataFlags:
    text_column: Annotated[str | None, Option(help="The text's column, by name or number. Default: text.")] = None
    label_column: Annotated[str | None, Option(help="The label's column. Default: label.")] = None
    rename: Annotated[list[str] | None, Option(metavar="OLD=NEW", help="Rename or merge labels. Repeatable.")] = None

    def read(self, sources: list[str], pair: Sequence[str] = ()) -> list[tuple[str, str]]:
        """`pair` names the two columns of a table of pairs."""
        examples, renames = [], renamings(self.rename)
        for source in sources:
            label, _, path = source.partition("=")
            if label and path and not Path(source).exists():
                examples += [(text, plain_label(label)) for text in read_texts(Path(path), self.text_column)]
            else:
                examples += read_labelled(Path(source), self.text_column, self.label_column, pair, renames)
        return examples

    def renamed(self, labels: list[str]) -> list[str]:
        names = {plain_label(old): new for old, new in renamings(self.rename).items()}
        present = {label.lower() for label in labels}
        if absent := names.keys() - present:
            raise TiltError(f"--rename names {min(absent)!r}, but the labels are {sorted(present)[:20]}")
        return [names.get(label.lower(), label) for label in labels]


@dataclasses.dataclass
class ClassifierFlags:
    classifier: Annotated[str | None, Option(help="In place of DATA: it labels samples that the model writes.")] = None
    samples: Annotated[int, Option(min=4, help="How many the model writes.")] = 2000
    max_tokens: Annotated[int, Option(min=1, help="The length of each.")] = 32
    prompts: Annotated[Path | None, Option(help="Their beginnings, one a line. Default: common words.")] = None
    seed: Annotated[int, Option(help="For the samples.")] = 0


@head_app.command("train")
@with_flag_groups
def head_train(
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
    from tiltlm.training.head_fit import check_labels, one_spelling
    from tiltlm.training.heads import train_head, trainable
    from tiltlm.training.self_labelled import OPENINGS, label_samples, write_samples
    from tiltlm_engine.assets.heads.head import FORMAT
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
    _describe_head(head, as_json)


@head_app.command("show")
def head_show(path: Annotated[Path, Argument(metavar="HEAD")], as_json: AsJson = False) -> None:
    """Print a head's model, labels and held-out accuracy."""
    _describe_head(tiltlm.Head.load(path), as_json)


def _describe_head(head: "tiltlm.Head", as_json: bool) -> None:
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


@dataclasses.dataclass
class SideFlags:
    toward: Annotated[str, Option(metavar="LABEL", help="The label or column of pairs to steer toward.")] = "toward"
    away: Annotated[str | None, Option(metavar="LABEL", help="The one to steer from. Default: all others.")] = None
    toward_prompt: Annotated[str | None, Option(help="In place of DATA: an instruction to a chat model.")] = None
    away_prompt: Annotated[str | None, Option(help="The opposite instruction.")] = None

    def sets(self, texts: list[str], labels: list[str]) -> tuple[list[str], list[str]]:
        given, toward = [plain_label(label).casefold() for label in labels], plain_label(self.toward).casefold()
        away = set(given) - {toward} if self.away is None else {plain_label(self.away).casefold()}
        if absent := {toward, *away} - set(given):
            found = sorted(set(labels))[:20]
            raise TiltError(f"no text has the label {min(absent)!r}; choose with --toward and --away among {found}")
        if not away or toward in away:
            raise TiltError(f"it also needs texts to steer away from, with a label other than {self.toward!r}")
        pairs = list(zip(texts, given, strict=True))
        return [text for text, label in pairs if label == toward], [text for text, label in pairs if label in away]


@vector_app.command("train")
@with_flag_groups
def vector_train(
    output: Output,
    sides: SideFlags,
    data: DataFlags,
    engine: EngineFlags,
    sources: Sources = None,
    steps: Annotated[int | None, Option(min=1, help="Of 16 texts each. Default: 20 to 100, by the data.")] = None,
    seed: Annotated[int, Option(min=0, help="For the order of the texts, and the samples.")] = 0,
    credit: Credit = None,
    as_json: AsJson = False,
) -> None:
    """Fit a vector to toward=FILE away=FILE, to labelled texts, to pairs or to two instructions, and show it."""
    from tiltlm_engine.assets.vectors.vector import is_vector

    instructions = {"toward_prompt": sides.toward_prompt, "away_prompt": sides.away_prompt}
    if list(instructions.values()).count(None) != (2 if sources else 0):
        raise TiltError("give either DATA, such as toward=A.txt away=B.txt, or --toward-prompt and --away-prompt")
    check_output(output, "a vector", is_vector)
    examples = data.read(sources or [], (sides.toward, sides.away or "away"))
    sets = sides.sets([x for x, _ in examples], data.renamed([x for _, x in examples])) if sources else (None, None)
    with engine.load() as loaded:
        with staged() as stages:
            vector = tiltlm.train_vector(loaded, *sets, **instructions, steps=steps, seed=seed, progress=stages.tell)
        vector.training |= {"credit": credit} if credit else {}
        vector.save(output)
        _describe_vector(vector, as_json)
        if not as_json:
            _show_samples(loaded, vector, seed)


@vector_app.command("show")
def vector_show(path: VectorFile, as_json: AsJson = False) -> None:
    """Print a vector's model, layers and training report."""
    _describe_vector(tiltlm.Vector.load(path), as_json)


@vector_app.command("convert")
def vector_convert(path: VectorFile, output: Output) -> None:
    """Write a vector as GGUF or as safetensors, by the output's name."""
    from tiltlm_engine.assets.vectors.vector import Vector, is_vector

    vector = Vector.load(path)
    check_output(output, "a vector", is_vector)
    vector.save(output)


def _describe_vector(vector: "tiltlm.Vector", as_json: bool) -> None:
    facts = {"model": vector.model, "width": vector.width, "layers": vector.layers, **vector.training}
    if as_json:
        print(json.dumps(facts))
        return
    for name, fact in (facts | {"model": vector.model or "not recorded"}).items():
        print(printable(f"{name.replace('_', ' ')}: {', '.join(map(str, fact)) if isinstance(fact, list) else fact}"))


def _show_samples(engine: "tiltlm.Engine", vector: "tiltlm.Vector", seed: int) -> None:
    from tiltlm_engine.requests.chat import has_chat

    chat = has_chat(engine.tokenizer)
    sides = {"unsteered    ": [], "strength 1   ": [tiltlm.Steer(vector)], "strength -1  ": [tiltlm.Steer(vector, -1)]}
    for text in SAMPLE_QUESTIONS if chat else SAMPLE_PROMPTS:
        requests = [tiltlm.Request(**prompt_field(text, chat), controls=own, seed=seed) for own in sides.values()]
        print(f"\n{text}" if chat else "")
        for label, sample in zip(sides, engine.generate(requests), strict=True):
            show_sample(label, "" if chat else text, [(sample.text, False)])
