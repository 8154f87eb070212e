"""`tiltlm tune`"""

import itertools
import json
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import tiltlm
from tiltlm.cli.attribute_flags import AttributeFlags
from tiltlm.cli.flags import AsJson, ControlFlags, EngineFlags, SamplingFlags, check_plot, renamings, with_flag_groups
from tiltlm.cli.reports import tuning_lines
from tiltlm.cli.terminal import printable, staged
from tiltlm_engine.base.errors import TiltError

SAMPLES, MOST_PROMPTS, MOST_SCALES = 48, 10_000, 32


@dataclass
class JudgeFlags:
    classifier: Annotated[str | None, Option(help="It judges the effect. Default: one for sentiment, or none.")] = None
    judge_label: Annotated[str | None, Option(help="The classifier's label that the text should get.")] = None
    classes: Annotated[list[str] | None, Option("--class", help="Another class for a zero-shot judge.")] = None
    rename: Annotated[list[str] | None, Option(metavar="OLD=NEW", help="Rename a classifier's label.")] = None
    perplexity_model: Annotated[str | None, Option(help="It scores the text. Default: the model itself.")] = None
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
    chat: Annotated[bool, Option("--chat", help="Make each prompt a user's turn.")] = False,
    plot: Annotated[Path | None, Option(help="Also draw the curve in this .png, .svg or .pdf file.")] = None,
    as_json: AsJson = False,
) -> None:
    """Try several strengths of the given controls, and recommend one."""
    from tiltlm.batch.tasks import row_seed
    from tiltlm.tuning import report, trials
    from tiltlm_engine.controls.builtin import as_control

    check_plot(plot)
    if not math.isfinite(judge.max_perplexity):
        raise TiltError("--max-perplexity must be a finite number")
    tried, prompts = _scales(scales), _prompts(path, chat)
    controls = steering.controls(attribute, chat)
    fields = {"n": math.ceil(SAMPLES / len(prompts)), **sampling.fields(), "controls": controls}
    requests = [
        tiltlm.Request.from_dict(fields | x | {"seed": row_seed(sampling.seed or 0, y)}) for y, x in enumerate(prompts)
    ]
    trials.tunable(requests[0].controls)  # a bad flag should not wait for the model
    judging: dict[str, Any] = vars(judge) | {"rename": renamings(judge.rename)}
    with engine.load() as loaded, staged() as stages:
        fitted = list(map(as_control, attribute.fitted(controls, loaded)))
        requests = [replace(request, controls=fitted) for request in requests]
        found = report.tune(loaded, requests, tried, stages.counter, **judging)
    print(json.dumps(found) if as_json else printable("\n".join(tuning_lines(found))))
    if plot:
        from tiltlm.cli.plots import plot_tuning

        plot_tuning(found, plot)


def _scales(text: str) -> list[float]:
    try:
        scales = [float(part) for part in text.replace(",", " ").split()]
    except ValueError:
        scales = []
    if not (any(scales) and len(scales) <= MOST_SCALES and all(0 <= scale <= 1000 for scale in scales)):
        raise TiltError(f"--scales takes up to {MOST_SCALES} numbers from 0 to 1000, such as 0.5,1,2, not {text!r}")
    return scales


def _prompts(path: Path, chat: bool) -> list[dict[str, Any]]:
    """Of a row, only its prompt or messages count."""
    from tiltlm.batch.reading import Source

    prompts = []
    for row in itertools.islice(Source(path).rows(), MOST_PROMPTS + 1):
        given = {name: row.fields[name] for name in ("prompt", "messages") if row.fields.get(name) is not None}
        if row.fault or len(given) != 1:
            raise TiltError(f"{path}, {row.place}: {row.fault or 'give either prompt or messages'}")
        prompts.append(
            {"messages": [{"role": "user", "content": given["prompt"]}]} if chat and "prompt" in given else given
        )
    if not 0 < len(prompts) <= MOST_PROMPTS:
        raise TiltError(f"{path} must hold from 1 to {MOST_PROMPTS:,} prompts")
    return prompts
