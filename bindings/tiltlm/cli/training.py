"""The `tiltlm head` and `tiltlm vector` commands: train, show and convert classifier heads and steering vectors."""

import dataclasses
import functools
import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option, Typer

import tiltlm
from tiltlm.cli.flags import AsJson, EngineFlags, parse_renames, prompt_field, with_flag_groups
from tiltlm.cli.terminal import print_sample, printable, show_stages
from tiltlm.training.data import TEXT_COLUMNS, normalise_label, read_labelled, read_reply_pairs, read_texts
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.base.files import check_output

head_app = Typer(help="Train a head that steers toward an attribute, and look into one.", rich_markup_mode=None)
vector_app = Typer(help="List the traits, and train, look into or convert a vector.", rich_markup_mode=None)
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

    def read_examples(self, sources: list[str], pair: Sequence[str] = ()) -> list[tuple[str, str]]:
        """Returns (text, label) examples from tables and LABEL=FILE entries."""
        # `pair` has two labels. A table may have a column named for each, with two contrasting texts in every row.
        examples, renames = [], parse_renames(self.rename)
        for source in sources:
            label, _, path = source.partition("=")
            if label and path and not Path(source).exists():
                examples += [(text, normalise_label(label)) for text in read_texts(Path(path), self.text_column)]
            else:
                examples += read_labelled(Path(source), self.text_column, self.label_column, pair, renames)
        return examples

    def rename_labels(self, labels: list[str]) -> list[str]:
        names = {normalise_label(old): new for old, new in parse_renames(self.rename).items()}
        present = {label.lower() for label in labels}
        if missing := names.keys() - present:
            raise TiltError(f"--rename names {min(missing)!r}, but the labels are {sorted(present)[:20]}")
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
    synth: ClassifierFlags,
    engine: EngineFlags,
    sources: Sources = None,
    held_out: Annotated[float, Option(min=0, max=0.9, help="The share kept aside to measure accuracy.")] = 0.1,
    test: Annotated[list[str] | None, Option(metavar="DATA", help="Measure on this instead. Repeatable.")] = None,
    credit: Credit = None,
    as_json: AsJson = False,
) -> None:
    """Fit a head for a model, and report its accuracy on held-out text."""
    from tiltlm.training.heads import check_labels, train_head, unify_label_case
    from tiltlm.training.synthetic_data import OPENINGS, label_texts, sample_texts
    from tiltlm_engine.assets.classifier import Classifier
    from tiltlm_engine.assets.heads import FORMAT
    from tiltlm_engine.base.asset_file import read_format

    if bool(sources) == bool(synth.classifier):
        raise TiltError("give either labelled DATA or --classifier NAME")
    check_output(output, "a head", lambda old: read_format(old) == FORMAT)
    examples, test_examples = data.read_examples(sources or []), data.read_examples(test or [])
    prompts = read_texts(synth.prompts, data.text_column, ("prompt", *TEXT_COLUMNS)) if synth.prompts else OPENINGS
    if sources:  # before the model is loaded
        check_labels(unify_label_case(data.rename_labels([label for _, label in examples])))

    with engine.load() as llm, show_stages() as stages:
        if not llm.fast_path:
            logging.getLogger("tiltlm").warning("PPLM and look-ahead, which steer with a head, need the fast path")
        if synth.classifier:
            classifier = Classifier(synth.classifier, llm.device)
            writing, labelling = (stages.counter(name, synth.samples) for name in ("writing", "labelling"))
            texts = sample_texts(llm, prompts, synth.samples, synth.max_tokens, synth.seed, writing)
            examples = label_texts(classifier, texts, labelling)
        head = train_head(
            llm,
            [text for text, _ in examples + test_examples],
            data.rename_labels([label for _, label in examples + test_examples]),
            held_out=[False] * len(examples) + [True] * len(test_examples) if test_examples else held_out,
            progress=functools.partial(stages.update, "reading"),
        )
    origin = {name: text for name, text in (("labelled_by", synth.classifier), ("credit", credit)) if text}
    head = dataclasses.replace(head, training={**head.training, **origin})
    head.save(output)
    _print_head(head, as_json)


@head_app.command("show")
def head_show(path: Annotated[Path, Argument(metavar="HEAD")], as_json: AsJson = False) -> None:
    """Print a head's model, labels and held-out accuracy."""
    _print_head(tiltlm.Head.load(path), as_json)


