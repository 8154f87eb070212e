"""The `tiltlm tune` command: tries several strengths of the given controls, and blocks, and recommends one."""

import itertools
import json
import math
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import tiltlm
from tiltlm.cli.control_flags import AttributeFlags, ControlFlags
from tiltlm.cli.flags import (
    AsJson,
    Chat,
    EngineFlags,
    SamplingFlags,
    check_plot,
    drop_none,
    parse_renames,
    with_flag_groups,
)
from tiltlm.cli.terminal import printable, show_stages
from tiltlm.cli.tuning_table import tuning_lines
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.base.tables import open_table, parse_text

TARGET_SAMPLES, MAX_PROMPTS, MAX_SCALES = 48, 10_000, 32


@dataclass
class JudgeFlags:
    classifier: Annotated[str | None, Option(help="It judges the effect. Default: one for sentiment, or none.")] = None
    judge_label: Annotated[str | None, Option(help="The classifier's label that the text should get.")] = None
    classes: Annotated[list[str] | None, Option("--class", help="Another class for a zero-shot judge.")] = None
    rename: Annotated[list[str] | None, Option(metavar="OLD=NEW", help="Rename a classifier's label.")] = None
    perplexity_model: Annotated[str | None, Option(help="It scores the text. Default: the model itself.")] = None
    relevance_model: Annotated[
        str | None, Option(help="It embeds questions and replies, or 'none'. Default: all-MiniLM-L6-v2.")
    ] = None
    min_similarity: Annotated[float | None, Option(help="Below it, a reply is off the subject. Default: 0.2.")] = None
    max_perplexity: Annotated[float, Option(min=1, help="The most to accept, against unsteered text's.")] = 1.25


