"""`tiltlm summarize`"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tiltlm.cli.flags import AsJson, EngineFlags, Model, quiet_loading, with_flag_groups
from tiltlm.cli.samples import show
from tiltlm_engine.errors import TiltError
from tiltlm_engine.files import MAX_LINE, text_lines


@dataclass
class SummariserFlags(EngineFlags):
    model: Model = "facebook/bart-large-cnn"


@dataclass
class SearchFlags:
    num_beams: Annotated[int | None, Option(help="Default: the checkpoint's, as for the next three.")] = None
    length_penalty: Annotated[float | None, Option(help="Above 0 favours long summaries.")] = None
    max_tokens: Annotated[int | None, Option(help="The summary's tokens at most.")] = None
    min_tokens: Annotated[int | None, Option(help="And at least.")] = None


@with_flag_groups
def summarize(
    article: Annotated[Path, Argument(help="A text file; - is standard input.")],
    search: SearchFlags,
    engine: SummariserFlags,
    about: Annotated[list[str] | None, Option(help="A word or phrase of the article to take up. Repeatable.")] = None,
    niwf_corpus: Annotated[str | None, Option(metavar="PAGE", help="A text about the topic, for NIWF.")] = None,
    niwf_form: Annotated[str | None, Option(help="log, or the paper's additive. Default: log.")] = None,
    strength: Annotated[float | None, Option(help="Of either bias.")] = None,
    compare: Annotated[bool, Option("--compare", help="Also print the plain summary.")] = False,
    truncate: Annotated[bool, Option("--truncate", help="Take the beginning of too long an article.")] = False,
    as_json: AsJson = False,
) -> None:
    """Summarise an article with an encoder-decoder model, with a focus on a topic."""
    from tiltlm.summaries import Summariser, focus, readable
    from tiltlm_engine.request import Request

    controls = focus(about or (), niwf_corpus, niwf_form, strength)
    if (niwf_form and not niwf_corpus) or (not controls and (compare or strength is not None)):
        raise TiltError("--niwf-form needs --niwf-corpus, and --compare and --strength need that or --about")
    text, options = _article(article), vars(engine).copy()
    quiet_loading()
    summariser = Summariser(options.pop("model"), **options)
    with summariser.engine as loaded:
        prompt = summariser.prompt(text, truncate)
        fields = summariser.fields({name: value for name, value in vars(search).items() if value is not None})
        requests = [Request(prompt, id=0, controls=own, **fields) for own in [controls, *[[]] * compare]]
        loaded._loop.prepare(requests[0])  # a refusal should not wait for the plain summary
        focused, *plain = (done for _, [done] in sorted(loaded._completed(requests)))
    for error in filter(None, (done.error for done in (focused, *plain))):
        raise error
    if as_json:
        print(json.dumps(focused.to_dict() | ({"unsteered": plain[0].to_dict()} if compare else {})))
        return
    for label, done in [("plain    ", plain[0]), ("focused  ", focused)] if compare else [("", focused)]:
        show(label, "", [(readable(done.text), False)])


def _article(path: Path) -> str:
    """As one line, which is how these models saw articles; and a wrapped line's end must not end a sentence."""
    words: list[str] = []
    size = 0
    with text_lines(Path("/dev/stdin") if str(path) == "-" else path) as lines:
        for line in lines:
            if (size := size + len(line)) > MAX_LINE:
                raise TiltError(f"it is longer than {MAX_LINE:,} characters")
            words += line.split()
        if not words:
            raise TiltError("it is empty")
    return " ".join(words)
