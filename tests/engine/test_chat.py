"""Chat turns as the model reads them, and the tokens that end a sample."""

import copy

import pytest

import tiny
from tiltlm import Engine, LogitBias, Request, RequestError
from tiltlm.engine import core_of

ASKED = [{"role": "user", "content": "Hi"}]
BEGUN = [*ASKED, {"role": "assistant", "content": "The lake"}]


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
        ({"messages": ASKED}, "assistant:"),
        ({"messages": ASKED, "chat_template_kwargs": {"enable_thinking": False}}, "assistant: [no thought]"),
        ({"messages": BEGUN}, "assistant: The lake"),
        ({"messages": BEGUN, "continue_final_message": False}, "assistant: The lake<end>assistant:"),
        ({"messages": [*ASKED, {"role": "assistant", "content": ""}]}, "assistant:"),
    ],
)
def test_the_prompt_that_turns_give(engine, fields, ending):
    assert engine.generate(**fields, max_tokens=1)[0].prompt == "user: Hi<end>" + ending


@pytest.mark.parametrize("given", [{"chat_template": "{{ 7 * 7 }}"}, {"tokenize": True}, {"messages": []}, ["a"]])
def test_a_request_cannot_replace_the_template(engine, given):
    with pytest.raises(RequestError, match="chat_template_kwargs"):
        engine.generate(messages=ASKED, chat_template_kwargs=given)


@pytest.mark.parametrize("family", ["gpt2", "opt"])
def test_a_stop_token_ends_a_sample_as_the_end_of_text_does(family):
    engine, fields = tiny.engine(family), {"seed": 0, "ignore_eos": True, "max_tokens": 12}
    [whole] = engine.generate("The", **fields)
    stops = whole.token_ids[5:7]
    kept = whole.token_ids[: min(map(whole.token_ids.index, stops)) + 1]
    [cut], streamed = (
        engine.generate("The", stop_token_ids=stops, **fields),
        list(engine.stream("The", stop_token_ids=stops, **fields)),
    )
    assert (cut.token_ids, cut.finish_reason, cut.text) == (
        kept,
        "stop",
        tiny.tokenizer().decode(kept[:-1], skip_special_tokens=True),
    )
    assert "".join(chunk.text for chunk in streamed) == cut.text
    for beams in (1, 2):
        [held] = engine.generate(
            "The", stop_token_ids=[9], min_tokens=3, num_beams=beams, controls=[LogitBias({9: 50.0})], **fields
        )
        assert len(held.token_ids) == 4 and held.token_ids[-1] == 9
    with pytest.raises(RequestError, match="stop_token_ids"):
        engine.generate("The", stop_token_ids=[420])


def test_min_p_keeps_the_tokens_near_the_likeliest(engine):
    fields = {"max_tokens": 1, "seed": 0, "top_k": -1, "temperature": 1.3}
    [best] = engine.generate("The", logprobs=20, **fields)[0].logprobs
    likely = {token for token, value in best if value >= best[0][1] - 1.2039728}
    assert 1 < len(likely) < 20
    for more in ({"n": 300}, {"n": len(likely), "unique_first_token": True}):
        assert {x.token_ids[0] for x in engine.generate("The", min_p=0.3, **fields, **more)} == likely
    assert core_of(engine).prepare(Request("A", top_k=-1)).top_k == 0
