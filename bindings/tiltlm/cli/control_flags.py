"""The command-line flags that steer generation, and their conversion to controls as JSON objects."""

import logging
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import tiltlm
from tiltlm.cli.flags import Plugins, drop_none, flag_name, flags_from_fields, parse_json_flag
from tiltlm.plugins import import_plugin
from tiltlm.word_lists import read_phrases, read_words
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.base.fields import declared_fields
from tiltlm_engine.base.files import format_suffix, open_lines
from tiltlm_engine.base.tables import log_guess
from tiltlm_engine.controls.lookahead.params import LookaheadParams
from tiltlm_engine.controls.pplm.params import PPLMParams

PPLM_VARIANTS = {"pplm": None, "pplm-ft": "fixed", "pplm-dt": "dynamic"}  # each one's `threshold` field
SENTIMENTS = ("positive", "negative")
MAX_DEFAULT_STRENGTH = 3  # above it, a vector writes nonsense, so --strength was meant for another method
LIST_SUFFIXES = ".txt", ".csv", ".tsv", ".json", ".jsonl", ".parquet"
PresetFile = Annotated[
    Path | None,
    Option(metavar="FILE", help="A system prompt, controls and settings. Other flags win, or add controls."),
]
_MethodParamFlags: Any = flags_from_fields(LookaheadParams, PPLMParams)


@dataclass
class AttributeFlags(_MethodParamFlags):
    sentiment: Annotated[str | None, Option(help="Steer toward positive or negative text.")] = None
    method: Annotated[str | None, Option(help="steer, lookahead, valence, pplm, pplm-ft or pplm-dt.")] = None
    head: Annotated[str | None, Option(help="A head's file. Default: the packaged sentiment head.")] = None
    label: Annotated[str | None, Option(help="The head's label to steer toward, or its index.")] = None
    bag: Annotated[list[Path] | None, Option(help="A topic for PPLM: a file with a word a line. Repeatable.")] = None
    word: Annotated[list[str] | None, Option(help="A word of PPLM's topic. Repeatable.")] = None
    target: Annotated[str | None, Option(help="A threshold's direction, where the label does not give it.")] = None
    lexicon: Annotated[str | None, Option(help="A table of words and valences. Default: the embedded one.")] = None
    lexicon_column: Annotated[str | None, Option(help="Its column of valences, by name or number.")] = None

    def controls(self) -> list[dict[str, Any]]:
        """Returns the one control that steers toward the flags' sentiment, label or words, if any flag is set."""
        fields = drop_none(vars(self))
        if column := fields.pop("lexicon_column", None):
            if not self.lexicon:
                raise TiltError("--lexicon-column needs --lexicon")
            fields["lexicon"] += f"#{column}"
        if not fields:
            return []
        if not fields.keys() & {"sentiment", "head", "label", "bag", "word"}:
            raise TiltError(f"{flag_name(next(iter(fields)))} needs --sentiment, --label, --bag or --word")
        sentiment, method = fields.pop("sentiment", "").lower(), fields.pop("method", "").lower()
        if self.sentiment is not None and sentiment not in SENTIMENTS:
            raise TiltError(f"--sentiment must be positive or negative, not {self.sentiment!r}")
        method = method or next((name for name in METHOD_FIELDS if fields.keys() <= METHOD_FIELDS[name]), "pplm")
        if method not in METHOD_FIELDS:
            raise TiltError(f"--method must be one of {', '.join(METHOD_FIELDS)}, not {self.method!r}")
        if unsupported := fields.keys() - METHOD_FIELDS[method]:
            raise TiltError(f"{flag_name(min(unsupported))} does not apply to --method {method}")
        if method == "steer":
            return [{"type": "steer", "vector": "sentiment", "strength": 1 if sentiment == "positive" else -1}]
        implied = {name: sentiment for name in ("label", "target") if sentiment and name in METHOD_FIELDS[method]}
        fields = implied | fields
        if method not in PPLM_VARIANTS:
            return [{"type": method, **fields}]
        if words := fields.pop("word", []) + [word for path in fields.pop("bag", []) for word in read_words(path)]:
            fields["words"] = words
        # With a threshold, PPLM keeps a steered token only if it has more of the sentiment than an unsteered one.
        return [{"type": "pplm", **fields} | ({"threshold": PPLM_VARIANTS[method]} if PPLM_VARIANTS[method] else {})]

    def adapt_to_model(self, controls: list[dict[str, Any]], engine: "tiltlm.Engine") -> list[dict[str, Any]]:
        """If --sentiment is given alone and a vector cannot steer the model, steers with a lexicon instead."""
        from tiltlm.engine import core_of

        if not self.is_default_sentiment or core_of(engine).assets.traits:
            return controls
        logging.getLogger("tiltlm").info("no vector can steer this model, so --sentiment uses --method valence")
        index = next(index for index, control in enumerate(controls) if control["type"] == "steer")
        [valence] = replace(self, method="valence").controls()
        if (scale := abs(controls[index]["strength"])) != 1:
            valence["strength"] = scale * tiltlm.Valence.strength
        return [*controls[:index], valence, *controls[index + 1 :]]

    @property
    def is_default_sentiment(self) -> bool:
        """Whether --sentiment is given with no flag that chooses a method."""
        return bool(self.sentiment) and self == AttributeFlags(self.sentiment)


