"""The `tiltlm generate` command: prints steered completions of the given prompts."""

import json
import re
import secrets
import sys
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import tiltlm
from tiltlm.cli.control_flags import AttributeFlags, ControlFlags, PresetFile
from tiltlm.cli.flags import Chat, EngineFlags, SamplingFlags, prompt_field, with_flag_groups
from tiltlm.cli.terminal import Piece, errors, print_sample
from tiltlm.cli.verify_flags import VerifyFlags
from tiltlm_engine.base.errors import TiltError

if TYPE_CHECKING:
    from tiltlm_engine.text.vocabulary import Vocabulary


@with_flag_groups
def generate(
    prompts: Annotated[list[str], Argument(metavar="PROMPT...", help="Each is continued on its own.")],
    steering: ControlFlags,
    attribute: AttributeFlags,
    verify: VerifyFlags,
    sampling: SamplingFlags,
    engine: EngineFlags,
    chat: Chat = False,
    system: Annotated[str | None, Option(help="A system turn before each prompt. It implies --chat.")] = None,
    preset: PresetFile = None,
    compare: Annotated[bool, Option("--compare", help="Also show unsteered text, with the same seed.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print one JSON record a sample.")] = False,
) -> None:
    """Print steered text."""
    from tiltlm.engine import core_of, generate_all
    from tiltlm.presets import Preset
    from tiltlm_engine.requests.request import Request, without_controls

    base = Preset.load(preset) if preset else Preset({})
    chat = chat or system is not None or base.needs_chat or bool(sampling.tools)
    controls = steering.controls(attribute, chat) + verify.controls()
    if compare and not (controls or base.controls):
        raise TiltError("--compare needs a control, such as --niwf")
    fields, fallbacks = (
        sampling.request_fields(),
        {"seed": secrets.randbits(32), "trace": sys.stdout.isatty() and not as_json},
    )
    inputs = [{**prompt_field(text, chat), **fields, "id": index} for index, text in enumerate(prompts)]
    for row in inputs if system is not None else ():
        row["messages"].insert(0, {"role": "system", "content": system})
    Request.from_dict(base.apply({**inputs[0], "controls": controls}))  # validates the flags before the model loads
    with engine.load() as llm:
        base, controls = base.checked(llm) if preset else base, attribute.adapt_to_model(controls, llm)
        requests = [Request.from_dict(fallbacks | base.apply({**row, "controls": controls})) for row in inputs]
        completions = generate_all(llm, requests + [without_controls(request) for request in requests if compare])
        shows_prompt = not chat and core_of(llm).generation.decoder_start is None
        vocabulary = core_of(llm).vocabulary
    num_samples = len(prompts) * requests[0].n
    steered, baselines = completions[:num_samples], completions[num_samples:]

    for index, sample in enumerate(steered):
        if as_json:
            print(json.dumps(sample.to_dict() | ({"unsteered": baselines[index].to_dict()} if compare else {})))
            continue
        if index:
            print()
        labelled = [("unsteered  ", baselines[index]), ("steered    ", sample)] if compare else [("", sample)]
        for label, completion in labelled:
            prompt = completion.prompt if shows_prompt else ""
            for line, (heading, pieces) in enumerate(_reply_parts(completion, vocabulary, chat)):
                print_sample((" " * len(label) if line else label) + heading, prompt, pieces)
        if sample.verified is False:
            errors.print(_describe_failure(sample))


def _describe_failure(sample: "tiltlm.Completion") -> str:
    best = "none had any text" if sample.verify_score is None else f"the best scored {sample.verify_score:.2f}"
    return f"not verified: {sample.attempts} attempt{'s' * (sample.attempts != 1)} failed, and {best}"


def _reply_parts(sample: "tiltlm.Completion", vocabulary: "Vocabulary", chat: bool) -> list[tuple[str, list[Piece]]]:
    """Returns the reasoning, the answer and each tool call that a sample has, with their headings."""
    parts = [("reasoning: ", [(sample.reasoning, False)])] if sample.reasoning else []
    if sample.text or not (sample.reasoning or sample.tool_calls):
        parts.append(("answer:    " if sample.reasoning else "", _mark_steered_words(sample, vocabulary, chat)))
    functions = (call["function"] for call in sample.tool_calls or ())
    return parts + [("tool call: ", [(f"{x['name']}({x['arguments']})", False)]) for x in functions]


def _mark_steered_words(sample: "tiltlm.Completion", vocabulary: "Vocabulary", chat: bool) -> list[Piece]:
    """Splits the text into (piece, changed) pairs, where `changed` marks words with a token that PPLM chose."""
    from tiltlm_engine.text.detokenizer import Detokenizer

    if not sample.trace:
        return [(sample.text, False)]
    detokenizer = Detokenizer(vocabulary, () if chat else vocabulary.tokenizer.encode(sample.prompt), ())
    written, changed = "", list[bool]()  # the whole output, and a flag for each of its characters
    for token, choice in zip(sample.token_ids, sample.trace, strict=True):
        written += (piece := detokenizer.push(token))
        changed += [bool(choice and choice.winner == "steered")] * len(piece)
    del changed[: max(written.rfind(sample.text), 0) if sample.reasoning else 0]  # the answer follows the reasoning
    words = re.finditer(r"\w+(?:['’]\w+)*|\W", sample.text)
    return [(word[0], not word[0].isspace() and any(changed[word.start() : word.end()])) for word in words]
