"""`tiltlm generate`"""

import json
import secrets
import sys
from typing import Annotated, Any

from typer import Argument, Option

from tiltlm.cli.attribute_flags import AttributeFlags
from tiltlm.cli.flags import ControlFlags, EngineFlags, SamplingFlags, with_flag_groups
from tiltlm.cli.samples import pieces, show
from tiltlm_engine.base.errors import TiltError


@with_flag_groups
def generate(
    prompts: Annotated[list[str], Argument(metavar="PROMPT...", help="Each is continued on its own.")],
    steering: ControlFlags,
    attribute: AttributeFlags,
    sampling: SamplingFlags,
    engine: EngineFlags,
    chat: Annotated[bool, Option("--chat", help="Make the prompt a user's turn.")] = False,
    compare: Annotated[bool, Option("--compare", help="Also show unsteered text, with the same seed.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print one JSON record a sample.")] = False,
) -> None:
    """Print steered text."""
    from tiltlm.engine import completed, core_of
    from tiltlm_engine.requests.request import Request, unsteered

    controls = steering.controls(attribute, chat)
    if compare and not controls:
        raise TiltError("--compare needs a control, such as --niwf")
    fields = {"seed": secrets.randbits(32), "trace": sys.stdout.isatty() and not as_json, **sampling.fields()}
    inputs = [{"messages": [{"role": "user", "content": text}]} if chat else {"prompt": text} for text in prompts]

    def build(used: list[dict[str, Any]]) -> list[Request]:
        shared = {**fields, "controls": used}
        return [Request.from_dict({**given, **shared, "id": place}) for place, given in enumerate(inputs)]

    build(controls)  # a bad flag should not wait for the model
    with engine.load() as loaded:
        requests = build(attribute.fitted(controls, loaded))
        continues = not chat and core_of(loaded).checkpoint.decoder_start is None
        ended, vocabulary = {}, core_of(loaded).vocabulary
        for place, samples in completed(loaded, requests + [unsteered(request) for request in requests if compare]):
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
        for label, shown in [("unsteered  ", plain[place]), ("steered    ", sample)] if compare else [("", sample)]:
            show(label, shown.prompt if continues else "", pieces(shown, vocabulary, chat))
