"""Turns a request's messages into its prompt, and sets up the parser of its reply."""

import inspect
from typing import Any

from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.chat.reply_parser import ReplyParser
from tiltlm_engine.chat.template import ChatTemplate, has_chat
from tiltlm_engine.chat.tool_grammar import ToolGrammar
from tiltlm_engine.controls.base import Matcher, OutputContext, Scope
from tiltlm_engine.controls.builtin import Constraint
from tiltlm_engine.requests.request import Request, continues_last_turn, tool_choice
from tiltlm_engine.text.vocabulary import Vocabulary

TEMPLATE_ARGUMENTS = {"tools", "documents", "reasoning_effort"}  # the other arguments configure transformers itself


def chat_prompt(template: ChatTemplate, tokenizer: Any, request: Request) -> str | list[int]:
    """Returns the templated text, or its token ids."""
    if not has_chat(tokenizer):
        raise RequestError("messages", f"{tokenizer.name_or_path or 'this model'} has no chat template; give a prompt")
    variables, turns = request.chat_template_kwargs or {}, [dict(turn) for turn in request.messages or ()]
    arguments = {"messages", *inspect.signature(tokenizer.apply_chat_template).parameters} if variables else set()
    if reserved := arguments.intersection(variables) - TEMPLATE_ARGUMENTS:
        message = f"chat_template_kwargs takes the template's own variables, and {min(reserved)!r} is not one"
        raise RequestError("chat_template_kwargs", message)
    if turns[1:] and (turns[-1]["role"], turns[-1]["content"], "tool_calls" in turns[-1]) == ("assistant", "", False):
        turns = turns if request.continue_final_message is False else turns[:-1]
    options: dict[str, Any] = {
        "continue_final_message" if continues_last_turn(request) else "add_generation_prompt": True
    }
    if (effort := request.reasoning_effort) and tokenizer.chat_template:  # most templates have only a switch
        options |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    elif effort and effort != "none":
        options["reasoning_effort"] = effort
    return template.render(turns, request.tools if tool_choice(request).functions else (), options | variables)


def reply_parser(
    template: ChatTemplate, vocabulary: Vocabulary, request: Request, prompt: str, prompt_ids: list[int]
) -> ReplyParser | None:
    """The parser in the state in which the prompt leaves it, or None if the reply can only be an answer."""
    choice, continues = tool_choice(request), continues_last_turn(request)
    tools = template.tool_format(choice) if choice.functions else None
    if not (request.messages and (tools or template.reasoning_format)):
        return None
    formats = template.reasoning_format, tools, choice, template.response_template
    parser = ReplyParser(vocabulary, prompt_ids if continues else [], request.stop, *formats)
    parser.resume(prompt, request.messages[-1]["content"] if continues else None)
    return parser if tools or parser.can_reason else None


def call_matcher(template: ChatTemplate, request: Request, scope: Scope, output: OutputContext) -> Matcher | None:
    """The constraint on the request's tool calls, if they have one."""
    if not (choice := tool_choice(request)).is_constrained:
        return None
    try:
        added = {name: x for name, x in scope.vocabulary.added_tokens.items() if x not in output.eos}  # it allows those
        grammar = ToolGrammar(template.tool_format(choice), choice, added)
        return Constraint(grammar=grammar.source).matcher(scope, output)
    except RequestError as error:
        raise RequestError("tools", error.message.replace("grammar", "the tools' schema", 1), error.code) from None
