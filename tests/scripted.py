"""Tiny chat models with each family's syntax for reasoning and tool calls, which write what a script says."""

import functools
from typing import NamedTuple

import transformers
from tokenizers import AddedToken, Tokenizer

import tiny
from tiltlm import Engine
from tiltlm.engine import core_of


class Syntax(NamedTuple):
    special: str  # tokens that decode to no text, between spaces
    added: str  # and those that decode to their names
    call: str  # Jinja, for the calls `c` of one turn
    mentions: str = ""  # other markers that the family's template holds


_JSON = '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }} }'
_ITEMS = "{% for k, v in c.function.arguments.items() %}"
SYNTAXES = {
    "hermes": Syntax(
        "", "<tool_call> </tool_call> <think> </think>", f"<tool_call>\n{_JSON}\n</tool_call>", "</think>"
    ),
    "hermes in pieces": Syntax("", "", f"<tool_call>\n{_JSON}\n</tool_call>", "</think>"),
    "qwen3.5": Syntax(
        "",
        "<tool_call> </tool_call> <think> </think>",
        "<tool_call>\n<function={{ c.function.name }}>\n"
        + _ITEMS
        + "<parameter={{ k }}>\n{{ v }}\n</parameter>\n{% endfor %}</function>\n</tool_call>",
    ),
    "gemma 4": Syntax(
        '<|tool_call> <tool_call|> <|"|> <|channel> <channel|> <|tool_response>',
        "",
        "<|tool_call>call:{{ c.function.name }}{{ '{' }}" + _ITEMS + "{{ k }}:{{ v }}{% endfor %}}<tool_call|>",
        "<|channel>thought",
    ),
    "harmony": Syntax(
        "<|start|> <|channel|> <|message|> <|end|> <|call|> <|constrain|>",
        "",
        " to=functions.{{ c.function.name }}<|channel|>commentary json<|message|>{{ c.function.arguments | tojson }}",
        "<|channel|>final",
    ),
    "llama 3": Syntax("<|python_tag|> <|eom_id|>", "", _JSON.replace('"arguments"', '"parameters"')),
    "mistral": Syntax(
        "[TOOL_CALLS] [ARGS] [THINK] [/THINK]",
        "",
        "[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}",
        "[THINK]",
    ),
    "mistral with ids": Syntax(
        "[TOOL_CALLS] [ARGS] [CALL_ID]",
        "",
        "[TOOL_CALLS]{{ c.function.name }}[CALL_ID]{{ c.id }}[ARGS]{{ c.function.arguments | tojson }}",
    ),
    "mistral nemo": Syntax("[TOOL_CALLS]", "", f"[TOOL_CALLS][{_JSON}]"),
    "granite 3": Syntax("<|tool_call|>", "", ""),  # its template names the marker, and renders no call
    "olmo 3": Syntax(
        "",
        "<function_calls> </function_calls>",
        "<function_calls>{{ c.function.name }}(" + _ITEMS + "{{ k }}={{ v | tojson }}{% endfor %})</function_calls>",
    ),
}


@functools.cache
def chat_tokenizer(format_name):
    syntax, backend = SYNTAXES[format_name], Tokenizer.from_str(tiny.tokenizer().backend_tokenizer.to_str())
    backend.add_special_tokens(syntax.special.split())
    backend.add_tokens([AddedToken(name, normalized=False) for name in syntax.added.split()])
    instructions = "<|tool_call|> " * (format_name == "granite 3")
    template = (
        f"{{# {syntax.mentions} #}}{{% if tools %}}tools: {instructions}{{{{ tools | tojson }}}}<end>{{% endif %}}"
        "{% if reasoning_effort %}effort: {{ reasoning_effort }}<end>{% endif %}"
        "{% for m in messages %}{{ m.role }}: {% if m.reasoning_content %}({{ m.reasoning_content }}) {% endif %}"
        f"{{{{ m.content }}}}{{% for c in m.tool_calls or [] %}}{syntax.call}{{% endfor %}}<end>{{% endfor %}}"
        "{% if add_generation_prompt %}assistant:"
    )
    if format_name == "qwen3.5":
        template += "{{ '<think>\n\n</think>\n\n' if enable_thinking is false else '<think>\n' }}"
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<end>", bos_token="<end>", chat_template=template + "{% endif %}"
    )


def chat_engine(format_name, family="llama", settings=None, **options):
    """An engine with that syntax, and random weights."""
    tokenizer = chat_tokenizer(format_name)
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 8192}
    return Engine.from_model(tiny.model(family, **sizes | (settings or {})), tokenizer, **options)


def follow_script(engine, script, margin=100):
    """Makes the model favour, by `margin`, the tokens of `script(prompt_text)` and then its end.

    A None among a script's pieces, if it returns a list, leaves one token to the model's own logits.
    """
    core, execute = core_of(engine), core_of(engine).runner.execute

    @functools.cache
    def tokens_for(prompt):
        pieces = [reply] if isinstance(reply := script(prompt), str) else reply
        encode = functools.partial(engine.tokenizer.encode, add_special_tokens=False)
        return [token for piece in pieces for token in ([None] if piece is None else encode(piece))]

    def scripted(schedule, last_token_ids):
        output = execute(schedule, last_token_ids)
        for row, slot in enumerate(output.slots.tolist() if output else ()):
            tokens, count = tokens_for(core.batch.sequences[slot].request.prompt), core.batch.num_output_tokens(slot)
            if (token := tokens[count] if count < len(tokens) else engine.tokenizer.eos_token_id) is not None:
                output.logits.values[row, token] += margin
        return output

    core.runner.execute, core.captures_sampling = scripted, False
    return engine


def scripted_engine(format_name, script, **options):
    return follow_script(chat_engine(format_name, **options), script)
