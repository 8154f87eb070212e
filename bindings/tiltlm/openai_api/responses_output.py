"""Builds a response of the Responses API, and the events that stream it."""

import itertools
import secrets
import time
from typing import Any

from tiltlm.openai_api.errors import error_body
from tiltlm.openai_api.replies import ReplyBuilder
from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.outputs import Chunk, Completion

Event = dict[str, Any]
INCOMPLETE_REASONS = {"length": "max_output_tokens", "content_filter": "content_filter"}  # by finish reason
PART_TYPES = {"reasoning": "reasoning_text", "message": "output_text"}  # by type of item


class ResponseWriter:
    """Turns one sample's output into items. A whole response is a stream of one chunk, so the two cannot differ."""

    def __init__(self, reply: ReplyBuilder, echoed: dict[str, Any], request_id: str | int | None) -> None:
        self._reply, self._sequence_numbers = reply, itertools.count()
        self._events: list[Event] = []
        self._items: list[dict[str, Any]] = []  # those that are done
        self._item: dict[str, Any] | None = None  # the reasoning or message that is being written
        self._texts: list[str] = []  # that item's deltas
        self._logprobs: list[dict[str, Any]] = []  # of the tokens since the last message was done
        self._num_logprobs_sent = 0
        self._response = {
            "id": _new_id("resp") if request_id is None else str(request_id),
            "object": "response",
            "created_at": int(time.time()),
            "model": reply.model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            "store": False,
            "truncation": "disabled",
            **echoed,
        }
        self._emit("response.created", response=self._response)
        self._emit("response.in_progress", response=self._response)

    def whole(self, completion: Completion) -> dict[str, Any]:
        self.write(completion)
        return self.finish(completion)

    def write(self, output: Chunk | Completion) -> None:
        if output.logprobs is not None:
            self._logprobs += self._reply.chat_logprobs(output)
        if output.reasoning:
            self._append("reasoning", output.reasoning)
        if output.text:
            self._append("message", output.text)

    def finish(self, completion: Completion) -> dict[str, Any]:
        """Ends the last text, adds the tool calls, and returns the final response."""
        status = "incomplete" if completion.finish_reason in INCOMPLETE_REASONS else "completed"
        is_answered = completion.text or completion.tool_calls or (completion.reasoning and status == "incomplete")
        has_unsent_logprobs = completion.text and len(self._logprobs) > self._num_logprobs_sent
        if not is_answered or has_unsent_logprobs:
            self._append("message", "")
        self._close_item(status)
        for call in completion.tool_calls or ():
            self._add_call(call)
        response = self._response | self._reply.extra_fields(completion, completion)
        response |= {"status": status, "output": self._items, "usage": self._usage(completion)}
        if status == "incomplete":
            response["incomplete_details"] = {"reason": INCOMPLETE_REASONS[completion.finish_reason]}
        self._emit(f"response.{status}", response=response)
        return response

    def fail(self, error: RequestError) -> None:
        body = error_body(error)  # the `openai` client raises only at an event that has an `error` object
        self._emit("error", **{name: body["error"][name] for name in ("code", "message", "param")}, **body)
        cause = {"code": "server_error", "message": error.message}  # OpenAI's type lists the codes that may stand here
        failed = self._response | {"status": "failed", "error": cause, "output": self._items}
        self._emit("response.failed", response=failed)

    def take_events(self) -> list[Event]:
        """Returns the events since the last call."""
        events, self._events = self._events, []
        return events

    def _append(self, item_type: str, text: str) -> None:
        if not self._item or self._item["type"] != item_type:
            self._close_item("completed")
            self._open_item(item_type)
        self._texts.append(text)
        delta: Event = {"delta": text}
        if item_type == "message":
            delta["logprobs"], self._num_logprobs_sent = self._logprobs[self._num_logprobs_sent :], len(self._logprobs)
        self._emit_for_part(f"response.{PART_TYPES[item_type]}.delta", **delta)

    def _open_item(self, item_type: str) -> None:
        own: dict[str, Any] = {"role": "assistant"} if item_type == "message" else {"summary": []}
        item_id = _new_id("msg" if item_type == "message" else "rs")
        self._item = {"id": item_id, "type": item_type, "status": "in_progress", "content": [], **own}
        self._emit("response.output_item.added", output_index=len(self._items), item=self._item)
        self._emit_for_part("response.content_part.added", part=_part(item_type, "", []))

    def _close_item(self, status: str) -> None:
        if not (item := self._item):
            return
        part = _part(item["type"], "".join(self._texts), self._logprobs[: self._num_logprobs_sent])
        self._emit_for_part(f"response.{part['type']}.done", **{x: part[x] for x in ("text", "logprobs") if x in part})
        self._emit_for_part("response.content_part.done", part=part)
        self._add_item(item | {"status": status, "content": [part]})
        del self._logprobs[: self._num_logprobs_sent]
        self._item, self._texts, self._num_logprobs_sent = None, [], 0

    def _add_call(self, call: dict[str, Any]) -> None:
        item = {"id": _new_id("fc"), "type": "function_call", "call_id": call["id"], **call["function"]}
        index, arguments = len(self._items), item["arguments"]
        begun = item | {"status": "in_progress", "arguments": ""}
        self._emit("response.output_item.added", output_index=index, item=begun)
        location = {"item_id": item["id"], "output_index": index}
        self._emit("response.function_call_arguments.delta", **location, delta=arguments)
        self._emit("response.function_call_arguments.done", **location, name=item["name"], arguments=arguments)
        self._add_item(item | {"status": "completed"})

    def _add_item(self, item: dict[str, Any]) -> None:
        self._emit("response.output_item.done", output_index=len(self._items), item=item)
        self._items.append(item)

    def _emit_for_part(self, event_type: str, **fields: Any) -> None:
        assert self._item
        self._emit(event_type, item_id=self._item["id"], output_index=len(self._items), content_index=0, **fields)

    def _emit(self, event_type: str, **fields: Any) -> None:
        self._events.append({"type": event_type, "sequence_number": next(self._sequence_numbers), **fields})

    def _usage(self, completion: Completion) -> dict[str, Any]:
        usage = self._reply.usage_fields([completion])["usage"]
        num_cached = usage["prompt_tokens_details"]["cached_tokens"] or 0  # this API's type has no null
        return {
            "input_tokens": usage["prompt_tokens"],
            "input_tokens_details": {"cached_tokens": num_cached, "cache_write_tokens": 0},
            "output_tokens": usage["completion_tokens"],
            "output_tokens_details": usage["completion_tokens_details"],
            "total_tokens": usage["total_tokens"],
        }


def _part(item_type: str, text: str, logprobs: list[dict[str, Any]]) -> dict[str, Any]:
    part = {"type": PART_TYPES[item_type], "text": text}
    return part | ({"annotations": [], "logprobs": logprobs} if item_type == "message" else {})


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"
