"""`tiltlm generate`"""

import json
import secrets
from typing import TYPE_CHECKING, Annotated

from rich.console import Console
from rich.text import Text
from typer import Argument, Option

from tiltlm.cli.flags import ControlFlags, EngineFlags, SamplingFlags, with_flag_groups
from tiltlm.cli.terminal import printable
from tiltlm_engine.errors import TiltError

if TYPE_CHECKING:
    from tiltlm_engine.results import Completion


@with_flag_groups
def generate(
    prompts: Annotated[list[str], Argument(metavar="PROMPT...", help="Each is continued on its own.")],
    steering: ControlFlags,
    sampling: SamplingFlags,
    engine: EngineFlags,
    chat: Annotated[bool, Option("--chat", help="Make the prompt a user's turn.")] = False,
    compare: Annotated[bool, Option("--compare", help="Also show unsteered text, with the same seed.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print one JSON record a sample.")] = False,
) -> None:
    """Print steered text."""
    from tiltlm_engine.request import Request

    controls = steering.controls()
    if compare and not controls:
        raise TiltError("--compare needs a control, such as --niwf")
    fields = {"seed": secrets.randbits(32), **sampling.fields()}
    inputs = [{"messages": [{"role": "user", "content": text}]} if chat else {"prompt": text} for text in prompts]
    requests = [
        Request.from_dict({**given, **fields, "id": place, "controls": used})
        for used in ([controls, []] if compare else [controls])
        for place, given in enumerate(inputs)
    ]
    with engine.load() as loaded:
        ended = {}
        for place, samples in loaded._completed(requests):
            if samples[0].error:
                raise samples[0].error
            ended[place] = samples
    completions = [sample for place in sorted(ended) for sample in ended[place]]
    count = len(prompts) * requests[0].n
    steered, plain = completions[:count], completions[count:]

    for place, sample in enumerate(steered):
        if as_json:
            print(json.dumps(sample.to_dict() | ({"unsteered": plain[place].to_dict()} if compare else {})))
            continue
        if place:
            print()
        if compare:
            _show("unsteered  ", plain[place], chat)
        _show("steered    " if compare else "", sample, chat)


def _show(label: str, sample: "Completion", chat: bool) -> None:
    prompt, text = (printable(x).replace("\n", "\n" + " " * len(label)) for x in (sample.prompt, sample.text))
    Console(soft_wrap=True).print(Text.assemble((label, "bold"), ("" if chat else prompt, "dim"), text))