@with_flag_groups
def tune(
    path: Annotated[Path, Argument(metavar="PROMPTS", help="A prompt a line, or any input of `tiltlm batch`.")],
    steering: ControlFlags,
    attribute: AttributeFlags,
    judge: JudgeFlags,
    sampling: SamplingFlags,
    engine: EngineFlags,
    scales: Annotated[str, Option(metavar="X,X", help="Multiples of the strength.")] = "0.25,0.5,0.75,1,1.5,2",
    layers: Annotated[
        str | None, Option(metavar="all|N,N-M", help="Try the vectors at each of these blocks alone.")
    ] = None,
    toward: Annotated[
        str | None, Option(metavar="COLUMN", help="PROMPTS holds two-choice pairs, and this has the wanted answer.")
    ] = None,
    away: Annotated[str | None, Option(metavar="COLUMN", help="The column with the other answer.")] = None,
    chat: Chat = False,
    plot: Annotated[
        Path | None, Option(help="Also draw the curve or the grid in this .png, .svg or .pdf file.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Try several strengths of the given controls, and with --layers several blocks, and recommend one."""
    from tiltlm.batch.tasks import row_seed
    from tiltlm.tuning import choices, report, trials
    from tiltlm_engine.controls.builtin import Steer, as_control

    check_plot(plot)
    if not math.isfinite(judge.max_perplexity):
        raise TiltError("--max-perplexity must be a finite number")
    if not -1 <= (judge.min_similarity or 0) <= 1:
        raise TiltError("--min-similarity must be from -1 to 1")
    if (toward is None) != (away is None):
        raise TiltError("--toward COLUMN and --away COLUMN go together")
    multipliers, blocks = _parse_scales(scales), None if layers is None else _parse_layers(layers)
    controls = steering.controls(attribute, chat)
    tunable = trials.tunable_controls(tiltlm.Request.from_dict({"prompt": "", "controls": controls}).controls)
    vectors = [control for control in tunable if isinstance(control, Steer)]
    if layers is not None and not vectors:
        raise TiltError("--layers needs a vector, such as --vector FILE or --vector formal")
    if toward is None or away is None:
        prompts, pairs = _read_prompts(path, chat), []
        fields = {"n": math.ceil(TARGET_SAMPLES / len(prompts)), **sampling.request_fields(), "controls": controls}
        seeded = (prompt | {"seed": row_seed(sampling.seed or 0, index)} for index, prompt in enumerate(prompts))
        requests = [tiltlm.Request.from_dict(fields | prompt) for prompt in seeded]
    elif len(vectors) < len(controls) or judge != JudgeFlags(max_perplexity=judge.max_perplexity):
        raise TiltError("two-choice pairs take only vectors as controls, and no classifier or model to judge them")
    else:
        fields = sampling.request_fields() | {"max_tokens": 1}
        texts = _read_pairs(path, toward, away)
        pairs = [
            [tiltlm.Request.from_dict(fields | choices.answered_prompt(text, chat)) for text in pair] for pair in texts
        ]
    judge_options: dict[str, Any] = drop_none(vars(judge)) | {"rename": parse_renames(judge.rename)}
    with engine.load() as llm, show_stages() as stages:
        swept = None if blocks is None else trials.swept_layers(llm, vectors, blocks)
        if pairs:
            bound = judge.max_perplexity
            result = choices.tune_on_choices(llm, pairs, vectors, multipliers, swept, stages.counter, bound)
        else:
            adapted = list(map(as_control, attribute.adapt_to_model(controls, llm)))
            requests = [replace(request, controls=adapted) for request in requests]
            result = report.tune(llm, requests, multipliers, swept, stages.counter, **judge_options)
    print(json.dumps(result) if as_json else printable("\n".join(tuning_lines(result))))
    if plot:
        from tiltlm.cli.plots import plot_tuning, plot_tuning_grid

        (plot_tuning_grid if swept or pairs else plot_tuning)(result, plot)


def _parse_scales(text: str) -> list[float]:
    try:
        scales = [float(part) for part in text.replace(",", " ").split()]
    except ValueError:
        scales = []
    if not (any(scales) and len(scales) <= MAX_SCALES and all(0 <= scale <= 1000 for scale in scales)):
        raise TiltError(f"--scales takes up to {MAX_SCALES} numbers from 0 to 1000, such as 0.5,1,2, not {text!r}")
    return scales


def _parse_layers(text: str) -> list[int]:
    """Returns the blocks that a list such as `0,4-8,-1` names, or none for `all`."""
    if text.strip().lower() == "all":
        return []
    matches = [re.fullmatch(r"(-?\d{1,4})(?:-(\d{1,4}))?", part) for part in text.replace(",", " ").split()]
    spans = [range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0) for match in matches]
    if not (spans and all(spans)):
        raise TiltError(f"--layers takes all, or blocks and ranges such as 4,8-12, not {text!r}")
    return sorted({layer for span in spans for layer in span})


def _read_pairs(path: Path, toward: str, away: str) -> list[list[str]]:
    with open_table(path) as table:
        if not table.find_header([toward], [away]) and table.format:
            table.find_separator()
        rows = table.select(table.column([toward], "--toward"), table.column([away], "--away"))
        pairs = [
            [parse_text(location, x) for x in cells] for location, cells in itertools.islice(rows, MAX_PROMPTS + 1)
        ]
    if not 0 < len(pairs) <= MAX_PROMPTS:
        raise TiltError(f"{path} must hold from 1 to {MAX_PROMPTS:,} pairs")
    return [[text.replace("\r\n", "\n") for text in pair] for pair in pairs]


def _read_prompts(path: Path, chat: bool) -> list[dict[str, Any]]:
    """Returns the `prompt` or `messages` field of each row in a batch input file. Other fields are ignored."""
    from tiltlm.batch.reader import Source

    prompts = []
    for row in itertools.islice(Source(path).rows(), MAX_PROMPTS + 1):
        fields = {name: row.fields[name] for name in ("prompt", "messages") if row.fields.get(name) is not None}
        if row.error or len(fields) != 1:
            raise TiltError(f"{path}, {row.location}: {row.error or 'give either prompt or messages'}")
        as_chat = chat and "prompt" in fields
        prompts.append({"messages": [{"role": "user", "content": fields["prompt"]}]} if as_chat else fields)
    if not 0 < len(prompts) <= MAX_PROMPTS:
        raise TiltError(f"{path} must hold from 1 to {MAX_PROMPTS:,} prompts")
    return prompts
