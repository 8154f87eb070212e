"""The flags that steer toward a sentiment, a head's label or a bag of words."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import tiltlm
from tiltlm.cli.derived_flags import flags_of
from tiltlm.word_lists import read_words
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.base.fields import declared
from tiltlm_engine.controls.lookahead.params import LookaheadParams
from tiltlm_engine.controls.pplm.params import PPLMParams

THRESHOLDS = {"pplm": None, "pplm-ft": "fixed", "pplm-dt": "dynamic"}
SENTIMENTS = ("positive", "negative")
_Methods: Any = flags_of(LookaheadParams, PPLMParams)


@dataclass
class AttributeFlags(_Methods):
    sentiment: Annotated[str | None, Option(help="Steer toward positive or negative text.")] = None
    method: Annotated[str | None, Option(help="lookahead, steer, valence, pplm, pplm-ft or pplm-dt.")] = None
    head: Annotated[str | None, Option(help="A head's file. Default: the packaged sentiment head.")] = None
    label: Annotated[str | None, Option(help="The head's label to steer toward, or its index.")] = None
    bag: Annotated[list[Path] | None, Option(help="A topic for PPLM: a file with a word a line. Repeatable.")] = None
    word: Annotated[list[str] | None, Option(help="A word of PPLM's topic. Repeatable.")] = None
    target: Annotated[str | None, Option(help="A threshold's direction, where the label does not give it.")] = None
    lexicon: Annotated[str | None, Option(help="A table of words and valences. Default: the embedded one.")] = None
    lexicon_column: Annotated[str | None, Option(help="Its column of valences, by name or number.")] = None

    def controls(self) -> list[dict[str, Any]]:
        """None or one, as JSON objects."""
        fields = {name: value for name, value in vars(self).items() if value is not None}
        if column := fields.pop("lexicon_column", None):
            if not self.lexicon:
                raise TiltError("--lexicon-column needs --lexicon")
            fields["lexicon"] += f"#{column}"
        if not fields:
            return []
        if not fields.keys() & {"sentiment", "head", "label", "bag", "word"}:
            raise TiltError(f"{_flag(next(iter(fields)))} needs --sentiment, --label, --bag or --word")
        sentiment, method = fields.pop("sentiment", "").lower(), fields.pop("method", "").lower()
        if self.sentiment is not None and sentiment not in SENTIMENTS:
            raise TiltError(f"--sentiment must be positive or negative, not {self.sentiment!r}")
        method = method or next((name for name, own in METHOD_FIELDS.items() if fields.keys() <= own), "pplm")
        if method not in METHOD_FIELDS:
            raise TiltError(f"--method must be one of {', '.join(METHOD_FIELDS)}, not {self.method!r}")
        if foreign := fields.keys() - METHOD_FIELDS[method]:
            raise TiltError(f"{_flag(min(foreign))} does not apply to --method {method}")
        if method == "steer":
            return [{"type": "steer", "vector": "sentiment", "strength": 1 if sentiment == "positive" else -1}]

        fields = {
            name: sentiment for name in ("label", "target") if sentiment and name in METHOD_FIELDS[method]
        } | fields
        if method not in THRESHOLDS:
            return [{"type": method, **fields}]
        if words := fields.pop("word", []) + [word for path in fields.pop("bag", []) for word in read_words(path)]:
            fields["words"] = words
        return [{"type": "pplm", **fields} | ({"threshold": THRESHOLDS[method]} if THRESHOLDS[method] else {})]

    def fitted(self, controls: list[dict[str, Any]], engine: "tiltlm.Engine") -> list[dict[str, Any]]:
        """On a model that has no head, a bare --sentiment takes valence in place of look-ahead."""
        from tiltlm.engine import core_of

        if self != AttributeFlags(self.sentiment) or not self.sentiment or core_of(engine).assets.packaged("head"):
            return controls
        logging.getLogger("tiltlm").info("this model has no packaged head, so --sentiment uses --method valence")
        place = next(place for place, control in enumerate(controls) if control["type"] == "lookahead")
        valence = controls[place] | {"type": "valence", "target": controls[place]["label"]}
        del valence["label"]
        return [*controls[:place], valence, *controls[place + 1 :]]


@dataclass
class SeveralAttributeFlags(AttributeFlags):
    sentiment: Annotated[list[str] | None, Option(help="positive or negative. Give both to run each row twice.")] = None  # type: ignore[assignment]
    label: Annotated[list[str] | None, Option(help="The head's label, or its index. Repeat it to run each.")] = None  # type: ignore[assignment]

    def each(self) -> dict[str, AttributeFlags]:
        """By label, or under "" if neither flag is repeated."""
        given = {name: list(dict.fromkeys(getattr(self, name) or [None])) for name in ("sentiment", "label")}
        plain = AttributeFlags(**vars(self) | {name: own[0] for name, own in given.items()})
        repeated = [name for name, own in given.items() if own[1:]]
        if repeated and self.sentiment and self.label:
            raise TiltError("--sentiment and --label cannot be given together when one of them is repeated")
        return {own: replace(plain, **{name: own}) for name in repeated for own in given[name]} or {"": plain}


LOOKAHEAD_FIELDS = {"head", "label", *declared(LookaheadParams)}
PPLM_FIELDS = vars(AttributeFlags()).keys() - declared(LookaheadParams)
# With no --method, the first that has all the given flags is used.
METHOD_FIELDS = {"lookahead": LOOKAHEAD_FIELDS, "valence": {"target", "lexicon"}, "steer": set[str]()}
METHOD_FIELDS |= dict.fromkeys(THRESHOLDS, PPLM_FIELDS)


def _flag(field: str) -> str:
    return "--" + field.replace("_", "-")
