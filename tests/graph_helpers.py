"""Small engines and requests for the tests of graphs."""

from collections import Counter

import pytest
import torch

import tiny
from faults import check_blocks
from tiltlm import Request
from tiltlm.engine import core_of
from tiltlm_engine.models.graphs import Graphs
from tiltlm_engine.runners import model_runner

devices = pytest.mark.parametrize("device", [tiny.REPLAYED, tiny.CUDA], indirect=True)


def small_engine(device, **options):
    model = tiny.model("llama", num_attention_heads=2, num_key_value_heads=1, num_hidden_layers=1)
    return tiny.on(device, model, **options)


def request(length, tokens, *controls, **fields):
    fields = {"ignore_eos": True, "seed": length, "top_k": 20} | fields
    return Request(tiny.random_prompt(length), controls=controls, max_tokens=tokens, **fields)


def graphs_of(engine):
    return core_of(engine).runner.graphs


def assert_as_eager(engine, requests):
    """The eager steps are those of the CPU's own back end. Gives the number of graphs of each name."""
    for one, other in zip(engine.generate(requests), small_engine("cpu").generate(requests), strict=True):
        assert (one.token_ids, one.text) == (other.token_ids, other.text) and one.token_ids
        assert one.token_logprobs == pytest.approx(other.token_logprobs, abs=1e-3)
    check_blocks(engine)
    assert engine.stats().cache_bytes_used == 0
    return Counter(event.name for event in graphs_of(engine).events if not event.failure)


def new_graphs(device):
    place = torch.device("cuda" if device == "cuda" else "cpu")
    return Graphs(model_runner.default_recorder(place, "triton"), place), place
