"""OpenAI's batch files: a line's body as a row's fields, and a row's records as one line of answer."""

import secrets
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

from tiltlm.batch.tasks import InputRow, Record, Route
from tiltlm.openai_api.bodies import prompts_in, tenant, translated
from tiltlm.openai_api.errors import error_body, status_of
from tiltlm.openai_api.replies import Reply
from tiltlm_engine.base.errors import RequestError
from tiltlm_engine.base.fields import check, refuse
from tiltlm_engine.outputs import Choice, Completion
from tiltlm_engine.text.vocabulary import Vocabulary

Url = Literal["/v1/chat/completions", "/v1/completions"]


def is_request(fields: dict[str, Any]) -> bool:
    return "body" in fields and ("custom_id" in fields or {"method", "url"} <= fields.keys())


def request_row(row: InputRow, ignore_tools: bool) -> InputRow:
    """The job's model answers, whichever the body names."""
    named = {"id": row.fields["custom_id"]} if "custom_id" in row.fields else {}
    if row.fault:
        return replace(row, route=Route())
    try:
        chat = "chat" in check("url", row.fields.get("url"), Url)
        check("method", row.fields.get("method", "POST"), Literal["POST"])
        if not isinstance(body := row.fields.get("body"), dict) or body.get("stream"):
            refuse("body", "an object that asks for no stream", body)
        unread = "model", "stream", "stream_options", "id"
        fields, echo = translated({name: x for name, x in body.items() if name not in unread}, chat, ignore_tools)
        if not chat:
            fields["prompt"], *others = prompts_in(fields["prompt"])
            if others:
                raise RequestError("prompt", "a batch takes one prompt a line")
    except RequestError as error:
        return replace(row, fields=named, fault=error, route=Route())
    return replace(row, fields=fields | named, route=Route(chat, echo))


def answer(row: InputRow, records: list[Record], model: str, vocabulary: Callable[[], Vocabulary]) -> Record:
    """A row with no `custom_id` is known by its number."""
    assert row.route
    own_id, tag = records[0]["id"], secrets.token_hex(12)
    named = {"custom_id": own_id} if type(row.fields.get("id")) in (str, int) else {"custom_id": None, "row": own_id}
    if error := records[0].get("error"):
        failure = RequestError(**error)
        status, body = status_of(failure), error_body(failure)
    else:
        reply = Reply(model, row.route.chat, row.route.echo, bool(tenant(row.fields)), vocabulary)
        status, body = 200, reply.whole([_completion(record) for record in records])
    response = {"status_code": status, "request_id": f"req_{tag}", "body": body}
    return {"id": f"batch_req_{tag}", **named, "response": response, "error": body.get("error")}


def own_records(entry: Record) -> list[Record]:
    """As much as resuming and a table need, from a line of the output in either form."""
    if "custom_id" not in entry:
        return [entry]
    own_id = entry.get("row", entry["custom_id"])
    if error := entry["error"]:
        return [{"id": own_id, "error": {"code": error["code"], "field": error["param"], "message": error["message"]}}]
    choices = entry["response"]["body"]["choices"]
    texts = ({**x, "id": own_id, "text": x["text"] if "text" in x else x["message"]["content"]} for x in choices)
    return [{name: x[name] for name in ("id", "index", "text", "finish_reason")} for x in texts]


def _completion(record: Record) -> Completion:
    trace = record.get("trace") and [Choice(**choice) for choice in record["trace"]]
    return replace(Completion(**record), id=None, trace=trace)
