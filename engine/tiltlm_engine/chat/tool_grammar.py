"""Writes the grammar, in llguidance's Lark, of a turn's tool calls in one model's syntax."""

import json
import re
from collections.abc import Mapping
from typing import Any

from tiltlm_engine.chat.formats import KeyedArguments, ToolFormat
from tiltlm_engine.chat.tool_calls import is_plain_string
from tiltlm_engine.chat.tools import Schema, ToolChoice, properties_of, types_of
from tiltlm_engine.controls.constraint.compiler import ONE_LINE

TAG = re.compile(r"(<[^<>\s]+>|\[[A-Z_]+\])")  # what an added token may look like


class ToolGrammar:
    def __init__(self, syntax: ToolFormat, choice: ToolChoice, added_tokens: Mapping[str, int]) -> None:
        self._syntax, self._added_tokens, self._rules = syntax, added_tokens, list[str]()
        call = self._rule(" | ".join(map(self._call, choice.functions.values())))
        more = "" if choice.is_single or syntax.separator is None else f"({self._literal(syntax.separator)} {call})*"
        before, after = map(self._literal, syntax.around)
        stop = f"{self._literal(syntax.stop_token)}?" if syntax.stop_token in added_tokens else ""
        self.source = "\n".join([f"start: {before} {call} {more} {after} {stop}", *self._rules])

    def _call(self, function: Mapping[str, Any]) -> str:
        syntax, parameters = self._syntax, function["parameters"]
        # A keyword that llguidance cannot enforce is an error only in a strict tool.
        options = {"x-guidance": ONE_LINE | {"lenient": not function.get("strict")}}
        before, between, after = syntax.call
        if syntax.keyed:
            arguments = self._keyed_arguments(syntax.keyed, parameters, options)
        else:  # unless the schema allows others, only the listed parameters
            closed = {"additionalProperties": False} if "properties" in parameters else {}
            arguments = self._json({"type": "object", **closed, **parameters, **options})
        call_id = f"{self._literal(syntax.call_id)} /[a-zA-Z0-9]{{9}}/" if syntax.call_id else ""
        head = self._literal(before + function["name"] + ("" if call_id else between))
        return f"{head} {call_id} {self._literal(between) if call_id else ''} {arguments} {self._literal(after)}"

    def _keyed_arguments(self, keyed: KeyedArguments, parameters: Schema, options: Schema) -> str:
        """The parameters in their order, of which the optional ones may be left out."""
        (properties, required), separator = properties_of(parameters), self._literal(keyed.separator)
        definitions = {key: parameters[key] for key in ("$defs", "definitions") if key in parameters}
        first = rest = '""'  # the remaining parameters, if none has been written yet and if one has
        for key, schema in reversed(properties.items()):
            is_text = keyed.quotes and is_plain_string(schema, parameters)
            value = self._text(keyed, schema, parameters) if is_text else None
            value = value or f"{self._json(schema | definitions | options)} {self._literal(keyed.after_value)}"
            item = self._rule(f"{self._literal(keyed.before_key + key + keyed.after_key)} {value}")
            first = self._rule(f"{item} {rest}" if key in required else f"{item} {rest} | {first}")
            rest = self._rule(f"({separator} {item}){'' if key in required else '?'} {rest}")
        return first

    def _text(self, keyed: KeyedArguments, schema: Schema, root: Schema) -> str:
        """A string between the syntax's own quotes, and what follows a value."""
        assert keyed.quotes
        opening, closing = keyed.quotes[0], keyed.quotes[1] + keyed.after_value
        choices = [schema["const"]] if "const" in schema else schema.get("enum")
        if isinstance(choices, list) and choices:
            texts = [
                opening + x + closing if isinstance(x, str) else json.dumps(x) + keyed.after_value for x in choices
            ]
            return self._rule(" | ".join(map(self._literal, texts)))
        if closing in self._added_tokens:
            text = f"{self._literal(opening)} /(?s:.+)/? {self._literal(closing)}"
        else:
            text = f"{self._literal(opening)} {self._rule('/(?s:.*)/', f'[suffix={json.dumps(closing)}]')}"
        can_be_null = opening and "null" in types_of(schema, root)  # with no quotes, the text can spell it already
        return self._rule(f"{text} | {self._literal('null' + keyed.after_value)}" if can_be_null else text)

    def _json(self, schema: Schema) -> str:
        return self._rule(f"%json {json.dumps(schema)}")

    def _literal(self, text: str) -> str:
        """Text, in which each added token stands as its id, since no text can spell a special one."""
        parts, plain = list[str](), ""
        for part in TAG.split(text):
            if part in self._added_tokens:
                parts, plain = [*parts, *([json.dumps(plain)] if plain else []), f"<[{self._added_tokens[part]}]>"], ""
            else:
                plain += part
        return " ".join([*parts, json.dumps(plain)] if plain else parts)

    def _rule(self, body: str, attributes: str = "") -> str:
        self._rules.append(f"rule_{len(self._rules)}{attributes}: {body}")
        return f"rule_{len(self._rules) - 1}"
