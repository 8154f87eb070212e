"""Where a constrained text ends under `ignore_eos`."""

import json
import re

import pytest

import tiny
from tiltlm import Ban, Constraint, LogitBias

EAGER_TO_END = LogitBias({0: 50})


@pytest.mark.parametrize("family", ["gpt2", "opt"])
@pytest.mark.parametrize("fields", [{}, {"stop": "zzz"}, {"num_beams": 2}, {"min_tokens": 9}])
@pytest.mark.parametrize("form", [{"choices": ["yes", "no"]}, {"regex": "yes|no"}, {"grammar": 'start: "yes" | "no"'}])
def test_a_finished_form_stops_as_it_does_without_ignore_eos(form, fields, family):
    engine, fields = tiny.engine(family), fields | {"controls": [Constraint(**form)], "seed": 0, "n": 2}
    done = engine.generate("Is it?", ignore_eos=True, **fields)
    assert all(own.finish_reason == "stop" and own.text in ("yes", "no") for own in done)
    assert done == engine.generate("Is it?", **fields)


def test_a_response_format_stops_a_stream():
    asked = {"type": "json_schema", "json_schema": {"schema": {"type": "boolean"}}}
    *_, last = tiny.engine().stream("Is it?", ignore_eos=True, response_format=asked, seed=0)
    assert last.finish_reason == "stop" and isinstance(json.loads(last.completion.text), bool)


@pytest.mark.parametrize(
    ("fields", "digits", "reason"),
    [({}, 6, "stop"), ({"max_tokens": 4}, 4, "length"), ({"stop_token_ids": [0]}, 1, "stop")],
)
def test_a_form_that_may_go_on_does(fields, digits, reason):
    controls = [Constraint(regex="[0-9]{1,6}"), EAGER_TO_END]
    [done] = tiny.engine().generate("The key", ignore_eos=True, controls=controls, seed=0, **fields)
    assert re.fullmatch("[0-9]" * digits, done.text) and done.finish_reason == reason


def test_a_ban_alone_goes_on_past_the_end_of_text():
    [done] = tiny.engine().generate("The", ignore_eos=True, max_tokens=3, controls=[Ban("lake"), EAGER_TO_END])
    assert (done.token_ids, done.finish_reason) == ([0, 0, 0], "length")
