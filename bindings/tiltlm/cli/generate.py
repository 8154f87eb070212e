"""`tiltlm generate`"""

import json
import re
import secrets
import sys
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import tiltlm
from tiltlm.cli.attribute_flags import AttributeFlags
from tiltlm.cli.flags import Chat, ControlFlags, EngineFlags, SamplingFlags, prompt_field, with_flag_groups
from tiltlm.cli.terminal import Piece, show_sample
from tiltlm_engine.base.errors import TiltError

if TYPE_CHECKING:
    from tiltlm_engine.text.vocabulary import Vocabulary


@with_flag_groups
def generate(
    prompts: Annotated[list[str], Argument(metavar="PROMPT...", help="Each is continued on its own.")],
    steering: ControlFlags,
    attribute: AttributeFlags,
    sampling: SamplingFlags,
    engine: EngineFlags,
    chat: Chat = False,
    compare: Annotated[bool, Option("--compare", help="Also show unsteered text, with the same seed.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print one JSON record a sample.")] = False,
) -> None:
    """Print steered text."""
    from tiltlm.engine import all_samples, core_of
    from tiltlm_engine.requests.request import Request, unsteered

    controls = steering.controls(attribute, chat)
    if compare and not controls:
        raise TiltError("--compare needs a control, such as --niwf")
    fields = {"seed": secrets.randbits(32), "trace": sys.stdout.isatty() and not as_json, **sampling.fields()}
    inputs = [{**prompt_field(text, chat), **fields, "id": place} for place, text in enumerate(prompts)]
    Request.from_dict({**inputs[0], "controls": controls})  # a bad flag should not wait for the model
    with engine.load() as loaded:
        controls = attribute.fitted(controls, loaded)
        requests = [Request.from_dict({**given, "controls": controls}) for given in inputs]
        completions = all_samples(loaded, requests + [unsteered(request) for request in requests if compare])
        checkpoint, vocabulary = core_of(loaded).generation, core_of(loaded).vocabulary
    continues = not chat and checkpoint.decoder_start is None
    count = len(prompts) * requests[0].n
    steered, plain = completions[:count], completions[count:]

    for place, sample in enumerate(steered):
        if as_json:
            print(json.dumps(sample.to_dict() | ({"unsteered": plain[place].to_dict()} if compare else {})))
            continue
        if place:
            print()
        for label, shown in [("unsteered  ", plain[place]), ("steered    ", sample)] if compare else [("", sample)]:
            show_sample(label, shown.prompt if continues else "", _pieces(shown, vocabulary, chat))


def _pieces(sample: "tiltlm.Completion", vocabulary: "Vocabulary", chat: bool) -> list[Piece]:
    from tiltlm_engine.text.detokenizer import Detokenizer

    if not sample.trace:
        return [(sample.text, False)]
    stream = Detokenizer(vocabulary, () if chat else vocabulary.tokenizer.encode(sample.prompt), ())
    changed: list[bool] = []  # for each character
    for token, choice in zip(sample.token_ids, sample.trace, strict=True):
        changed += [choice.winner == "steered"] * len(stream.push(token))
    found = re.finditer(r"\w+(?:['’]\w+)*|\W", sample.text)
    return [(word[0], not word[0].isspace() and any(changed[word.start() : word.end()])) for word in found]
