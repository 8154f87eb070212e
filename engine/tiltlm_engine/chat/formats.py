"""The syntax of reasoning and of tool calls in each family of chat models.

Calls are parsed by transformers, from a response template: the checkpoint's own, or one that is given here.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from regex import escape


class ReasoningFormat(NamedTuple):
    """Each is a regular expression, and is complete as soon as it matches."""

    start: str
    end: str
    answer_start: str = ""  # the header of an answer, if it has one
    answer_end: str = ""  # after which another part may follow
    filler: str = ""  # what may stand before a header


class KeyedArguments(NamedTuple):
    """Arguments that are written one by one, and not as a JSON object."""

    before_key: str
    after_key: str
    after_value: str
    separator: str
    quotes: tuple[str, str] | None  # around a string that has no escapes. None: strings are JSON, as other values are


@dataclass(frozen=True, eq=False)
class ToolFormat:
    marker: str  # a regular expression for the start of the calls
    field: Mapping[str, Any] | None  # `tool_calls` in a response template. None: they are written as in Python
    # What the model writes: before the name, between that and the arguments, and after those. Empty if unknown.
    call: tuple[str, ...] = ()
    around: tuple[str, str] = ("", "")  # all calls together
    separator: str | None = None  # between calls; None if a turn has only one
    keyed: KeyedArguments | None = None
    end: str = ""  # closes what `marker` opens
    only_first: bool = False  # the marker counts only before any answer
    stop_token: str = ""  # ends a turn that has calls
    call_id: str = ""  # a token after the name, which nine characters follow
    signature: str = ""  # shows the format in a rendered call of NAME, if `call` does not

    def write(self, calls: list[Mapping[str, Any]]) -> str:
        """Writes a turn's calls, with their arguments as JSON, for a chat template that would leave them out."""
        before, between, after = self.call
        texts = [before + x["name"] + between + json.dumps(x["arguments"], ensure_ascii=False) + after for x in calls]
        return (self.separator or "").join(texts).join(self.around)


def _field(open_pattern: str, function: Any = "{content}", **more: Any) -> dict[str, Any]:
    return {"open_pattern": open_pattern, "content": "json", "transform": {"function": function}, **more}


def _json_list(marker: str) -> ToolFormat:
    field = _field(escape(marker), {"name": "{name}", "arguments": "{arguments}"}, transform_each=True)
    return ToolFormat(escape(marker), field, ('{"name": "', '", "arguments": ', "}"), (f"{marker}[", "]"), ", ")


_NAME, _NAMED = r"(?P<name>[\w.-]+)", {"name": "{name}", "arguments": "{content}"}
_PARAMETER = r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"
_MISTRAL_CALL = _field(rf"\[TOOL_CALLS\]\s*{_NAME}(?:\[CALL_ID\]\s*\w*)?\[ARGS\]", _NAMED)
HERMES = ToolFormat(
    "<tool_call>",
    _field("<tool_call>", close_pattern=r"</tool_call>\Z"),
    ('<tool_call>\n{"name": "', '", "arguments": ', "}\n</tool_call>"),
    separator="\n",
    end="</tool_call>",
)
TOOL_FORMATS = {
    "hermes": HERMES,  # Qwen 2.5 and 3, SmolLM3 and Granite 4
    "qwen3.5": ToolFormat(
        "<tool_call>",
        _field(
            rf"<tool_call>\s*<function={_NAME}>",
            _NAMED,
            close_pattern=r"</function>\s*(?:</tool_call>)?\Z",
            content="xml-inline",
            content_args={"tag_pattern": _PARAMETER},
        ),
        ("<tool_call>\n<function=", ">\n", "</function>\n</tool_call>"),
        separator="\n",
        keyed=KeyedArguments("<parameter=", ">\n", "\n</parameter>\n", "", ("", "")),
        end="</tool_call>",
    ),
    "gemma 4": ToolFormat(
        r"<\|tool_call>",
        _field(
            rf"<\|tool_call>call:{_NAME}",
            _NAMED,
            close="<tool_call|>",
            content_args={"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
        ),
        ("<|tool_call>call:", "{", "}<tool_call|>"),
        separator="",
        keyed=KeyedArguments("", ":", "", ",", ('<|"|>', '<|"|>')),
        end="<tool_call|>",
        stop_token="<|tool_response>",
    ),
    "harmony": ToolFormat(  # gpt-oss
        r"(?:<\|channel\|>\w+ )?to=",
        _field(rf"(?:<\|channel\|>\w+ )?to=(?:functions\.)?{_NAME}.*?<\|message\|>", _NAMED, close="<|end|>"),
        ("<|channel|>commentary to=functions.", " <|constrain|>json<|message|>", ""),
        only_first=True,
        stop_token="<|call|>",
        signature="to=functions.NAME<|channel|>",
    ),
    "llama 3": ToolFormat(
        r'<\|python_tag\|>|\{\s*(?:"type":\s*"function",\s*)?"name":',
        _field(r"^(?:<\|python_tag\|>)?"),
        ('{"name": "', '", "parameters": ', "}"),
        only_first=True,
        stop_token="<|eom_id|>",
    ),
    "mistral": ToolFormat(r"\[TOOL_CALLS\]", _MISTRAL_CALL, ("[TOOL_CALLS]", "[ARGS]", ""), separator=""),
    "mistral with ids": ToolFormat(
        r"\[TOOL_CALLS\]",
        _MISTRAL_CALL,
        ("[TOOL_CALLS]", "[ARGS]", ""),
        separator="",
        call_id="[CALL_ID]",
        signature="[TOOL_CALLS]NAME[CALL_ID]",
    ),
    "mistral nemo": _json_list("[TOOL_CALLS]"),
    "granite 3": _json_list("<|tool_call|>"),
    "olmo 3": ToolFormat(
        "<function_calls>",
        None,
        ("", "(", ")"),
        ("<function_calls>", "</function_calls>"),
        separator="\n",
        keyed=KeyedArguments("", "=", "", ", ", None),
        end="</function_calls>",
    ),
}
REASONING_FORMATS = {  # by the text that a chat template with that format holds
    "<|channel|>final": ReasoningFormat(  # gpt-oss
        r"<\|channel\|>analysis<\|message\|>",
        r"<\|end\|>",
        r"<\|channel\|>(?:final|commentary)(?: ?(?:<\|constrain\|>)?\w{1,16})?<\|message\|>",
        r"<\|end\|>",
        r"<\|start\|>assistant",
    ),
    "<|channel>": ReasoningFormat(r"<\|channel>thought", r"<channel\|>"),  # Gemma 4
    "[THINK]": ReasoningFormat(r"\[THINK\]", r"\[/THINK\]"),
    "think>": ReasoningFormat("<think>", "</think>"),
}


def field_pattern(field: Mapping[str, Any], side: str) -> str:
    """The regular expression for the "open" or "close" of a response template's field, or "" if it has none."""
    literals = field.get(side) or ()
    return field.get(f"{side}_pattern") or "|".join(map(escape, [literals] if isinstance(literals, str) else literals))
