"""Renders a chat with the model's template, and finds out from that which syntax the model has for tools."""

import contextlib
import hashlib
import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.chat.formats import (
    HERMES,
    REASONING_FORMATS,
    TOOL_FORMATS,
    ReasoningFormat,
    ToolFormat,
    field_pattern,
)
from tiltlm_engine.chat.tools import Tool, ToolChoice, check_tool
from tiltlm_engine.text.vocabulary import Vocabulary

Turns = list[dict[str, Any]]
REASONING_KEYS = "reasoning_content", "thinking", "reasoning"  # templates differ in which they read
TOOL_PROMPT = (
    "You can call these tools:\n{tools}\n"
    'To call one, write <tool_call>\n{{"name": its name, "arguments": a JSON object}}\n</tool_call>'
)


def has_chat(tokenizer: Any) -> bool:
    return bool(tokenizer.chat_template) or _is_mistral_common(tokenizer)


def _is_mistral_common(tokenizer: Any) -> bool:
    return type(tokenizer).__name__ == "MistralCommonBackend"


class ChatTemplate:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary, self._tokenizer = vocabulary, vocabulary.tokenizer
        self.response_template: Mapping[str, Any] | None = getattr(self._tokenizer, "response_template", None)
        self._response_fields = (self.response_template or {}).get("fields", {})

    def render(self, turns: Turns, tools: Sequence[Tool], options: Mapping[str, Any]) -> str | list[int]:
        """Returns the text, or token ids for mistral-common, whose control tokens no text can spell."""
        turns = [self._with_reasoning(turn) for turn in turns]
        if any(turn.get("tool_calls") or turn["role"] == "tool" for turn in turns):
            turns = self._with_tool_turns(turns)
        if tools and not self._lists_tools:
            listing = TOOL_PROMPT.format(tools="\n".join(json.dumps(x["function"], ensure_ascii=False) for x in tools))
            turns, tools = [turns[0] | {"content": f"{listing}\n\n{turns[0]['content']}"}, *turns[1:]], ()
        try:
            return self._apply(turns, {**options, **({"tools": list(tools)} if tools else {})})
        except Exception as error:  # a template is a program, and may raise anything
            raise RequestError("messages", f"the model's chat template refused the messages: {error}") from None

    @cached_property
    def reasoning_format(self) -> ReasoningFormat | None:
        tokenizer = self._tokenizer
        source = (
            " ".join(tokenizer.all_special_tokens) if _is_mistral_common(tokenizer) else str(tokenizer.chat_template)
        )
        if known := next((found for sign, found in REASONING_FORMATS.items() if sign in source), None):
            return known
        field: Any = next((self._response_fields[key] for key in REASONING_KEYS if key in self._response_fields), {})
        start, end = field_pattern(field, "open"), field_pattern(field, "close")
        return ReasoningFormat(start, end) if start and end else None

    def tool_format(self, choice: ToolChoice) -> ToolFormat:
        """The syntax of this request's calls. A forced one needs no syntax of the model's own, as it is constrained."""
        if (own := self._own_tool_format) and (own.call or not choice.is_constrained):
            return own
        if choice.is_forced:
            return HERMES
        if own:
            raise RequestError("tools", "this model's tool calls cannot be constrained", "unsupported_parameter")
        cause = "writes calls in a syntax that tiltlm does not know" if self._lists_tools else "has no tools"
        message = (
            f'tools is not supported, as this model\'s chat template {cause}; set tool_choice to "none" or "required"'
        )
        raise RequestError("tools", message, "unsupported_parameter")

    @cached_property
    def _own_tool_format(self) -> ToolFormat | None:
        """Recognises the syntax in a rendered call; or, if the template renders none, in its instructions."""
        if not self._lists_tools:
            return None
        rendered = "".join(self._sample_chat.rpartition("sample_question")[2].split())
        for found in TOOL_FORMATS.values():
            signature = found.signature or "NAME".join([found.around[0] + found.call[0], found.call[1]])
            if "".join(signature.replace("NAME", "sample_tool").split()) in rendered:
                return found
        if marker := field_pattern(self._response_fields.get("tool_calls", {}), "open"):
            return ToolFormat(marker, self._response_fields["tool_calls"])
        if self._renders_calls:
            return None
        by_marker = {"<tool_call>": HERMES, "<|tool_call|>": TOOL_FORMATS["granite 3"]}
        return next((found for marker, found in by_marker.items() if marker in self._sample_prompt), None)

    @cached_property
    def _sample_prompt(self) -> str:
        return self._sample([])

    @cached_property
    def _sample_chat(self) -> str:
        call = {"id": "123456789", "type": "function", "function": {"name": "sample_tool", "arguments": {"x": 1}}}
        result = {"role": "tool", "tool_call_id": call["id"], "name": "sample_tool", "content": "sample_result"}
        return self._sample([{"role": "assistant", "content": "", "tool_calls": [call]}, result])

    def _sample(self, turns: Turns) -> str:
        """Renders a question with one tool, and these turns after it. Returns "" if the template refuses."""
        parameters = {"type": "object", "properties": {"x": {"type": "integer", "description": "x"}}, "required": ["x"]}
        tool = check_tool({"type": "function", "function": {"name": "sample_tool", "parameters": parameters}})
        with contextlib.suppress(Exception):
            options = {"tools": [tool], "add_generation_prompt": True}
            given = self._apply([{"role": "user", "content": "sample_question"}, *turns], options)
            return given if isinstance(given, str) else self._vocabulary.decode(given, special=True)
        return ""

    @property
    def _lists_tools(self) -> bool:
        return "sample_tool" in self._sample_prompt

    @property
    def _renders_calls(self) -> bool:
        return self._sample_chat.count("sample_tool") > self._sample_prompt.count("sample_tool") > 0

    def _apply(self, turns: Turns, options: Mapping[str, Any]) -> str | list[int]:
        if _is_mistral_common(self._tokenizer):
            return self._tokenizer.apply_chat_template(turns, return_dict=False, **options)
        text = self._tokenizer.apply_chat_template(turns, tokenize=False, **options)
        text.encode()  # a turn's other keys may bring a lone surrogate
        return text

    def _with_reasoning(self, turn: dict[str, Any]) -> dict[str, Any]:
        """Gives a turn's reasoning under every key that a template may read."""
        reasoning = turn.get("reasoning") or turn.get("reasoning_content")
        if not reasoning or _is_mistral_common(self._tokenizer):
            return {key: value for key, value in turn.items() if key not in ("reasoning", "reasoning_content")}
        # gpt-oss's template takes the content beside a call for its thinking, and refuses to have both.
        keys = [key for key in REASONING_KEYS if key != "thinking" or not (turn.get("tool_calls") and turn["content"])]
        return turn | dict.fromkeys(keys, reasoning)

    def _with_tool_turns(self, turns: Turns) -> Turns:
        """Rewrites calls and results as text where the template would drop or refuse them."""
        syntax, rewritten = self._own_tool_format, list[dict[str, Any]]()
        takes_results = self._lists_tools and "sample_result" in self._sample_chat
        for turn in map(_with_short_ids, turns) if syntax and "TOOL_CALLS" in syntax.marker else turns:
            if turn.get("tool_calls") and not self._renders_calls:
                calls = (syntax if syntax and syntax.call else HERMES).write(
                    [x["function"] for x in turn["tool_calls"]]
                )
                turn = {"role": turn["role"], "content": f"{turn['content']}\n{calls}".lstrip()}
            elif turn["role"] == "tool" and not takes_results:
                result = f"<tool_response>\n{turn['content']}\n</tool_response>"
                before = rewritten.pop()["content"] + "\n" if rewritten and rewritten[-1]["role"] == "user" else ""
                turn = {"role": "user", "content": before + result}
            rewritten.append(turn)
        return rewritten


def _with_short_ids(turn: dict[str, Any]) -> dict[str, Any]:
    """Mistral's templates demand call ids of nine letters and digits."""

    def short(call_id: Any) -> str:
        return hashlib.sha256(ascii(call_id).encode()).hexdigest()[:9]

    if turn.get("tool_calls"):
        return turn | {"tool_calls": [call | {"id": short(call["id"])} for call in turn["tool_calls"]]}
    return turn | {"tool_call_id": short(turn.get("tool_call_id", ""))} if turn["role"] == "tool" else turn
