"""Splits a chat reply, token by token, into its reasoning, its answer and its tool calls."""

import copy
import enum
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import regex

from tiltlm_engine.chat.formats import ReasoningFormat, ToolFormat
from tiltlm_engine.chat.tool_calls import Call, parse_calls
from tiltlm_engine.chat.tools import ToolChoice
from tiltlm_engine.text.detokenizer import REPLACEMENT_CHAR, Detokenizer, StopStrings
from tiltlm_engine.text.vocabulary import Vocabulary

TOKENS_AT_ONCE = 64  # of a finished reply, where they hold no marker
PROMPT_TAIL = 256  # characters, which hold all that a template writes of the reply


class Region(enum.Enum):
    OPENING = enum.auto()  # before a part, while it is not yet clear which
    REASONING = enum.auto()
    ANSWER = enum.auto()
    CALLS = enum.auto()  # lasts to the end of the reply


class Markers(NamedTuple):
    """What ends one region."""

    pattern: Any  # a compiled `regex`, whose group that matches is named after the next region
    special_tokens: Mapping[int, str]  # those that count as their names here. The others have no text


@functools.lru_cache(64)
def _markers(
    vocabulary: Vocabulary, reasoning: ReasoningFormat | None, tools: ToolFormat | None, has_reasoned: bool
) -> dict[Region, Markers]:
    syntax, call = reasoning or ReasoningFormat("", ""), tools.marker if tools else ""
    # Harmony's replies have any number of parts. In the others, reasoning comes only first.
    start = "" if has_reasoned and not syntax.answer_start else syntax.start
    late_call = rf"\s{{0,4}}(?:{call})" if tools and not tools.only_first else ""
    exits = {
        Region.OPENING: {"REASONING": start, "CALLS": call, "ANSWER": syntax.answer_start, "OPENING": syntax.filler},
        Region.REASONING: {"OPENING": syntax.end},
        Region.ANSWER: {"CALLS": late_call, "OPENING": syntax.answer_end},
        Region.CALLS: {},
    }
    markers = {}
    for region, patterns in exits.items():
        source = "|".join(f"(?P<{name}>{pattern})" for name, pattern in patterns.items() if pattern) or "(?!)"
        spelled = source.replace("\\", "")
        tokens = {x: name for x, name in vocabulary.special_names.items() if name in spelled or region is Region.CALLS}
        markers[region] = Markers(regex.compile(source, regex.DOTALL), tokens)
    return markers


