"""What the commands that train a head or a vector share: their labelled texts."""

import dataclasses
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tiltlm.cli.flags import renamings
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.base.files import filled_lines

Sources = Annotated[
    list[str] | None,
    Argument(metavar="DATA...", help="CSV, TSV, JSON Lines or __label__ lines; or LABEL=FILE, a text a line."),
]
Credit = Annotated[str | None, Option(help="The data's source and terms, to record in the file.")]


@dataclasses.dataclass
class DataFlags:
    text_column: Annotated[str | None, Option(help="The text's column, by name or number. Default: text.")] = None
    label_column: Annotated[str | None, Option(help="The label's column. Default: label.")] = None
    rename: Annotated[list[str] | None, Option(metavar="OLD=NEW", help="Rename or merge labels. Repeatable.")] = None

    def read(self, sources: list[str]) -> list[tuple[str, str]]:
        from tiltlm_engine.assets.heads.labelled import read_labelled

        examples = []
        for source in sources:
            label, _, path = source.partition("=")
            if label and path and not Path(source).exists():
                examples += [(line, label) for line in filled_lines(Path(path))]
            else:
                examples += read_labelled(Path(source), self.text_column, self.label_column)
        return examples

    def renamed(self, labels: list[str]) -> list[str]:
        names, present = renamings(self.rename), {label.lower() for label in labels}
        if absent := names.keys() - present:
            raise TiltError(f"--rename names {min(absent)!r}, but the labels are {sorted(present)[:20]}")
        return [names.get(label.lower(), label) for label in labels]
