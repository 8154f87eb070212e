"""A support bot for the server's tests: a scripted model that thinks, looks orders up, and then answers."""

import re

from scripted import chat_tokenizer, scripted_engine

QUESTION, STATUS, ANSWER = "Where is order 17?", "left on Monday", "Your order left on Monday."
THOUGHT, LAST_THOUGHT = "I need the order.", "Now I know."
SCHEMA = {
    "type": "object",
    "properties": {"order": {"type": "integer"}},
    "required": ["order"],
    "additionalProperties": False,
}
FUNCTION = {"name": "look_up", "description": "Finds an order.", "parameters": SCHEMA}


def script(prompt):
    """Calls the tool for each order that the prompt names, and answers only once it has the tool's result."""
    if STATUS in prompt:
        return f"<think>\n{LAST_THOUGHT}\n</think>\n\n{ANSWER}"
    if "look_up" not in prompt:
        return "I have no tools."
    call = '<tool_call>\n{"name": "look_up", "arguments": {"order": %s}}\n</tool_call>'
    return f"<think>\n{THOUGHT}\n</think>\n\n" + "\n".join(call % x for x in re.findall(r"order (\d+)", prompt))


def engine():
    return scripted_engine("hermes", script)


def prompt_of(server, **body):
    """Returns the text that the model is given for a chat completion or, if the body has `input`, for a response."""
    path = "/v1/responses" if "input" in body else "/v1/chat/completions"
    _, reply = server.fetch(path, body | {"prompt_logprobs": 0, "max_tokens": 1})
    return chat_tokenizer("hermes").decode(reply.get("choices", [reply])[0]["prompt_token_ids"])