@dataclass
class MultiLabelFlags(AttributeFlags):
    sentiment: Annotated[list[str] | None, Option(help="positive or negative. Give both to run each row twice.")] = None  # type: ignore[assignment]
    label: Annotated[list[str] | None, Option(help="The head's label, or its index. Repeat it to run each.")] = None  # type: ignore[assignment]

    def split_by_label(self) -> dict[str, AttributeFlags]:
        """Returns {label: flags} for each value of a repeated --sentiment or --label, or else {"": flags}."""
        values = {name: list(dict.fromkeys(getattr(self, name) or [None])) for name in ("sentiment", "label")}
        first = AttributeFlags(**vars(self) | {name: values[name][0] for name in values})
        repeated = [name for name in values if len(values[name]) > 1]
        if repeated and self.sentiment and self.label:
            raise TiltError("--sentiment and --label cannot be given together when one of them is repeated")
        return {label: replace(first, **{name: label}) for name in repeated for label in values[name]} or {"": first}


LOOKAHEAD_FIELDS = {"head", "label", *declared_fields(LookaheadParams)}
PPLM_FIELDS = vars(AttributeFlags()).keys() - declared_fields(LookaheadParams)
# With no --method, the first that has all the given flags is used.
METHOD_FIELDS = {"steer": set[str](), "lookahead": LOOKAHEAD_FIELDS, "valence": {"target", "lexicon"}}
METHOD_FIELDS |= dict.fromkeys(PPLM_VARIANTS, PPLM_FIELDS)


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
        list[str] | None, Option(metavar="NAME[:STRENGTH]", help="Steer with this trait or file. Repeatable.")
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

    def __post_init__(self) -> None:
        for module in self.plugin or ():  # first, since a preset may use their controls too
            import_plugin(module)

    def controls(self, attribute: AttributeFlags, chat: bool = False) -> list[dict[str, Any]]:
        """Returns all the flags' controls. In a chat, --against becomes a user message."""
        if bool(self.ppmi_corpus) != bool(self.context):
            raise TiltError("--ppmi CORPUS and --context WORD go together")
        if attribute.is_default_sentiment and abs(self.strength or 0) > MAX_DEFAULT_STRENGTH:
            advice = "add --method lookahead or --method valence if you meant one of those, or --method steer to insist"
            raise TiltError(f"--sentiment uses a vector, whose usual strength is 1, not {self.strength:g}; {advice}")
        attributes, vectors = attribute.controls(), list(map(_parse_vector_flag, self.vector or ()))
        against = [{"role": "user", "content": self.against}] if chat and self.against else self.against
        guidance: list[dict[str, Any]] = [] if against is None else [{"type": "guidance", "against": against}]
        controls = []
        if self.niwf or self.niwf_corpus or self.niwf_form:  # NIWF is a bias toward rare words; its form is the formula
            controls.append(drop_none({"type": "niwf", "corpus": self.niwf_corpus, "form": self.niwf_form}))
        if self.ppmi_corpus:  # PPMI is a bias toward words that occur together with the context's
            controls.append({"type": "ppmi", "corpus": self.ppmi_corpus, "context": self.context})
        unscaled = [control for control in vectors if "strength" not in control]
        takes_strength = (
            [control for control in attributes if control["type"] != "pplm"] or unscaled or guidance or controls
        )
        takes_once = controls + [control for control in attributes if control["type"] == "valence"]
        if (self.strength is not None and not takes_strength) or (self.once is not None and not takes_once):
            raise TiltError("--strength and --once need a control that takes them, such as --niwf or --ppmi")
        for control in takes_strength if self.strength is not None else ():
            control["strength"] = control.get("strength", 1) * self.strength  # a vector toward "negative" starts at -1
        for control in takes_once:
            control |= drop_none({"once": self.once})  # `once`: no bonus for a word that is already in the text
        if self.logit_bias:
            controls.append({"type": "logit_bias", "bias": dict(map(_parse_logit_bias, self.logit_bias))})
        controls += attributes + vectors + guidance + self._mask_controls()
        return controls + [parse_json_flag("control", text) for text in self.control or ()]

    def _mask_controls(self) -> list[dict[str, Any]]:
        """Returns the ban and constraint controls. Files are inlined, so that a batch job detects changes to them."""
        paths = drop_none({"json_schema": self.json_schema, "grammar": self.grammar})
        files = {name: _read_constraint_file(path) for name, path in paths.items()}
        rule = drop_none({"regex": self.regex, "choices": self.choice or None, **files})
        if len(rule) > 1:
            raise TiltError("give one of --json-schema, --regex, --choice and --grammar")
        phrases = [phrase for entry in self.ban or () for phrase in _read_banned_phrases(entry)]
        return [{"type": "ban", "phrases": phrases}] * bool(phrases) + [{"type": "constraint", **rule}] * bool(rule)


