"""OpenAI's batch file format: converts a request line to a row's fields, and a row's records to a response line."""

import secrets
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

from tiltlm.batch.tasks import InputRow, Record, Route
from tiltlm.openai_api.parser import split_prompts, tenant_cache_salt, translate_body
from tiltlm.openai_api.responses import ResponseBuilder, error_body, http_status
from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.base.fields import check, refuse
from tiltlm_engine.outputs import Choice, Completion
from tiltlm_engine.text.vocabulary import Vocabulary

Url = Literal["/v1/chat/completions", "/v1/completions"]


def is_request_line(fields: dict[str, Any]) -> bool:
    return "body" in fields and ("custom_id" in fields or {"method", "url"} <= fields.keys())


def parse_request_line(row: InputRow, ignore_tools: bool) -> InputRow:
    """Returns the row with its OpenAI `body` translated to request fields. The body's `model` is ignored."""
    id_fields = {"id": row.fields["custom_id"]} if "custom_id" in row.fields else {}
    if row.error:
        return replace(row, openai_route=Route())
    try:
        chat = "chat" in check("url", row.fields.get("url"), Url)
        check("method", row.fields.get("method", "POST"), Literal["POST"])
        if not isinstance(body := row.fields.get("body"), dict) or body.get("stream"):
            refuse("body", "an object that asks for no stream", body)
        ignored = "model", "stream", "stream_options", "id"
        body = {name: value for name, value in body.items() if name not in ignored}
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
    if error := records[0].get("error"):
        failure = RequestError(**error)
        status, body = http_status(failure), error_body(failure)
    else:
        reply = ResponseBuilder(model, route.chat, route.echo, bool(tenant_cache_salt(row.fields)), vocabulary)
        status, body = 200, reply.full_response([_completion_from_record(record) for record in records])
    response = {"status_code": status, "request_id": f"req_{tag}", "body": body}
    return {"id": f"batch_req_{tag}", **id_fields, "response": response, "error": body.get("error")}


def parse_output_line(entry: Record) -> list[Record]:
    """Returns the records of an output line in our format or OpenAI's, with the fields that resuming and tables use."""
    if "custom_id" not in entry:
        return [entry]
    row_id = entry.get("row", entry["custom_id"])
    if error := entry["error"]:
        return [{"id": row_id, "error": {"code": error["code"], "field": error["param"], "message": error["message"]}}]
    records = []
    for choice in entry["response"]["body"]["choices"]:
        text = choice["text"] if "text" in choice else choice["message"]["content"]
        records.append({"id": row_id, "index": choice["index"], "text": text, "finish_reason": choice["finish_reason"]})
    return records


def _completion_from_record(record: Record) -> Completion:
    trace = record.get("trace") and [Choice(**choice) for choice in record["trace"]]
    return replace(Completion(**record), id=None, trace=trace)
