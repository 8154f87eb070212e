"""Chat turns as the prompt that the model reads."""

import inspect
from typing import Any

from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.requests.request import Request, continues_a_turn

READ_BY_TEMPLATES = {"tools", "documents", "reasoning_effort"}  # the other arguments steer transformers itself


def has_chat(tokenizer: Any) -> bool:
    return bool(tokenizer.chat_template) or _builds_tokens(tokenizer)


def chat_prompt(tokenizer: Any, request: Request) -> str | list[int]:
    if not has_chat(tokenizer):
        raise RequestError("messages", f"{tokenizer.name_or_path or 'this model'} has no chat template; give a prompt")
    variables, turns = request.chat_template_kwargs or {}, list(request.messages or ())
    if variables and (taken := _arguments(tokenizer).intersection(variables)):
        message = f"chat_template_kwargs takes the template's own variables, and {min(taken)!r} is not one"
        raise RequestError("chat_template_kwargs", message)
    if turns[1:] and (turns[-1]["role"], turns[-1]["content"]) == ("assistant", ""):
        turns = turns if request.continue_final_message is False else turns[:-1]
    ending = {"continue_final_message" if continues_a_turn(request) else "add_generation_prompt": True}
    try:
        if _builds_tokens(tokenizer):
            return tokenizer.apply_chat_template(turns, return_dict=False, **ending, **variables)
        text = tokenizer.apply_chat_template(turns, tokenize=False, **ending, **variables)
        text.encode()  # a turn's other keys may bring a lone surrogate
    except Exception as error:  # a template is a program, and may raise anything
        raise RequestError("messages", f"the model's chat template refused the messages: {error}") from None
    return text


def _builds_tokens(tokenizer: Any) -> bool:
    """mistral-common has no template, and no text gives its control tokens."""
    return type(tokenizer).__name__ == "MistralCommonBackend"


def _arguments(tokenizer: Any) -> set[str]:
    return {"messages", *inspect.signature(tokenizer.apply_chat_template).parameters} - READ_BY_TEMPLATES
