"""Replayed steps against eager ones. Without a GPU, a stand-in replays the work with the inputs it was recorded on."""

import pytest
import torch

import tiny
from tiltlm import PPLM, Lookahead, Request
from tiltlm.engine import core_of
from tiltlm_engine.models.graph_input import row_bucket
from tiltlm_engine.runners import building
from tiltlm_engine.runners.graphs import Graphs, cuda_recorder

DEVICES = [
    pytest.param("cpu", marks=pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")),
    pytest.param("cuda", marks=pytest.mark.cuda),
]
STRONG = {"step_size": 0.2, "iterations": 2}
DYNAMIC = PPLM(head=tiny.head(), label="positive", threshold="dynamic", lexicon=tiny.lexicon()[0], **STRONG)
BAG = PPLM(token_ids=[5, 40, 300], step_size=0.2)


def replaying(monkeypatch, device, spoiled=None):
    """An engine, and how often each of its graphs has run. The graph numbered `spoiled` gives wrong results."""
    record, replays = cuda_recorder(torch.device(device)) if device == "cuda" else tiny.stand_in_recorder, []

    def counting(work):
        (replay, results), number = record(work), len(replays)
        replays.append(0)

        def counted():
            replay()
            replays[number] += 1
            if number == spoiled:
                results[0].add_(1 + results[0].abs().max())

        return counted, results

    monkeypatch.setattr(building, "Graphs", lambda _: Graphs(counting))
    return small_engine(device), replays


def small_engine(device, **options):
    model = tiny.model("llama", num_attention_heads=2, num_key_value_heads=1)
    return tiny.Engine.from_model(model, tiny.tokenizer(), device=device, **options)


def requests(*rows):
    shared = {"ignore_eos": True, "seed": 0, "logprobs": 5}
    return [
        Request(tiny.random_prompt(length), controls=[control] if control else [], max_tokens=tokens, **shared)
        for control, length, tokens in rows
    ]


def assert_same(completions, expected):
    for one, other in zip(completions, expected, strict=True):
        assert one.token_ids == other.token_ids and one.token_ids
        assert one.token_logprobs == pytest.approx(other.token_logprobs, abs=1e-3)


@pytest.mark.parametrize("device", DEVICES)
def test_decode_steps_share_a_graph_for_each_bucket(monkeypatch, device, caplog):
    batch = requests((None, 3, 3), (None, 14, 5), (None, 40, 7), (None, 1, 9))
    expected = small_engine("cpu").generate(batch)
    engine, replays = replaying(monkeypatch, device)
    assert_same(engine.generate(batch), expected)
    # One row: the check at start-up and two steps. Four and three rows: four steps, the first eager. Two rows: two.
    assert replays == [3, 3, 1] and not caplog.text


@pytest.mark.parametrize("device", DEVICES)
def test_pplm_replays_as_rows_leave_and_caches_grow(monkeypatch, device, caplog):
    ahead = Lookahead(head=tiny.head(), label="positive")
    batch = requests((DYNAMIC, 14, 6), (DYNAMIC, 4, 4), (DYNAMIC, 9, 6), (BAG, 6, 5), (None, 3, 6), (ahead, 3, 3))
    expected = small_engine("cpu").generate(batch)
    engine, replays = replaying(monkeypatch, device)
    assert_same(engine.generate(batch), expected)
    assert max(replays) >= 5 and not caplog.text


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("spoiled", "name"), [(0, "decode step"), (1, "iteration"), (2, "last pass")])
def test_a_graph_that_differs_is_dropped_with_a_warning(monkeypatch, device, caplog, spoiled, name):
    batch = requests((DYNAMIC, 5, 3), (DYNAMIC, 7, 3), (DYNAMIC, 2, 3))
    expected = small_engine("cpu").generate(batch)
    engine, replays = replaying(monkeypatch, device, spoiled)
    assert_same(engine.generate(batch), expected)
    assert len(replays) == spoiled + 1 and replays[-1] == 1
    assert caplog.text.count("running eagerly") == 1 and f"{name} failed" in caplog.text


@pytest.mark.cuda
@pytest.mark.parametrize("wanted", [True, False])
def test_a_gpu_has_graphs_unless_they_are_turned_off(wanted):
    assert core_of(small_engine("cuda", cuda_graphs=wanted)).runner.model.graphs.enabled == wanted


def test_buckets_are_few_and_waste_little():
    assert sorted({row_bucket(rows) for rows in range(1, 65)}) == [1, 2, 4, 8, 16, 32, 48, 64]
    assert all(0 <= row_bucket(rows) - rows < 16 for rows in range(1, 2000))


@pytest.mark.cuda
@pytest.mark.parametrize("family", ["gpt2", "gpt_neox"])
def test_beams_on_a_gpu_are_the_cpus(family):
    fields = {"num_beams": 4, "n": 2, "unique_first_token": True, "max_tokens": 20}
    cpu, gpu = (tiny.engine(family, device=device).generate("The lake", **fields) for device in ("cpu", "cuda"))
    assert [x.token_ids for x in gpu] == [x.token_ids for x in cpu]
