"""The groups of flags that commands share."""

import dataclasses
import functools
import importlib.util
import inspect
import json
import os
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import tiltlm
from tiltlm.cli.attribute_flags import AttributeFlags
from tiltlm.cli.derived_flags import flags_of
from tiltlm.engine_args import EngineArgs
from tiltlm.figures import is_figure
from tiltlm.plugins import import_plugin
from tiltlm.word_lists import read_phrases
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.base.files import check_output, format_suffix, text_lines
from tiltlm_engine.base.tables import tell_guess
from tiltlm_engine.requests.sampling_params import SamplingParams

DEFAULT_MODEL = "openai-community/gpt2"
LIST_SUFFIXES = ".txt", ".csv", ".tsv", ".json", ".jsonl", ".parquet"
PLOT_TYPES = ".png", ".svg", ".pdf"
Model = Annotated[str, Option("--model", "-m", help="A name on Hugging Face, or a folder.")]
Revision = Annotated[str | None, Option(help="The model's commit, tag or branch on Hugging Face.")]
Device = Annotated[str | None, Option(help="cpu, cuda or cuda:N. Default: CUDA if there is one.")]
Plugins = Annotated[list[str] | None, Option(metavar="MODULE", help="A module or .py file with controls.")]
IgnoreTools = Annotated[bool, Option("--ignore-tools", help="Answer a chat as if it offered no tools.")]
Chat = Annotated[bool, Option("--chat", help="Make each prompt a user's turn.")]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object.")]


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Let a command take a dataclass of flags as one parameter."""
    own = inspect.signature(command).parameters
    groups: dict[str, Any] = {name: p.annotation for name, p in own.items() if dataclasses.is_dataclass(p.annotation)}
    flat = [p for name, p in own.items() if name not in groups]
    flat += [p for group in groups.values() for p in inspect.signature(group).parameters.values()]

    @functools.wraps(command)
    def run(**flags: Any) -> None:
        for name, group in groups.items():
            flags[name] = group(**{field.name: flags.pop(field.name) for field in dataclasses.fields(group)})
        command(**flags)

    run.__signature__ = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in flat])  # type: ignore[attr-defined]
    run.__annotations__ = {p.name: p.annotation for p in flat}
    return run


_Engine: Any = flags_of(EngineArgs, skip=["allow_paths"])
_Sampling: Any = flags_of(SamplingParams)


@dataclass
class EngineFlags(_Engine):
    model: Model = DEFAULT_MODEL
    revision: Revision = None

    def load(self) -> "tiltlm.Engine":
        quiet_loading()
        return tiltlm.Engine(**vars(self))


@dataclass
class SamplingFlags(_Sampling):
    response_format: Annotated[str | None, Option(metavar="JSON", help='As OpenAI\'s: {"type": "json_object"}.')] = None

    def fields(self) -> dict[str, Any]:
        given = given_flags(vars(self))
        return given | {x: _json(x, given[x]) for x in ("chat_template_kwargs", "response_format") if x in given}


@dataclass
class ControlFlags:
    niwf: Annotated[bool, Option("--niwf", help="Steer toward rare, specific words.")] = False
    niwf_corpus: Annotated[str | None, Option(help="NIWF, counted on this index or text.")] = None
    niwf_form: Annotated[str | None, Option(help="NIWF in this form: log or additive.")] = None
    ppmi_corpus: Annotated[
        str | None, Option("--ppmi", help="Steer toward --context's topic in this index or text, or in 'prompt'.")
    ] = None
    context: Annotated[list[str] | None, Option(help="A word or phrase of the topic. Repeatable.")] = None
    vector: Annotated[
        list[str] | None, Option(metavar="FILE[:STRENGTH]", help="Steer with this vector. Repeatable.")
    ] = None
    against: Annotated[str | None, Option(help="Steer away from what this prompt would give.")] = None
    strength: Annotated[
        float | None, Option(help="Of the first given: --sentiment or --label, --vector, --against, NIWF and PPMI.")
    ] = None
    once: Annotated[bool | None, Option(help="No bonus for a word already in the text. Default: on.")] = None
    logit_bias: Annotated[list[str] | None, Option(metavar="ID=BIAS", help="Bias one token. Repeatable.")] = None
    ban: Annotated[list[str] | None, Option(metavar="PHRASE|FILE", help="Keep it out of the text. Repeatable.")] = None
    json_schema: Annotated[Path | None, Option(metavar="FILE", help="Write JSON that fits this schema.")] = None
    regex: Annotated[str | None, Option(help="Write text that matches this regular expression.")] = None
    choice: Annotated[list[str] | None, Option(help="Write one of these texts. Repeatable.")] = None
    grammar: Annotated[Path | None, Option(metavar="FILE", help="Write text in this Lark or GBNF grammar.")] = None
    control: Annotated[list[str] | None, Option(metavar="JSON", help="Any control, in full. Repeatable.")] = None
    plugin: Plugins = None

    def controls(self, attribute: AttributeFlags, chat: bool = False) -> list[dict[str, Any]]:
        """The controls as JSON objects. This also imports the plug-ins. In a chat, --against is a user's turn."""
        if bool(self.ppmi_corpus) != bool(self.context):
            raise TiltError("--ppmi CORPUS and --context WORD go together")
        aimed, vectors = attribute.controls(), list(map(_vector_control, self.vector or ()))
        against = [{"role": "user", "content": self.against}] if chat and self.against else self.against
        guided: list[dict[str, Any]] = [] if against is None else [{"type": "guidance", "against": against}]
        controls = []
        if self.niwf or self.niwf_corpus or self.niwf_form:
            controls.append(given_flags({"type": "niwf", "corpus": self.niwf_corpus, "form": self.niwf_form}))
        if self.ppmi_corpus:
            controls.append({"type": "ppmi", "corpus": self.ppmi_corpus, "context": self.context})
        unscaled = [x for x in vectors if "strength" not in x]
        with_strength = [x for x in aimed if x["type"] != "pplm"] or unscaled or guided or controls
        with_once = controls + [x for x in aimed if x["type"] == "valence"]
        if (self.strength is not None and not with_strength) or (self.once is not None and not with_once):
            raise TiltError("--strength and --once need --niwf or --ppmi, or a --method that has them")
        for control in with_strength if self.strength is not None else ():
            control["strength"] = control.get("strength", 1) * self.strength  # --method steer has the sentiment's sign
        for control in with_once:
            control |= given_flags({"once": self.once})
        if self.logit_bias:
            controls.append({"type": "logit_bias", "bias": dict(map(_bias_entry, self.logit_bias))})
        for module in self.plugin or ():
            import_plugin(module)
        return controls + aimed + vectors + guided + self._masks() + [_json("control", x) for x in self.control or ()]

    def _masks(self) -> list[dict[str, Any]]:
        """A file's content stands in the control, so that a job knows when it changes."""
        files = {name: _rule_in(path) for name in ("json_schema", "grammar") if (path := getattr(self, name))}
        rule = given_flags({"regex": self.regex, "choices": self.choice or None, **files})
        if len(rule) > 1:
            raise TiltError("give one of --json-schema, --regex, --choice and --grammar")
        phrases = [phrase for given in self.ban or () for phrase in _banned(given)]
        return [{"type": "ban", "phrases": phrases}] * bool(phrases) + [{"type": "constraint", **rule}] * bool(rule)


