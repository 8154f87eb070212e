"""The `tiltlm tune` command: tries several strengths of the given controls, and recommends one."""

import itertools
import json
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import tiltlm
from tiltlm.cli.control_flags import AttributeFlags, ControlFlags
from tiltlm.cli.flags import AsJson, Chat, EngineFlags, SamplingFlags, check_plot, parse_renames, with_flag_groups
from tiltlm.cli.reports import tuning_lines
from tiltlm.cli.terminal import printable, show_stages
from tiltlm_engine.base.errors import TiltError

TARGET_SAMPLES, MAX_PROMPTS, MAX_SCALES = 48, 10_000, 32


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
    chat: Chat = False,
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
    multipliers, prompts = _parse_scales(scales), _read_prompts(path, chat)
    controls = steering.controls(attribute, chat)
    fields = {"n": math.ceil(TARGET_SAMPLES / len(prompts)), **sampling.request_fields(), "controls": controls}
    seeded = (prompt | {"seed": row_seed(sampling.seed or 0, index)} for index, prompt in enumerate(prompts))
    requests = [tiltlm.Request.from_dict(fields | prompt) for prompt in seeded]
    trials.tunable_controls(requests[0].controls)  # validates the flags before the model loads
    judge_options: dict[str, Any] = vars(judge) | {"rename": parse_renames(judge.rename)}
    with engine.load() as llm, show_stages() as stages:
        adapted = list(map(as_control, attribute.adapt_to_model(controls, llm)))
        requests = [replace(request, controls=adapted) for request in requests]
        result = report.tune(llm, requests, multipliers, stages.counter, **judge_options)
    print(json.dumps(result) if as_json else printable("\n".join(tuning_lines(result))))
    if plot:
        from tiltlm.cli.plots import plot_tuning

        plot_tuning(result, plot)


def _parse_scales(text: str) -> list[float]:
    try:
        scales = [float(part) for part in text.replace(",", " ").split()]
    except ValueError:
        scales = []
    if not (any(scales) and len(scales) <= MAX_SCALES and all(0 <= scale <= 1000 for scale in scales)):
        raise TiltError(f"--scales takes up to {MAX_SCALES} numbers from 0 to 1000, such as 0.5,1,2, not {text!r}")
    return scales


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
