"""OpenAI's batch file format: converts a request line to a row's fields, and a row's records to a response line."""

import secrets
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

from tiltlm.batch.tasks import VERIFY_FIELDS, InputRow, Record, Route
from tiltlm.openai_api.errors import error_body, http_status
from tiltlm.openai_api.parser import Url, split_prompts, tenant_cache_salt, translate_body
from tiltlm.openai_api.replies import ReplyBuilder
from tiltlm.openai_api.responses_input import as_chat_body, echoed_fields, with_responses_field
from tiltlm.openai_api.responses_output import ResponseWriter
from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.base.fields import check, refuse
from tiltlm_engine.outputs import Choice, Completion
from tiltlm_engine.text.vocabulary import Vocabulary

EXTRA_FIELDS = *VERIFY_FIELDS, "duplicate"  # of a choice or a response, which tables show


def is_request_line(fields: dict[str, Any]) -> bool:
    return "body" in fields and ("custom_id" in fields or {"method", "url"} <= fields.keys())


def parse_request_line(row: InputRow, ignore_tools: bool) -> InputRow:
    """Returns the row with its OpenAI `body` translated to request fields. The body's `model` is ignored."""
    id_fields = {"id": row.fields["custom_id"]} if "custom_id" in row.fields else {}
    if row.error:
        return replace(row, openai_route=Route())
    try:
        chat = (url := check("url", row.fields.get("url"), Url)) != "/v1/completions"
        check("method", row.fields.get("method", "POST"), Literal["POST"])
        if not isinstance(body := row.fields.get("body"), dict) or body.get("stream"):
            refuse("body", "an object that asks for no stream", body)
        ignored = "model", "stream", "stream_options", "id"
        body = {name: value for name, value in body.items() if name not in ignored}
        if url == "/v1/responses":
            echoed_fields(body)  # rejects now what the response could not repeat
            body = as_chat_body(body)
        fields, echo = translate_body(body, chat, ignore_tools)
        if not chat:
            fields["prompt"], *others = split_prompts(fields["prompt"])
            if others:
                raise RequestError("prompt", "a batch takes one prompt a line")
    except RequestError as error:
        return replace(row, fields=id_fields, error=error, openai_route=Route())
    return replace(row, fields=fields | id_fields, openai_route=Route(chat, echo))


def build_response(row: InputRow, records: list[Record], model: str, vocabulary: Callable[[], Vocabulary]) -> Record:
    """Returns a row's response line in OpenAI's batch format. A row with no `custom_id` is identified by `row`."""
    route = row.openai_route
    assert route
    row_id, tag = records[0]["id"], secrets.token_hex(12)
    has_id = type(row.fields.get("id")) in (str, int)
    id_fields = {"custom_id": row_id} if has_id else {"custom_id": None, "row": row_id}
    is_responses = row.cells.get("url") == "/v1/responses"
    if error := records[0].get("error"):
        failure = with_responses_field(RequestError(**error)) if is_responses else RequestError(**error)
        status, body = http_status(failure), error_body(failure)
    else:
        reply = ReplyBuilder(model, route.chat, route.echo, bool(tenant_cache_salt(row.fields)), vocabulary)
        status, completions = 200, [_completion_from_record(record) for record in records]
        if is_responses:
            body = ResponseWriter(reply, echoed_fields(row.cells["body"]), None).whole(completions[0])
        else:
            body = reply.full_response(completions)
        for sample, record in zip(body.get("choices", [body]), records, strict=False):
            sample |= {"duplicate": True} if "duplicate" in record else {}
    response = {"status_code": status, "request_id": f"req_{tag}", "body": body}
    return {"id": f"batch_req_{tag}", **id_fields, "response": response, "error": body.get("error")}


def parse_output_line(entry: Record) -> list[Record]:
    """Returns the records of an output line in our format or OpenAI's, with the fields that resuming and tables use."""
    if "custom_id" not in entry:
        return [entry]
    row_id = entry.get("row", entry["custom_id"])
    if error := entry["error"]:
        return [{"id": row_id, "error": {"code": error["code"], "field": error["param"], "message": error["message"]}}]
    body = entry["response"]["body"]
    as_sample = _sample_of_choice if "choices" in body else _sample_of_response
    samples = [as_sample(x) | {name: x.get(name) for name in EXTRA_FIELDS} for x in body.get("choices", [body])]
    return [{"id": row_id, **{name: x for name, x in sample.items() if x is not None}} for sample in samples]


def _sample_of_choice(choice: Record) -> Record:
    message = choice["message"] if "message" in choice else {"content": choice["text"]}
    sample = {"index": choice["index"], "text": message["content"] or "", "finish_reason": choice["finish_reason"]}
    return sample | {name: message.get(name) for name in ("reasoning", "tool_calls")}


def _sample_of_response(response: Record) -> Record:
    texts = {item["type"]: item["content"][0]["text"] for item in response["output"] if "content" in item}
    calls = [
        {"id": item["call_id"], "type": "function", "function": {"name": item["name"], "arguments": item["arguments"]}}
        for item in response["output"]
        if item["type"] == "function_call"
    ]
    reason = (response["incomplete_details"] or {}).get("reason", "tool_calls" if calls else "stop")
    finish_reason = "length" if reason == "max_output_tokens" else reason
    sample = {"index": 0, "text": texts.get("message", ""), "finish_reason": finish_reason}
    return sample | {"reasoning": texts.get("reasoning"), "tool_calls": calls or None}


def _completion_from_record(record: Record) -> Completion:
    trace = record.get("trace") and [choice and Choice(**choice) for choice in record["trace"]]
    return replace(Completion(**{name: x for name, x in record.items() if name != "duplicate"}), id=None, trace=trace)
