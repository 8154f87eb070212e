"""Shows a sample to a person, with the words that PPLM changed set off."""

import re
from typing import TYPE_CHECKING

from rich.console import Console
from rich.text import Text

from tiltlm.cli.terminal import printable

if TYPE_CHECKING:
    from tiltlm_engine.requests.results import Completion
    from tiltlm_engine.text.vocabulary import Vocabulary

Piece = tuple[str, bool]  # text, and whether it is a changed word


def pieces(sample: "Completion", vocabulary: "Vocabulary", chat: bool) -> list[Piece]:
    from tiltlm_engine.text.stream import TextStream

    if not sample.trace:
        return [(sample.text, False)]
    stream = TextStream(vocabulary, () if chat else vocabulary.tokenizer.encode(sample.prompt), ())
    changed: list[bool] = []  # for each character
    for token, choice in zip(sample.token_ids, sample.trace, strict=True):
        changed += [choice.winner == "steered"] * len(stream.push(token))
    found = re.finditer(r"\w+(?:['’]\w+)*|\W", sample.text)
    return [(word[0], not word[0].isspace() and any(changed[word.start() : word.end()])) for word in found]


def show(label: str, prompt: str, text: list[Piece]) -> None:
    """Where there is no colour, a changed word stands in brackets."""
    console = Console(soft_wrap=True)
    line = Text.assemble((label, "bold"))
    for part, style in [(prompt, "dim"), *((part, "bold underline" if changed else "") for part, changed in text)]:
        part = printable(part).replace("\n", "\n" + " " * len(label))
        line.append(f"[{part}]" if style.startswith("bold") and not console.color_system else part, style)
    console.print(line)
