"""What commit 4b806d3 released still holds: its seeded float32 tokens, and its names, flags and routes."""

import json

import pytest

import released

CORRECTED = {"niwf in chat"}  # the release let the bias choose a reply's first token
GATHERING = {"tiltlm.evaluate(more)"}


def recorded(model):
    records = map(json.loads, released.TOKENS.read_text().splitlines())
    return [record for record in records if record["model"] == model and record["id"] not in CORRECTED]


@pytest.mark.parametrize("model", released.MODELS)
def test_seeded_requests_keep_their_tokens(model):
    engine, requests = released.engine_and_requests(model)
    names = {record["id"] for record in recorded(model)}  # a model that was on the general path then has fewer
    requests = [request for request in requests if request.id in names]
    assert [released.kept(model, completion) for completion in engine.generate(requests)] == recorded(model)
    if engine.fast_path:  # and as they were recorded, one by one, which the general path is slow at
        alone = [completion for request in requests for completion in engine.generate(request)]
        assert [released.kept(model, completion) for completion in alone] == recorded(model)


def test_every_name_flag_and_route_stays_with_its_default():
    then, now = json.loads(released.INTERFACE.read_text()), released.interface()
    assert {name: now.get(name, "gone") for name in then} == then
    assert [name for name in now.keys() - then.keys() if _is_required(name, now, then)] == []


def _is_required(name, now, then):
    """A new argument of a released function must have a default, or gather any number of values."""
    return name.partition("(")[0] in then and str(now[name]).startswith("required") and name not in GATHERING