def prompt_field(text: str, chat: bool) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": text}]} if chat else {"prompt": text}


def quiet_loading() -> None:
    from transformers.utils import logging

    if not sys.stderr.isatty():
        logging.disable_progress_bar()


def check_plot(path: Path | None) -> None:
    if path and (path.suffix.lower() not in PLOT_TYPES or not path.parent.is_dir()):
        raise TiltError(f"--plot needs a {', '.join(PLOT_TYPES)} file in a folder that exists, not {path}")
    if path and not importlib.util.find_spec("matplotlib"):
        raise TiltError("--plot needs matplotlib; install tiltlm with its `eval` extra")
    if path:
        check_output(path, "an image", is_figure)


def renamings(entries: list[str] | None) -> dict[str, str]:
    """The new name of each old one, in lower case."""
    parts = [entry.partition("=") for entry in entries or ()]
    if not all(old and new for old, _, new in parts):
        raise TiltError(f"--rename takes OLD=NEW, not {entries}")
    return {old.lower(): new for old, _, new in parts}


def given_flags(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _vector_control(text: str) -> dict[str, Any]:
    """A path may have colons of its own."""
    found = re.fullmatch(r"(.+):([+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?)", text)
    if found and not Path(text).exists():
        return {"type": "steer", "vector": found[1], "strength": float(found[2])}
    return {"type": "steer", "vector": text}


def _banned(given: str) -> list[str]:
    """A phrase, or a file that lists some."""
    path = Path(given.rpartition("#")[0] or given)
    if os.path.exists(path) and not path.is_dir():
        phrases = read_phrases(Path(given))
        tell_guess(given, f"its {len(phrases):,} entries as banned phrases")
        return phrases
    if path.name and format_suffix(path) in LIST_SUFFIXES:
        raise TiltError(f"--ban {given}: there is no such file; to ban that text itself, use --control")
    return [given]


def _bias_entry(text: str) -> tuple[int, float]:
    try:
        token, bias = text.split("=")
        return int(token), float(bias)
    except ValueError:
        raise TiltError(f"--logit-bias takes a token id and a number, such as 198=-5, not {text!r}") from None


def _rule_in(path: Path) -> str:
    from tiltlm_engine.controls.constraint.control import MAX_BYTES

    text = ""
    with text_lines(path) as lines:
        for line in lines:
            if len(text := text + line) > MAX_BYTES:  # enough for the control to refuse
                break
    return text


def _json(flag: str, text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise TiltError(f"--{flag.replace('_', '-')} {text!r} is not JSON: {error}") from None
