"""Applies the model's chat template to a request's messages."""

import inspect
from typing import Any

from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.requests.request import Request, continues_last_turn

TEMPLATE_ARGUMENTS = {"tools", "documents", "reasoning_effort"}  # the other arguments configure transformers itself


def has_chat(tokenizer: Any) -> bool:
    return bool(tokenizer.chat_template) or _is_mistral_common(tokenizer)


def chat_prompt(tokenizer: Any, request: Request) -> str | list[int]:
    """Returns the templated text, or token ids for mistral-common, whose control tokens no text can spell."""
    if not has_chat(tokenizer):
        raise RequestError("messages", f"{tokenizer.name_or_path or 'this model'} has no chat template; give a prompt")
    variables, turns = request.chat_template_kwargs or {}, list(request.messages or ())
    arguments = {"messages", *inspect.signature(tokenizer.apply_chat_template).parameters} if variables else set()
    if reserved := arguments.intersection(variables) - TEMPLATE_ARGUMENTS:
        message = f"chat_template_kwargs takes the template's own variables, and {min(reserved)!r} is not one"
        raise RequestError("chat_template_kwargs", message)
    if turns[1:] and (turns[-1]["role"], turns[-1]["content"]) == ("assistant", ""):
        turns = turns if request.continue_final_message is False else turns[:-1]
    ending = {"continue_final_message" if continues_last_turn(request) else "add_generation_prompt": True}
    try:
        if _is_mistral_common(tokenizer):
            return tokenizer.apply_chat_template(turns, return_dict=False, **ending, **variables)
        text = tokenizer.apply_chat_template(turns, tokenize=False, **ending, **variables)
        text.encode()  # a turn's other keys may bring a lone surrogate
    except Exception as error:  # a template is a program, and may raise anything
        raise RequestError("messages", f"the model's chat template refused the messages: {error}") from None
    return text


def _is_mistral_common(tokenizer: Any) -> bool:
    return type(tokenizer).__name__ == "MistralCommonBackend"
