"""`tiltlm vector`"""

import dataclasses
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from tiltlm.cli import samples
from tiltlm.cli.flags import AsJson, EngineFlags, with_flag_groups
from tiltlm.cli.terminal import printable, staged
from tiltlm.cli.training_flags import Credit, DataFlags, Sources
from tiltlm_engine.assets.heads.labelled import plain_label
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.base.files import check_output

if TYPE_CHECKING:
    from tiltlm.engine import Engine
    from tiltlm.vectors import Vector

app = typer.Typer(help="Train a steering vector, look into one, and convert it.", rich_markup_mode=None)
Output = Annotated[Path, Option("--output", "-o", help="The vector to write: .safetensors, or .gguf for llama.cpp.")]
VectorFile = Annotated[Path, Argument(metavar="VECTOR")]
SAMPLE_PROMPTS, SAMPLE_QUESTIONS = ("The lake", "Last year we"), ("Tell me about your town.", "What is a good hobby?")


@dataclasses.dataclass
class SideFlags:
    toward: Annotated[str, Option(metavar="LABEL", help="The label, or the column of pairs, to steer toward.")] = (
        "toward"
    )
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


@app.command()
@with_flag_groups
def train(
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
    from tiltlm.vectors import train_vector
    from tiltlm_engine.assets.vectors.vector import is_vector

    instructions = {"toward_prompt": sides.toward_prompt, "away_prompt": sides.away_prompt}
    if list(instructions.values()).count(None) != (2 if sources else 0):
        raise TiltError("give either DATA, such as toward=A.txt away=B.txt, or --toward-prompt and --away-prompt")
    check_output(output, "a vector", is_vector)
    examples = data.read(sources or [], (sides.toward, sides.away or "away"))
    sets = sides.sets([x for x, _ in examples], data.renamed([x for _, x in examples])) if sources else (None, None)
    with engine.load() as loaded:
        with staged() as stages:
            vector = train_vector(loaded, *sets, **instructions, steps=steps, seed=seed, progress=stages.tell)
        vector.training |= {"credit": credit} if credit else {}
        vector.save(output)
        _describe(vector, as_json)
        if not as_json:
            _show_samples(loaded, vector, seed)


@app.command()
def show(path: VectorFile, as_json: AsJson = False) -> None:
    """Print a vector's model, layers and training report."""
    from tiltlm_engine.assets.vectors.vector import Vector

    _describe(Vector.load(path), as_json)


@app.command()
def convert(path: VectorFile, output: Output) -> None:
    """Write a vector as GGUF or as safetensors, by the output's name."""
    from tiltlm_engine.assets.vectors.vector import Vector, is_vector

    vector = Vector.load(path)
    check_output(output, "a vector", is_vector)
    vector.save(output)


def _describe(vector: "Vector", as_json: bool) -> None:
    facts = {"model": vector.model, "width": vector.width, "layers": vector.layers, **vector.training}
    if as_json:
        print(json.dumps(facts))
        return
    for name, fact in (facts | {"model": vector.model or "not recorded"}).items():
        print(printable(f"{name.replace('_', ' ')}: {', '.join(map(str, fact)) if isinstance(fact, list) else fact}"))


def _show_samples(engine: "Engine", vector: "Vector", seed: int) -> None:
    from tiltlm_engine.controls.builtin import Steer
    from tiltlm_engine.requests.chat import has_chat
    from tiltlm_engine.requests.request import Request

    chat = has_chat(engine.tokenizer)
    sides = {"unsteered    ": [], "strength 1   ": [Steer(vector)], "strength -1  ": [Steer(vector, -1)]}
    for text in SAMPLE_QUESTIONS if chat else SAMPLE_PROMPTS:
        given = {"messages": [{"role": "user", "content": text}]} if chat else {"prompt": text}
        requests = [Request.from_dict({**given, "controls": own, "seed": seed}) for own in sides.values()]
        print(f"\n{text}" if chat else "")
        for label, sample in zip(sides, engine.generate(requests), strict=True):
            samples.show(label, "" if chat else text, [(sample.text, False)])
