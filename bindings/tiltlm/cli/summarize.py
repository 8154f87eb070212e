"""The `tiltlm summarize` command: an encoder-decoder's summary, which logit biases (NIWF, PPMI) focus on a topic."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tiltlm.cli.flags import AsJson, EngineFlags, Model, drop_none, hide_hf_bars, with_flag_groups
from tiltlm.cli.terminal import print_sample
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.base.files import MAX_LINE, open_lines


@dataclass
class SummariserFlags(EngineFlags):
    model: Model = "facebook/bart-large-cnn"


@dataclass
class BeamSearchFlags:
    num_beams: Annotated[int | None, Option(help="Default: the checkpoint's, as for the next three.")] = None
    length_penalty: Annotated[float | None, Option(help="Above 0 favours long summaries.")] = None
    max_tokens: Annotated[int | None, Option(help="The summary's tokens at most.")] = None
    min_tokens: Annotated[int | None, Option(help="And at least.")] = None


@with_flag_groups
def summarize(
    article: Annotated[Path, Argument(help="A text file; - is standard input.")],
    search: BeamSearchFlags,
    engine: SummariserFlags,
    # `about` is a topic for PPMI to favour; by default its strength is raised until the summary mentions the topic.
    about: Annotated[list[str] | None, Option(help="A word or phrase of the article to take up. Repeatable.")] = None,
    # NIWF favours the rarer words of a text file (PAGE). Its form is the formula: ours (log), or the published one.
    niwf_corpus: Annotated[str | None, Option(metavar="PAGE", help="A text about the topic, for NIWF.")] = None,
    niwf_form: Annotated[str | None, Option(help="log, or the paper's additive. Default: log.")] = None,
    strength: Annotated[
        float | None, Option(help="Default: NIWF's own; for --about, the lowest that names it.")
    ] = None,
    # `grounded` masks every token that is neither likely nor the next one of a sentence copied from the article.
    grounded: Annotated[bool | None, Option(help="Let the bias act only by copying. Default: with --about.")] = None,
    compare: Annotated[bool, Option("--compare", help="Also print the plain summary.")] = False,
    truncate: Annotated[bool, Option("--truncate", help="Take the beginning of too long an article.")] = False,
    as_json: AsJson = False,
) -> None:
    """Summarise an article with an encoder-decoder model, with a focus on a topic."""
    from tiltlm.summaries import Summariser, clean_summary
    from tiltlm_engine.controls.builtin import PPMI, Control, Grounded, as_control

    if (niwf_form and not niwf_corpus) or (not (about or niwf_corpus) and (compare or strength is not None)):
        raise TiltError("--niwf-form needs --niwf-corpus, and --compare and --strength need that or --about")
    controls: list[Control] = [Grounded()] if (bool(about) if grounded is None else grounded) else []
    if niwf_corpus:
        controls.append(as_control({"type": "niwf", "corpus": niwf_corpus, "form": niwf_form, "strength": strength}))
    if about and strength is not None:
        controls.append(PPMI("prompt", about, strength=strength))
    fields = drop_none(vars(search))
    text, options = read_article(article), vars(engine).copy()
    hide_hf_bars()
    summariser = Summariser(options.pop("model"), **options)
    with summariser.engine:
        prompt = summariser.build_prompt(text, truncate)
        if about and strength is None:
            focused, strength = summariser.summarise_about(prompt, about, controls, fields)
        else:
            focused = summariser.summarise(prompt, controls, fields)[0]
        plain = summariser.summarise(prompt, [], fields)[0] if compare else None
    if as_json:
        baseline = {"unsteered": plain.to_dict()} if plain else {}
        print(json.dumps(focused.to_dict() | {"strength": strength} | baseline))
        return
    for label, summary in [("plain    ", plain), ("focused  ", focused)] if plain else [("", focused)]:
        print_sample(label, "", [(clean_summary(summary.text), False)])


def read_article(path: Path) -> str:
    """Returns the text as one line, as these models saw articles, so that a wrapped line does not end a sentence."""
    words: list[str] = []
    size = 0
    with open_lines(path) as lines:
        for line in lines:
            if (size := size + len(line)) > MAX_LINE:
                raise TiltError(f"it is longer than {MAX_LINE:,} characters")
            words += line.split()
        if not words:
            raise TiltError("it is empty")
    return " ".join(words)
