"""Small engines, requests and assertions for the tests of CUDA graphs."""

from collections import Counter

import pytest
import torch

import tiny
from faults import check_blocks
from tiltlm import Request
from tiltlm.engine import core_of
from tiltlm_engine.models.graphs import Graphs
from tiltlm_engine.runners import model_runner

graph_devices = pytest.mark.parametrize("device", [tiny.REPLAYED, tiny.CUDA], indirect=True)


def small_engine(device, **options):
    model = tiny.model("llama", num_attention_heads=2, num_key_value_heads=1, num_hidden_layers=1)
    return tiny.engine_on(device, model, **options)


def make_request(prompt_len, max_tokens, *controls, **fields):
    fields = {"ignore_eos": True, "seed": prompt_len, "top_k": 20} | fields
    return Request(tiny.random_prompt(prompt_len), controls=controls, max_tokens=max_tokens, **fields)


def graphs_of(engine):
    return core_of(engine).runner.graphs


def assert_matches_eager(engine, requests):
    """Asserts that the outputs match an eager CPU engine's. Returns the number of captured graphs of each name."""
    for actual, expected in zip(engine.generate(requests), small_engine("cpu").generate(requests), strict=True):
        assert (actual.token_ids, actual.text) == (expected.token_ids, expected.text) and actual.token_ids
        assert actual.token_logprobs == pytest.approx(expected.token_logprobs, abs=1e-3)
    check_blocks(engine)
    assert engine.stats().cache_bytes_used == 0
    return Counter(event.name for event in graphs_of(engine).events if not event.failure)


def make_graphs(device):
    """Returns an empty `Graphs` for the Triton backend, and its torch device."""
    torch_device = torch.device("cuda" if device == "cuda" else "cpu")
    return Graphs(model_runner.default_recorder(torch_device, "triton"), torch_device), torch_device
