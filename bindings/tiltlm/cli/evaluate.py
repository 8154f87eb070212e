"""The `tiltlm eval` command: scores batch outputs with automatic metrics, or writes and scores rating sheets."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

import tiltlm
from tiltlm.cli.evaluation_table import RENDERERS, evaluation_lines
from tiltlm.cli.flags import AsJson, Device, drop_none, hide_hf_bars, parse_renames, with_flag_groups
from tiltlm.cli.reports import rating_lines
from tiltlm.cli.terminal import errors, printable, show_stages
from tiltlm.word_lists import read_words
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.base.fields import check


@dataclass
class MetricFlags:
    classifier: Annotated[
        str | None, Option(help="The judge of accuracy, or 'none'. Default: DistilBERT SST-2, for sentiment.")
    ] = None
    perplexity_model: Annotated[str | None, Option(help="A causal model, or 'none'. Default: gpt2-large.")] = None
    relevance_model: Annotated[
        str | None, Option(help="It embeds questions and replies, or 'none'. Default: all-MiniLM-L6-v2.")
    ] = None
    min_similarity: Annotated[float | None, Option(help="Below it, a reply is off the subject. Default: 0.2.")] = None
    chat: Annotated[bool, Option("--chat", help="A prompt that shows no chat template is a question too.")] = False
    label: Annotated[str | None, Option(help="The class that every sample should have. Default: each one's own.")] = (
        None
    )
    rename: Annotated[list[str] | None, Option(metavar="OLD=NEW", help="Rename a classifier's label.")] = None
    classes: Annotated[list[str] | None, Option("--class", help="A further class for a zero-shot judge.")] = None
    hypothesis: Annotated[str | None, Option(help="A zero-shot judge's. Default: 'This text is {}.'")] = None
    judge_prompt: Annotated[
        bool | None, Option(help="Whether the classifier sees the prompt. Default: not in a chat.")
    ] = None
    score_prompt: Annotated[bool, Option("--score-prompt", help="Count the prompt in the perplexity.")] = False
    corpus: Annotated[Path | None, Option(help="With --context, an index or text that tells a topic's words.")] = None
    context: Annotated[list[str] | None, Option(help="A word or phrase of that topic. Repeatable.")] = None
    bag: Annotated[list[Path] | None, Option(help="A file of a topic's words. Repeatable.")] = None
    by_label: Annotated[bool, Option("--by-label", help="Add a row for each label of each file.")] = False
    verdicts: Annotated[Path | None, Option(help="Write each sample's verdicts to this .jsonl, .csv or .tsv file.")] = (
        None
    )
    device: Device = None

    def evaluate_files(self, files: list[Path]) -> dict[str, Any]:
        options = drop_none(vars(self))
        options["rename"] = parse_renames(self.rename)
        options["bag"] = [word for path in self.bag or () for word in read_words(path)]
        hide_hf_bars()
        with show_stages() as stages:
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
    metrics: MetricFlags,
    rating: SheetFlags,
    ratings: Annotated[bool, Option("--ratings", help="The files are filled sheets, one for each rater.")] = False,
    key: Annotated[Path | None, Option(help="The key written with the sheet. Implies --ratings.")] = None,
    table_format: Annotated[str, Option("--format", help="text, markdown, csv or latex.")] = "text",
    as_json: AsJson = False,
) -> None:
    """Measure files in one table, and compare each with the first. Or write and score rating sheets."""
    table_format = check("--format", table_format.lower(), Literal[*RENDERERS, "csv"])
    if table_format != "text" and (as_json or rating.sheet or ratings or key):
        raise TiltError("--format is for the table of measures, and does not go with --json or with sheets")
    if metrics.verdicts and (rating.sheet or ratings or key):
        raise TiltError("--verdicts goes with the table of measures, and not with sheets")
    if rating.sheet:
        options: dict[str, Any] = {"pairs": rating.pairs, "most": rating.most, "seed": rating.seed}
        key_file = tiltlm.write_rating_sheet(rating.sheet, *files, scales=rating.scale or ["fluency"], **options)
        errors.print(printable(f"give each rater a copy of {rating.sheet}, and keep {key_file} from them"))
        return
    if rating != SheetFlags():
        raise TiltError("--scale, --pairs, --most and --seed need --sheet")
    report = tiltlm.score_ratings(*files, key=key) if ratings or key else metrics.evaluate_files(files)
    if as_json:
        lines = [json.dumps(report)]
    else:
        lines = rating_lines(report) if ratings or key else evaluation_lines(report, table_format)
    print(printable("\n".join(lines)))
