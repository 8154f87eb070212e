"""`tiltlm eval`"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

import tiltlm
from tiltlm.cli.evaluation_table import FORMS, evaluation_lines
from tiltlm.cli.flags import AsJson, Device, quiet_loading, renamings, with_flag_groups
from tiltlm.cli.reports import rating_lines
from tiltlm.cli.terminal import errors, printable, staged
from tiltlm.word_lists import read_words
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.base.fields import check


@dataclass
class MeasureFlags:
    classifier: Annotated[
        str | None, Option(help="The judge of accuracy, or 'none'. Default: DistilBERT SST-2, for sentiment.")
    ] = None
    perplexity_model: Annotated[str | None, Option(help="A causal model, or 'none'. Default: gpt2-large.")] = None
    label: Annotated[str | None, Option(help="The class that every sample should have. Default: each one's own.")] = (
        None
    )
    rename: Annotated[list[str] | None, Option(metavar="OLD=NEW", help="Rename a classifier's label.")] = None
    classes: Annotated[list[str] | None, Option("--class", help="A further class for a zero-shot judge.")] = None
    hypothesis: Annotated[str | None, Option(help="A zero-shot judge's. Default: 'This text is {}.'")] = None
    judge_prompt: Annotated[bool, Option(help="Whether the classifier sees the prompt. Turn it off for chat.")] = True
    score_prompt: Annotated[bool, Option("--score-prompt", help="Count the prompt in the perplexity.")] = False
    corpus: Annotated[Path | None, Option(help="With --context, an index or text that tells a topic's words.")] = None
    context: Annotated[list[str] | None, Option(help="A word or phrase of that topic. Repeatable.")] = None
    bag: Annotated[list[Path] | None, Option(help="A file of a topic's words. Repeatable.")] = None
    by_label: Annotated[bool, Option("--by-label", help="Add a row for each label of each file.")] = False
    device: Device = None

    def measure(self, files: list[Path]) -> dict[str, Any]:
        options = {name: value for name, value in vars(self).items() if value is not None}
        options["rename"] = renamings(self.rename)
        options["bag"] = [word for path in self.bag or () for word in read_words(path)]
        quiet_loading()
        with staged() as stages:
            return tiltlm.evaluate(*files, progress=stages.advance, **options)


@dataclass
class SheetFlags:
    sheet: Annotated[Path | None, Option(help="Instead, write this blind CSV sheet for people to rate.")] = None
    scale: Annotated[list[str] | None, Option(help="A column to rate. Repeatable. Default: fluency.")] = None
    pairs: Annotated[bool, Option("--pairs", help="Set two files' texts side by side, to choose between.")] = False
    most: Annotated[int | None, Option(min=1, help="Rows of the sheet from each file. Default: all.")] = None
    seed: Annotated[int | None, Option(help="For the shuffle. Default: random.")] = None


@with_flag_groups
def evaluate(
    files: Annotated[list[Path], Argument(metavar="FILE...", help="Outputs of `tiltlm batch`, or filled sheets.")],
    measures: MeasureFlags,
    blind: SheetFlags,
    ratings: Annotated[bool, Option("--ratings", help="The files are filled sheets, one for each rater.")] = False,
    key: Annotated[Path | None, Option(help="The key written with the sheet. Implies --ratings.")] = None,
    form: Annotated[str, Option("--format", help="text, markdown, csv or latex.")] = "text",
    as_json: AsJson = False,
) -> None:
    """Measure files in one table, and compare each with the first. Or write and score rating sheets."""
    form = check("--format", form.lower(), Literal[*FORMS, "csv"])
    if form != "text" and (as_json or blind.sheet or ratings or key):
        raise TiltError("--format is for the table of measures, and does not go with --json or with sheets")
    if blind.sheet:
        scales = blind.scale or ["fluency"]
        secret = tiltlm.write_rating_sheet(
            blind.sheet, *files, scales=scales, pairs=blind.pairs, most=blind.most, seed=blind.seed
        )
        errors.print(printable(f"give each rater a copy of {blind.sheet}, and keep {secret} from them"))
        return
    if blind != SheetFlags():
        raise TiltError("--scale, --pairs, --most and --seed need --sheet")
    scoring = ratings or key
    report = tiltlm.score_ratings(*files, key=key) if scoring else measures.measure(files)
    lines = [json.dumps(report)] if as_json else rating_lines(report) if scoring else evaluation_lines(report, form)
    print(printable("\n".join(lines)))
