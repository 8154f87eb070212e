"""`tiltlm explain`"""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tiltlm.cli.attribute_flags import AttributeFlags
from tiltlm.cli.flags import AsJson, Chat, ControlFlags, EngineFlags, check_plot, prompt_field, with_flag_groups
from tiltlm.cli.reports import aligned
from tiltlm.cli.terminal import printable
from tiltlm_engine.base.fields import Number, check


@with_flag_groups
def explain(
    prompt: Annotated[str, Argument(help="The text before the token.")],
    steering: ControlFlags,
    attribute: AttributeFlags,
    engine: EngineFlags,
    temperature: Annotated[float, Option(help="The higher temperature to show beside the controls.")] = 1.7,
    top: Annotated[int, Option(min=1, max=100, help="The likeliest tokens to take from each condition.")] = 10,
    chat: Chat = False,
    plot: Annotated[Path | None, Option(help="Also draw them, in a .png, .svg or .pdf file.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show how each control moves the next token's log-probabilities. With no control, NIWF is shown."""
    from tiltlm import Request, explanation

    given, controls = prompt_field(prompt, chat), steering.controls(attribute, chat) or [{"type": "niwf"}]
    Request.from_dict({**given, "controls": controls})  # a bad flag should not wait for the model
    check("temperature", temperature, Number, gt=0)
    check_plot(plot)
    with engine.load() as loaded:
        request = Request.from_dict({**given, "controls": attribute.fitted(controls, loaded)})
        report = {"prompt": prompt, **explanation.explanation(loaded, request, temperature, top)}
    rows = [["token", *report["conditions"]]]
    for token in report["tokens"]:
        rows.append([repr(token["text"]), *("-inf" if x is None else f"{x:.2f}" for x in token["logprobs"].values())])
    print(json.dumps(report) if as_json else printable("\n".join(aligned(rows))))
    if plot:
        explanation.plot(report, plot)