def _parse_vector_flag(text: str) -> dict[str, Any]:
    """Returns the steer control for FILE[:STRENGTH]. An existing path wins, since a path may contain colons."""
    match = re.fullmatch(r"(.+):([+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?)", text)
    if match and not Path(text).exists():
        return {"type": "steer", "vector": match[1], "strength": float(match[2])}
    return {"type": "steer", "vector": text}


def _read_banned_phrases(entry: str) -> list[str]:
    """Returns the phrases in the file that a --ban entry names, or else the entry itself."""
    path = Path(entry.rpartition("#")[0] or entry)
    if os.path.exists(path) and not path.is_dir():
        phrases = read_phrases(Path(entry))
        log_guess(entry, f"its {len(phrases):,} entries as banned phrases")
        return phrases
    if path.name and format_suffix(path) in LIST_SUFFIXES:
        raise TiltError(f"--ban {entry}: there is no such file; to ban that text itself, use --control")
    return [entry]


def _parse_logit_bias(text: str) -> tuple[int, float]:
    try:
        token, bias = text.split("=")
        return int(token), float(bias)
    except ValueError:
        raise TiltError(f"--logit-bias takes a token id and a number, such as 198=-5, not {text!r}") from None


def _read_constraint_file(path: Path) -> str:
    from tiltlm_engine.controls.constraint.control import MAX_BYTES

    text = ""
    with open_lines(path) as lines:
        for line in lines:
            if len(text := text + line) > MAX_BYTES:  # the control rejects it, so the rest is not needed
                break
    return text
