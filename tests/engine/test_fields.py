"""Validation and defaults of the fields of requests, built-in controls and users' controls."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import pydantic
import pytest
import torch
import transformers

import tiny
from tiltlm import NIWF, PPLM, PPMI, BiasControl, Engine, Request, RequestError, Steer


@dataclass(frozen=True, slots=True)
class UserControl(BiasControl):
    """Its field names are ones that a helper of the base class might also use."""

    case: str = "upper"
    defaults: tuple = ()
    share: Annotated[float, pydantic.Field(le=1)] = 0.5
    strength: float = 2.0

    def bias_row(self, scope):
        return torch.zeros(scope.vocabulary.size)


def test_only_inherited_and_annotated_fields_of_a_users_control_are_validated():
    assert UserControl(case=3, defaults=[1]).defaults == [1] and UserControl().strength == 2
    for name, value in [("strength", math.nan), ("once", "yes"), ("share", 2)]:
        with pytest.raises(RequestError, match=f"^{name} must be") as excinfo:
            UserControl(**{name: value})
        assert (excinfo.value.field, excinfo.value.code) == (name, "invalid_request")


def test_numpy_scalars_and_whole_floats_are_converted_to_python_types():
    request = Request([np.int64(4), 5.0], n=2.0, seed=np.uint64(2**64 - 1), top_p=np.float32(0.5), stop=np.str_("a"))
    values = [*request.prompt, request.n, request.seed, request.top_p, *request.stop]
    assert values == [4, 5, 2, 2**64 - 1, 0.5, "a"] and list(map(type, values)) == [int, int, int, int, float, str]


@pytest.mark.parametrize("value", [True, "1", [1], b"1"])
@pytest.mark.parametrize("name", ["n", "temperature"])
def test_bools_strings_and_lists_are_refused_as_numbers(name, value):
    with pytest.raises(RequestError, match=f"{name} must be a (whole )?number"):
        Request("A", **{name: value})


def test_none_selects_a_fields_default():
    names = [field.name for field in dataclasses.fields(Request) if field.name != "prompt"]
    assert Request("A", **dict.fromkeys(names)) == Request("A")
    assert PPMI("prompt", "a", once=None, min_count=None) == PPMI("prompt", "a", min_count=1, include_context=True)


def test_an_unknown_option_of_the_engine_gets_a_suggestion_before_the_model_loads():
    with pytest.raises(RequestError, match="did you mean 'max_batch'"):
        Engine("no/such-model", max_bacth=2)


def test_niwfs_default_strength_depends_on_its_form():
    assert (NIWF().strength, NIWF(form="additive").strength, NIWF(strength=1).strength) == (0.5, 1, 1)


def test_negative_layers_count_from_the_end():
    engine, vector = tiny.engine(), tiny.vector(0)
    runs = [
        engine.generate("The", controls=[Steer(vector, layers=layers)], seed=0, logprobs=0)[0].token_logprobs
        for layers in ([-1, -2], [0, 1], [-1], [1], [1, -1])
    ]
    assert runs[0] == runs[1] != runs[2] == runs[3] == runs[4]
    with pytest.raises(RequestError, match="layers has -3"):
        engine.generate("The", controls=[Steer(vector, layers=[-3])])


@pytest.mark.checkpoint
def test_niwfs_default_keeps_gpt2_fluent():
    name = "openai-community/gpt2"
    engine, hf_model = Engine(name, dtype="float32"), transformers.AutoModelForCausalLM.from_pretrained(name)

    def perplexity(*controls):
        fields = {"n": 16, "seed": 0, "max_tokens": 16, "min_tokens": 16}
        completions = engine.generate("Databases are used in", controls=controls, **fields)
        ids = torch.tensor([engine.tokenizer.encode(x.prompt) + x.token_ids for x in completions])
        with torch.no_grad():
            return hf_model(ids, labels=ids.index_fill(1, torch.arange(completions[0].prompt_tokens), -100)).loss.exp()

    assert 1 < perplexity(NIWF()) / (plain := perplexity()) < 3 < perplexity(NIWF(strength=1)) / plain


def test_pplms_window_side_defaults_to_oldest_for_a_bag_and_recent_for_a_head():
    assert (PPLM(words="a").window_side, PPLM(label=0, words="a").window_side) == ("oldest", "recent")


@pytest.mark.checkpoint
def test_a_bag_with_no_settings_steers_gpt2():
    engine = Engine("openai-community/gpt2", dtype="float32")
    words = ["planet", "galaxy", "space", "universe", "orbit", "spacecraft", "moon", "star", "satellite", "rocket"]

    def count_on_topic(*controls):
        fields = {"n": 8, "seed": 0, "top_k": 10, "add_bos": True, "min_tokens": 32}
        completions = engine.generate(["My sister", "The report", "Last winter"], controls=controls, **fields)
        return sum(bool(set(completion.text.lower().split()) & set(words)) for completion in completions)

    baseline = max(count_on_topic(), count_on_topic(PPLM(words=words, window_side="recent")))
    assert count_on_topic(PPLM(words=words)) >= 6 + baseline
