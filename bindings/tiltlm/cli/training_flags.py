"""What the commands that train a head or a vector share: their labelled texts."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tiltlm.cli.flags import renamings
from tiltlm_engine.assets.heads.labelled import plain_label, read_labelled, read_texts
from tiltlm_engine.base.errors import TiltError

Sources = Annotated[
    list[str] | None,
    Argument(metavar="DATA...", help="A table of texts and labels; or LABEL=FILE, with texts of one label."),
]
Credit = Annotated[str | None, Option(help="The data's source and terms, to record in the file.")]


@dataclasses.dataclass
class DataFlags:
    text_column: Annotated[str | None, Option(help="The text's column, by name or number. Default: text.")] = None
    label_column: Annotated[str | None, Option(help="The label's column. Default: label.")] = None
    rename: Annotated[list[str] | None, Option(metavar="OLD=NEW", help="Rename or merge labels. Repeatable.")] = None

    def read(self, sources: list[str], pair: Sequence[str] = ()) -> list[tuple[str, str]]:
        """`pair` names the two columns of a table of pairs."""
        examples = []
        for source in sources:
            label, _, path = source.partition("=")
            if label and path and not Path(source).exists():
                examples += [(text, plain_label(label)) for text in read_texts(Path(path), self.text_column)]
            else:
                examples += read_labelled(
                    Path(source), self.text_column, self.label_column, pair, renamings(self.rename)
                )
        return examples

    def renamed(self, labels: list[str]) -> list[str]:
        names = {plain_label(old): new for old, new in renamings(self.rename).items()}
        present = {label.lower() for label in labels}
        if absent := names.keys() - present:
            raise TiltError(f"--rename names {min(absent)!r}, but the labels are {sorted(present)[:20]}")
        return [names.get(label.lower(), label) for label in labels]
