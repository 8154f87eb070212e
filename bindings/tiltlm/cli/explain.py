"""The `tiltlm explain` command: shows how each control, such as NIWF (a rare-word bias), changes the next logprobs."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tiltlm.cli.control_flags import AttributeFlags, ControlFlags
from tiltlm.cli.flags import AsJson, Chat, EngineFlags, check_plot, prompt_field, with_flag_groups
from tiltlm.cli.reports import align_columns
from tiltlm.cli.terminal import printable
from tiltlm_engine.base.fields import Number, check


@with_flag_groups
def explain(
    prompt: Annotated[str, Argument(help="The text before the token.")],
    steering: ControlFlags,  # the flags of logit biases, vectors, guidance and constraints
    attribute: AttributeFlags,  # the flags that steer toward a sentiment, a classifier's label or a topic
    engine: EngineFlags,
    # A column (condition) with no control and this temperature shows what merely raising the temperature would do.
    temperature: Annotated[float, Option(help="The higher temperature to show beside the controls.")] = 1.7,
    top: Annotated[int, Option(min=1, max=100, help="The likeliest tokens to take from each condition.")] = 10,
    chat: Chat = False,
    plot: Annotated[Path | None, Option(help="Also draw them, in a .png, .svg or .pdf file.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show how each control moves the next token's log-probabilities. With no control, NIWF is shown."""
    from tiltlm import Request, explanation

    fields, controls = prompt_field(prompt, chat), steering.controls(attribute, chat) or [{"type": "niwf"}]
    Request.from_dict({**fields, "controls": controls})  # validates the flags before the model loads
    check("temperature", temperature, Number, gt=0)
    check_plot(plot)
    with engine.load() as llm:
        request = Request.from_dict({**fields, "controls": attribute.adapt_to_model(controls, llm)})
        report = {"prompt": prompt, **explanation.explain_next_token(llm, request, temperature, top)}
    rows = [["token", *report["conditions"]]]
    for token in report["tokens"]:
        logprobs = ("-inf" if logprob is None else f"{logprob:.2f}" for logprob in token["logprobs"].values())
        rows.append([repr(token["text"]), *logprobs])
    print(json.dumps(report) if as_json else printable("\n".join(align_columns(rows))))
    if plot:
        explanation.plot(report, plot)
