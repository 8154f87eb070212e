"""Chat templates, stop tokens and min-p."""

import copy

import pytest

import tiny
from tiltlm import Engine, LogitBias, Request, RequestError
from tiltlm.engine import core_of

USER_TURN = [{"role": "user", "content": "Hi"}]
PARTIAL_REPLY = [*USER_TURN, {"role": "assistant", "content": "The lake"}]


@pytest.fixture(scope="module")
def engine():
    tokenizer = copy.deepcopy(tiny.tokenizer())
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}{% if add_generation_prompt %}"
        "assistant:{% if enable_thinking is false %} [no thought]{% endif %}{% endif %}"
    )
    return Engine.from_model(tiny.model(), tokenizer)


@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({"messages": USER_TURN}, "assistant:"),
        ({"messages": USER_TURN, "chat_template_kwargs": {"enable_thinking": False}}, "assistant: [no thought]"),
        ({"messages": PARTIAL_REPLY}, "assistant: The lake"),
        ({"messages": PARTIAL_REPLY, "continue_final_message": False}, "assistant: The lake<end>assistant:"),
        ({"messages": [*USER_TURN, {"role": "assistant", "content": ""}]}, "assistant:"),
    ],
)
def test_messages_are_rendered_by_the_chat_template(engine, fields, ending):
    assert engine.generate(**fields, max_tokens=1)[0].prompt == "user: Hi<end>" + ending


@pytest.mark.parametrize("kwargs", [{"chat_template": "{{ 7 * 7 }}"}, {"tokenize": True}, {"messages": []}, ["a"]])
def test_a_request_cannot_replace_the_template(engine, kwargs):
    with pytest.raises(RequestError, match="chat_template_kwargs"):
        engine.generate(messages=USER_TURN, chat_template_kwargs=kwargs)


@pytest.mark.parametrize("family", ["gpt2", "opt"])
def test_a_stop_token_ends_a_sequence_as_eos_does(family):
    engine, fields = tiny.engine(family), {"seed": 0, "ignore_eos": True, "max_tokens": 12}
    [unstopped] = engine.generate("The", **fields)
    stops = unstopped.token_ids[5:7]
    expected_ids = unstopped.token_ids[: min(map(unstopped.token_ids.index, stops)) + 1]
    [stopped] = engine.generate("The", stop_token_ids=stops, **fields)
    streamed = list(engine.stream("The", stop_token_ids=stops, **fields))
    assert (stopped.token_ids, stopped.finish_reason) == (expected_ids, "stop")
    assert stopped.text == tiny.tokenizer().decode(expected_ids[:-1], skip_special_tokens=True)
    assert "".join(chunk.text for chunk in streamed) == stopped.text
    for beams in (1, 2):
        controls = [LogitBias({9: 50.0})]
        [late] = engine.generate("The", stop_token_ids=[9], min_tokens=3, num_beams=beams, controls=controls, **fields)
        assert len(late.token_ids) == 4 and late.token_ids[-1] == 9
    with pytest.raises(RequestError, match="stop_token_ids"):
        engine.generate("The", stop_token_ids=[420])


def test_min_p_keeps_only_tokens_near_the_top_probability(engine):
    fields = {"max_tokens": 1, "seed": 0, "top_k": -1, "temperature": 1.3}
    [top_logprobs] = engine.generate("The", logprobs=20, **fields)[0].logprobs
    likely = {token for token, value in top_logprobs if value >= top_logprobs[0][1] - 1.2039728}
    assert 1 < len(likely) < 20
    for variant in ({"n": 300}, {"n": len(likely), "unique_first_token": True}):
        assert {x.token_ids[0] for x in engine.generate("The", min_p=0.3, **fields, **variant)} == likely
    assert core_of(engine).prepare(Request("A", top_k=-1)).top_k == 0