def _print_head(head: "tiltlm.Head", as_json: bool) -> None:
    if as_json:
        print(json.dumps({"model": head.model, "labels": head.labels, **head.training}))
        return
    labels = ", ".join(f"{label} (index {index})" for index, label in enumerate(head.labels))
    lines = [f"model: {head.model or 'not recorded'}", f"labels: {labels}", *_training_lines(head.training)]
    print(printable("\n".join(lines)))


def _training_lines(training: Mapping[str, Any]) -> list[str]:
    keys = "examples", "labelled_by", "credit"
    lines = [f"{key.replace('_', ' ')}: {training[key]}" for key in keys if key in training]
    if training.keys() >= {"accuracy", "held_out", "confusion"}:
        majority_baseline = max(map(sum, training["confusion"])) / training["held_out"]
        method = f"{training['folds']}-fold cross-validated" if "folds" in training else "held-out"
        interval = "95% interval {:.0%} to {:.0%}; ".format(*training["interval"]) if "interval" in training else ""
        accuracy = f"{method} accuracy: {training['accuracy']:.1%} of {training['held_out']:,}"
        lines.append(f"{accuracy} ({interval}always guessing the commonest label: {majority_baseline:.1%})")
    return lines


@dataclasses.dataclass
class DirectionFlags:
    toward: Annotated[str, Option(metavar="LABEL", help="The label or column of pairs to steer toward.")] = "toward"
    away: Annotated[str | None, Option(metavar="LABEL", help="The one to steer from. Default: all others.")] = None
    toward_prompt: Annotated[str | None, Option(help="In place of DATA: an instruction to a chat model.")] = None
    away_prompt: Annotated[str | None, Option(help="The opposite instruction.")] = None

    def split_texts(self, texts: list[str], labels: list[str]) -> tuple[list[str], list[str]]:
        """Returns the texts to steer toward and the texts to steer away from, chosen by their labels."""
        normalised, toward = (
            [normalise_label(label).casefold() for label in labels],
            normalise_label(self.toward).casefold(),
        )
        away = set(normalised) - {toward} if self.away is None else {normalise_label(self.away).casefold()}
        if missing := {toward, *away} - set(normalised):
            known = sorted(set(labels))[:20]
            raise TiltError(f"no text has the label {min(missing)!r}; choose with --toward and --away among {known}")
        if not away or toward in away:
            raise TiltError(f"it also needs texts to steer away from, with a label other than {self.toward!r}")
        pairs = list(zip(texts, normalised, strict=True))
        return [text for text, label in pairs if label == toward], [text for text, label in pairs if label in away]


@vector_app.command("train")
@with_flag_groups
def vector_train(
    output: Output,
    direction: DirectionFlags,
    data: DataFlags,
    engine: EngineFlags,
    sources: Sources = None,
    method: Annotated[
        Literal["likelihood", "mean", "pca"],
        Option(help="mean and pca read each text once, and also suggest a probe. pca needs pairs."),
    ] = "likelihood",
    pool: Annotated[
        Literal["mean", "last"] | None,
        Option(help="The tokens that mean and pca read. Default: last for pairs that differ only at the end."),
    ] = None,
    prompt_column: Annotated[
        str | None, Option(help="In a table of pairs, the user's turn to which each pair replies.")
    ] = None,
    chat: Annotated[bool, Option("--chat", help="Make each text a user's turn, for mean and pca.")] = False,
    steps: Annotated[int | None, Option(min=1, help="Of 8 texts each. Default: 32 to 100, by the data.")] = None,
    seed: Annotated[int, Option(min=0, help="For the order of the texts, and the samples.")] = 0,
    credit: Credit = None,
    as_json: AsJson = False,
) -> None:
    """Fit a vector to toward=FILE away=FILE, to labelled texts, to pairs or to two instructions, and show it."""
    from tiltlm_engine.assets.vectors import is_vector

    instructions = {"toward_prompt": direction.toward_prompt, "away_prompt": direction.away_prompt}
    if list(instructions.values()).count(None) != (2 if sources else 0):
        raise TiltError("give either DATA, such as toward=A.txt away=B.txt, or --toward-prompt and --away-prompt")
    if chat and method == "likelihood":
        raise TiltError("--chat is for --method mean and --method pca; for replies, give --prompt-column")
    check_output(output, "a vector", is_vector)
    pair, sets = (direction.toward, direction.away or "away"), list[Any]()
    if prompt_column and (chat or not sources or data != DataFlags()):
        raise TiltError("--prompt-column goes with tables of pairs, whose columns --toward and --away name")
    if prompt_column and sources:
        chats = (row for source in sources for row in read_reply_pairs(Path(source), prompt_column, pair))
        sets = list(zip(*chats, strict=True))
    elif examples := data.read_examples(sources or [], pair):
        texts, labels = [text for text, _ in examples], [label for _, label in examples]
        sets = list(direction.split_texts(texts, data.rename_labels(labels)))
    if chat:
        sets = [[prompt_field(text, chat)["messages"] for text in side] for side in sets]
    settings: dict[str, Any] = {"method": method, "pool": pool, "steps": steps, "seed": seed, **instructions}
    with engine.load() as llm:
        with show_stages() as stages:
            vector = tiltlm.train_vector(llm, *sets, **settings, progress=stages.update)
        vector.training |= {"credit": credit} if credit else {}
        vector.save(output)
        _print_vector(vector, as_json)
        if not as_json:
            _print_steered_samples(llm, vector, seed)


