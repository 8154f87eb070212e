"""Validation of a `Request`, built in Python or from JSON."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tiny
from tiltlm import NIWF, LogitBias, Request, RequestError
from tiltlm_engine.text.vocabulary import Vocabulary

ENGINE = tiny.engine(allow_paths=False)


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        *(
            ({name: bad}, name)
            for name in ("temperature", "top_p", "repetition_penalty")
            for bad in (math.nan, math.inf, -1)
        ),
        *(({name: value}, name) for name, value in [("n", 1025), ("logprobs", 21), ("max_tokens", 0), ("top_k", 1.5)]),
        *(({"stop": value}, "stop") for value in ("", ["a"] * 17, [3])),
        *(({"prompt": value}, "prompt") for value in ("a\ud800", [], [-1], [10**6], 5, "a " * 3000)),
        ({"max_tokens": 1024}, "max_tokens"),
        ({"min_tokens": 33}, "min_tokens"),
        ({"seed": True}, "seed"),
        ({"max_token": 3}, "max_token"),
        ({"messages": [{"role": "user", "content": "Hi"}]}, "prompt"),
        ({"prompt": None, "messages": [{"role": "user"}]}, "messages"),
        ({"controls": [{"type": "niwf"}] * 9}, "controls"),
        ({"controls": [{"type": "nope"}]}, "type"),
        ({"controls": [{"type": "niwf", "strenght": 2}]}, "strenght"),
        ({"controls": [{"type": "niwf", "form": "cubic"}]}, "form"),
        ({"controls": [{"type": "ppmi", "corpus": "prompt"}]}, "context"),
        ({"controls": [{"type": "logit_bias", "bias": {"5": math.inf}}]}, "bias"),
    ],
)
def test_a_refusal_names_its_field(fields, field):
    with pytest.raises(RequestError, match=field) as excinfo:
        ENGINE.submit(Request.from_dict({"prompt": "The", **fields}))
    assert excinfo.value.field == field


def test_json_and_python_build_the_same_request():
    controls = [{"type": "niwf", "k": 9}, {"type": "logit_bias", "bias": {"5": -2}}]
    built = Request.from_dict({"prompt": "The", "stop": "\n", "seed": None, "controls": controls})
    assert built == Request("The", stop=["\n"], controls=[NIWF(k=9), LogitBias({5: -2.0})])


@pytest.mark.parametrize(
    ("prompt", "add_bos", "length"),
    [("", None, 1), ("The", None, 1), ("The", True, 2), ("<end>The", True, 2), ([5], True, 1)],
)
def test_bos_is_added_only_to_an_empty_prompt_or_on_request(prompt, add_bos, length):
    assert ENGINE.generate(prompt, add_bos=add_bos, max_tokens=1)[0].prompt_tokens == length


JSON_SCALARS = (
    st.none() | st.booleans() | st.integers(-3, 9) | st.integers() | st.floats() | st.sampled_from(["", "a", "prompt"])
)
JSON_VALUES = st.recursive(
    JSON_SCALARS, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("5"), inner), max_leaves=3
)
BASE_CONTROLS = [
    {"type": "logit_bias", "bias": {}},
    {"type": "niwf", "corpus": "prompt"},
    {"type": "ppmi", "corpus": "prompt", "context": "a"},
]
CONTROL_FIELDS = ["bias", "strength", "once", "k", "w0", "w1", "form", "context", "min_count", "variants", "type"]


@settings(max_examples=300)
@given(
    fields=st.dictionaries(st.sampled_from(list(vars(Request("")))), JSON_VALUES, max_size=1),
    base=st.sampled_from(BASE_CONTROLS),
    changes=st.dictionaries(st.sampled_from(CONTROL_FIELDS), JSON_VALUES, max_size=1),
)
def test_any_json_runs_or_is_refused(fields, base, changes):
    try:
        ENGINE.submit(Request.from_dict({"prompt": "a lake", "max_tokens": 2, "controls": [base | changes], **fields}))
    except RequestError as error:
        assert error.field and not ENGINE.has_work
    else:
        assert all(chunk.error is None for chunk in tiny.drain(ENGINE))


def test_a_long_prompt_is_tokenised_no_further_than_the_limit(monkeypatch):
    engine = tiny.engine_for(tiny.model("llama", max_position_embeddings=8192))
    encode, sizes = Vocabulary.encode_prompt, []
    monkeypatch.setattr(
        Vocabulary, "encode_prompt", lambda self, text, **x: sizes.append(len(text)) or encode(self, text, **x)
    )
    with pytest.raises(RequestError, match="too long"):
        engine.generate("a b " * 500_000)
    assert sum(sizes) < 50_000
    assert engine.generate(" database" * 8191, max_tokens=1)[0].prompt_tokens == 8191