class ReplyParser:
    """It can stand in for a `Detokenizer`. Its result does not depend on how the text is cut into tokens."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        prefix_ids: Sequence[int],
        stops: Sequence[str],
        reasoning: ReasoningFormat | None,
        tools: ToolFormat | None,
        choice: ToolChoice,
        response_template: Mapping[str, Any] | None,
    ) -> None:
        self._detokenizer, self._stops = Detokenizer(vocabulary, prefix_ids, ()), StopStrings(vocabulary, stops)
        self._vocabulary, self._reasoning_format, self._tools = vocabulary, reasoning, tools
        self._choice, self._response_template = choice, response_template
        self._markers = _markers(vocabulary, reasoning, tools, False)
        self.region, self.stopped = Region.OPENING, False
        self.after_marker = False  # whether a marker began the region, and not the first word of an answer
        self.reasoning, self.text, self.reasoning_tokens, self.calls = "", "", 0, list[Call]()
        self._held = ""  # what may be the start of a marker; or all of the calls
        self._reasoning_space = ""  # white space, which counts only if more reasoning follows
        self._skips_space = True  # at the start of the answer

    def resume(self, prompt: str, continued: str | None) -> None:
        """Finds the region in which the prompt ends. `continued` is the text of a last turn that the reply goes on."""
        syntax, tail = self._reasoning_format, (prompt[-PROMPT_TAIL:] if continued is None else continued).rstrip()
        if continued is not None:
            after_reasoning = regex.split(syntax.end, tail)[-1] if syntax else ""
            is_open = syntax and regex.search(syntax.start, after_reasoning)
            self.region, self._skips_space = Region.REASONING if is_open else Region.ANSWER, bool(is_open)
        elif syntax and regex.search(rf"(?:{syntax.start})\Z", tail):
            self.region = Region.REASONING
        elif syntax and regex.search(rf"(?:{syntax.end})\Z", tail):
            self._markers = _markers(self._vocabulary, syntax, self._tools, True)
            self._enter(Region.OPENING)

    @property
    def can_reason(self) -> bool:
        """Whether the reply is in its reasoning, or may go there next."""
        is_next = self.region is Region.OPENING and "REASONING" in self._markers[Region.OPENING].pattern.groupindex
        return is_next or self.region is Region.REASONING

    @property
    def is_settled(self) -> bool:
        """Whether every token so far is known to belong to its region, and not to a marker that is still incomplete."""
        is_unread = self.region is Region.OPENING and self._detokenizer.is_mid_character
        return self.region is Region.CALLS or not (is_unread or self._held.strip())

    def copy(self) -> "ReplyParser":
        other = copy.copy(self)
        other._detokenizer, other._stops = self._detokenizer.copy(), copy.copy(self._stops)
        return other

    def start_answer(self) -> None:
        """Takes all further text for the answer, whatever markers it may spell."""
        self.region, self._held, self._markers = Region.ANSWER, "", _markers(self._vocabulary, None, None, True)
        self._skips_space = False

    def push(self, token: int) -> None:
        self.reasoning_tokens += self.region is Region.REASONING
        marker = self._markers[self.region].special_tokens.get(token, "")
        self._feed(self._detokenizer.push(token) + marker)
        if self.region in (Region.OPENING, Region.ANSWER) and not marker and token in self._stops.placeholders:
            self._emit_held()
            self._add_answer(self._stops.placeholders[token])

    def push_all(self, tokens: list[int]) -> None:
        """The same as pushing each token, with no stop strings, in less time."""
        for start in range(0, len(tokens), TOKENS_AT_ONCE):
            run, markers, detokenizer = tokens[start : start + TOKENS_AT_ONCE], self._markers[self.region], None
            if self.region is not Region.OPENING and markers.special_tokens.keys().isdisjoint(run):
                text = (detokenizer := self._detokenizer.copy()).push(*run)
            if detokenizer and REPLACEMENT_CHAR not in text and not markers.pattern.search(self._held + text):
                self._detokenizer = detokenizer
                self.reasoning_tokens += len(run) * (self.region is Region.REASONING)
                self._feed(text)
            else:
                for token in run:
                    self.push(token)

    def finish(self, is_cut_off: bool) -> None:
        """Ends the reply, which fixes its `calls`. Malformed ones join the `text`."""
        if not self._stops.stopped:
            self._feed(self._detokenizer.flush())
            if self._tools and self.region is Region.CALLS:
                parsed = parse_calls(
                    self._held.lstrip(), self._tools, self._choice, self._response_template, is_cut_off
                )
                space, (self.calls, rest) = self._held.removesuffix(self._held.lstrip()), parsed
                self.text += self._stops.filter("", final=True) + (space * bool(self.text) + rest if rest else "")
            else:
                self._emit_held()
                self.text += self._stops.filter("", final=True)
        self.stopped |= self._stops.stopped

    def _feed(self, text: str) -> None:
        self._held += text
        while self.region is not Region.CALLS and not self.stopped:
            pattern, held = self._markers[self.region].pattern, self._held
            if self.region is Region.OPENING:
                if not (held := held.lstrip()):
                    return
                if not (match := pattern.match(held, partial=True)):
                    self.region, self.after_marker = Region.ANSWER, False
                    continue
            else:
                match = pattern.search(held) or pattern.search(held, partial=True)
                self._emit(held[: match.start() if match else None])
                self._held = held[match.start() :] if match else ""
            if not match or match.partial or self.stopped:
                return
            region = next(x for x in Region if match.groupdict().get(x.name) is not None)
            self._held = held[match.start() if region is Region.CALLS else match.end() :]
            if self.region is Region.REASONING:
                self._markers = _markers(self._vocabulary, self._reasoning_format, self._tools, True)
            self._enter(region)
        if self.region is Region.CALLS and self._choice.is_single and (tools := self._tools) and tools.end:
            is_closed = self._held.rstrip().endswith(tools.end)
            self.stopped = is_closed and bool(
                parse_calls(self._held, tools, self._choice, self._response_template, False)[0]
            )

    def _enter(self, region: Region) -> None:
        """An opening from which no marker leads is already the answer."""
        is_answer = region is Region.OPENING and not self._markers[region].pattern.groupindex
        self.region, self.after_marker = Region.ANSWER if is_answer else region, True

    def _emit_held(self) -> None:
        self._emit(self._held)
        self._held = ""

    def _emit(self, text: str) -> None:
        if self.region is not Region.REASONING:
            return self._add_answer(text)
        text = self._reasoning_space + text if self.reasoning else text.lstrip()
        self.reasoning, self._reasoning_space = self.reasoning + text.rstrip(), text[len(text.rstrip()) :]

    def _add_answer(self, text: str) -> None:
        if text := text.lstrip() if self._skips_space else text:
            self.text += self._stops.filter(text, final=False)
            self._skips_space, self.stopped = False, self._stops.stopped