@vector_app.command("show")
def vector_show(path: VectorFile, as_json: AsJson = False) -> None:
    """Print a vector's model, layers and training report."""
    _print_vector(tiltlm.Vector.load(path), as_json)


@vector_app.command("convert")
def vector_convert(
    path: VectorFile,
    output: Output,
    opposite: Annotated[bool, Option("--opposite", help="Write what it does at negative strengths.")] = False,
) -> None:
    """Write a vector as GGUF or as safetensors, by the output's name."""
    from tiltlm_engine.assets.vectors import Vector, is_vector

    vector = Vector.load(path)
    check_output(output, "a vector", is_vector)
    (vector.opposite if opposite else vector).save(output)


@vector_app.command("list")
@with_flag_groups
def vector_list(engine: EngineFlags, as_json: AsJson = False) -> None:
    """List the traits that a name gives, and which are ready for this model. The others are fitted on first use."""
    from tiltlm.engine import core_of
    from tiltlm_engine.assets.traits import TRAITS

    with engine.load() as llm:
        if not (traits := core_of(llm).assets.traits):
            raise TiltError("this model has no list of blocks that a vector could steer")
    rows = []
    for name, (toward, away) in TRAITS.items():
        state = "packaged" if traits.ready(name) else "fitted" if traits.cached(name) else "not fitted yet"
        file = str(traits.path(name)) if state == "fitted" else None
        rows.append({"name": name, "toward": toward, "away": away, "state": state, "file": file})
    if as_json:
        print(json.dumps(rows))
        return
    for row in [{"name": "trait", "toward": "at 1", "away": "at -1", "state": "state", "file": None}, *rows]:
        print(printable("{name:10} {toward:10} {away:12} {state}".format(**row) + f" {row['file'] or ''}".rstrip()))


def _print_vector(vector: "tiltlm.Vector", as_json: bool) -> None:
    summary = {"model": vector.model, "width": vector.width, "layers": vector.layers, **vector.training}
    if as_json:
        print(json.dumps(summary))
        return
    rows, probe = summary.pop("separation", ()), summary.pop("probe", None)
    for name, value in (summary | {"model": vector.model or "not recorded"}).items():
        text = ", ".join(map(str, value)) if isinstance(value, list) else value
        print(printable(f"{name.replace('_', ' ')}: {text:{'.4g' if isinstance(text, float) else ''}}"))
    if probe:
        print("\nOn held-out examples:\nblock    AUC  accuracy  effect size  threshold")
        for row in rows:
            print("{layer:5}  {auc:.3f}  {accuracy:8.1%}  {effect_size:11.2f}  {threshold:9.5g}".format(**row))
        print(printable('suggested: Probe(vector, layer={layer}, pool="{pool}", above={above:.5g})'.format(**probe)))


def _print_steered_samples(engine: "tiltlm.Engine", vector: "tiltlm.Vector", seed: int) -> None:
    from tiltlm_engine.chat.template import has_chat

    chat = has_chat(engine.tokenizer)
    labels = "unsteered    ", "strength 1   ", "strength -1  "
    variants = [[], [tiltlm.Steer(vector)], [tiltlm.Steer(vector, -1)]]
    for text in SAMPLE_QUESTIONS if chat else SAMPLE_PROMPTS:
        requests = [tiltlm.Request(**prompt_field(text, chat), controls=controls, seed=seed) for controls in variants]
        print(f"\n{text}" if chat else "")
        for label, sample in zip(labels, engine.generate(requests), strict=True):
            print_sample(label, "" if chat else text, [(sample.text, False)])
