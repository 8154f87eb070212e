"""The vLLM and SGLang adapters, driven by stand-ins that follow those hosts' contracts."""

import importlib
import json
import os
import random
import subprocess
import sys
import types
import weakref
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import tiny
from tiltlm import corpus_from_texts
from tiltlm.hosts import remote
from tiltlm.transformers import SteeringProcessor

ROOT, V = Path(__file__).parents[2], len(tiny.tokenizer())
BY_SLOT, BY_PLACE = "vllm.v1.worker.gpu.sample.logits_processor", "vllm.v1.sample.logits_processor"
WISHES = [
    None,
    [{"type": "niwf", "corpus": "notes"}],
    [{"type": "valence", "target": "positive"}, {"type": "logit_bias", "bias": {"9": 2}}],
    [{"type": "ppmi", "corpus": "notes", "context": "cipher", "min_count": 1}],
]


class Aborted:
    def __init__(self, message, status, kind):
        self.message, self.status = message, status


class Req:
    to_finish = None

    def __init__(self, seed):
        draw = random.Random(seed)
        self.controls, self.tokenizer = WISHES[seed % 4], tiny.tokenizer()
        self.origin_input_ids, self.output_ids = tiny.random_prompt(draw.randint(1, 9), seed), []
        self.extra_args = self.controls and {"controls": json.dumps(self.controls)}

    def right(self, drafts=()):
        """From a new transformers processor, given the sequence one token at a time."""
        controls = [x | {"corpus": Req.index} if "corpus" in x else x for x in self.controls or ()]
        processor, ids = (
            SteeringProcessor(self.tokenizer, controls),
            [*self.origin_input_ids, *self.output_ids, *drafts],
        )
        for end in range(len(self.origin_input_ids), len(ids) + 1):
            scores = processor(torch.tensor([ids[:end]]), torch.zeros(1, V))
        return scores[0]


@pytest.fixture
def load(monkeypatch, tmp_path):
    Req.index = str(tmp_path / "notes.safetensors")
    corpus_from_texts([tiny.TEXT], tiny.tokenizer()).save(Req.index)
    monkeypatch.setenv("TILTLM_ASSETS", json.dumps({"notes": Req.index}))
    remote._operators_assets.cache_clear()

    def adapter(host, *interfaces):
        members = {name: {"LogitsProcessor": type("LogitsProcessor", (), {})} for name in interfaces}
        members["vllm.tokenizers"] = {"cached_tokenizer_from_config": lambda config: tiny.tokenizer()}
        members["sglang.srt.sampling.custom_logit_processor"] = {"CustomLogitProcessor": object}
        for name, own in ({"vllm": {}} | members).items():
            monkeypatch.setitem(sys.modules, name, module := types.ModuleType(name))
            vars(module).update(own)
        monkeypatch.setitem(sys.modules, Req.__module__, SimpleNamespace(FINISH_ABORT=Aborted))
        sys.modules.pop(f"tiltlm.{host}", None)
        return importlib.import_module(f"tiltlm.{host}")

    return adapter


def some_tokens(draw, count):
    return [draw.randrange(257, V) for _ in range(count)]


def test_vllm_batch_updates(load):
    processor = load("vllm", BY_PLACE).SteeringLogitsProcessor(SimpleNamespace(model_config=None), "cpu", False)
    draw, batch = random.Random(0), []
    for step in range(16):
        removed, added, moved = [], [], []
        if len(batch) > 3 and step % 2:
            removed.append(gone := draw.randrange(len(batch) - 1))
            moved.append((len(batch) - 1, gone, SimpleNamespace(name="UNIDIRECTIONAL")))
            batch[gone] = batch.pop()
        else:
            place, new = draw.choice([0, len(batch), len(batch)]), Req(step // 2 + step)
            batch[place : place + 1] = [new]
            added.append((place, new, new.origin_input_ids, new.output_ids))
        if len(batch) > 1:
            one, other = draw.sample(range(len(batch)), 2)
            moved.append((one, other, SimpleNamespace(name="SWAP")))
            batch[one], batch[other] = batch[other], batch[one]
        processor.update_state(SimpleNamespace(removed=removed, added=added, moved=moved))
        assert torch.allclose(processor.apply(torch.zeros(len(batch), V)), torch.stack([x.right() for x in batch]))
        for request in batch:
            request.output_ids += some_tokens(draw, 1)


def test_vllm_recycled_slots_with_drafts_and_partial_prompts(load):
    history, lengths = torch.zeros(3, 99, dtype=torch.int32), np.zeros(3, int)
    states = SimpleNamespace(all_token_ids=SimpleNamespace(gpu=history), prompt_len=SimpleNamespace(np=lengths))
    processor = load("vllm", BY_SLOT).SteeringLogitsProcessor(SimpleNamespace(model_config=None), states)
    draw, slots = random.Random(0), {}
    for step in range(12):
        slot, new = step % 3, Req(step)
        new.output_ids += some_tokens(draw, step % 5 == 0)  # as after a preemption
        slots[slot], lengths[slot] = new, len(new.origin_input_ids)
        assert processor.add_request(slot, new) == bool(new.controls)
        rows, right = [], []
        for index in draw.sample(list(slots), len(slots)):
            request = slots[index]
            ids, drafts = request.origin_input_ids + request.output_ids, some_tokens(draw, draw.randrange(3))
            history[index, : len(ids)] = torch.tensor(ids)
            if request is new and step % 4 == 1 and lengths[index] > 1:
                rows.append((index, 0, ids[0], 0))
                right.append(torch.zeros(V))
                continue
            rows += [(index, k, token, len(ids) - 1 + k) for k, token in enumerate([ids[-1], *drafts])]
            right += [request.right(drafts[:k]) for k in range(len(drafts) + 1)]
            request.output_ids += drafts[: draw.randrange(3)] + some_tokens(draw, 1)
        names = ("expanded_idx_mapping", "expanded_local_pos", "input_ids", "pos")
        ctx = SimpleNamespace(
            idx_mapping_np=np.array(list(slots)), **dict(zip(names, torch.tensor(rows).T, strict=True))
        )
        assert torch.allclose(processor.apply(torch.zeros(len(rows), V), ctx), torch.stack(right))


@pytest.mark.parametrize(
    ("controls", "cause"),
    [
        ('[{"type": "pplm", "label": "positive"}]', "tiltlm serve"),
        (['{"type": "lookahead", "label": "positive"}'], "tiltlm serve"),
        ('{"type": "niwf", "corpus": "README.md"}', "TILTLM_ASSETS"),
        ('{"type": "ppmi", "corpus": "notes", "context": "zebra"}', "zebra"),
        ("[{", "not JSON"),
    ],
)
def test_vllm_refuses_at_admission(load, controls, cause):
    kind = load("vllm", BY_SLOT, BY_PLACE).SteeringLogitsProcessor
    assert all(issubclass(kind, sys.modules[name].LogitsProcessor) for name in (BY_SLOT, BY_PLACE))
    with pytest.raises(ValueError, match=cause):
        kind.validate_params(SimpleNamespace(extra_args={"controls": controls}))


def test_vllm_ends_a_request_that_only_the_worker_can_refuse(load, caplog):
    processor = load("vllm", BY_PLACE).SteeringLogitsProcessor(SimpleNamespace(model_config=None), "cpu", False)
    bad, good = Req(0), Req(1)
    bad.extra_args = {"controls": '{"type": "logit_bias", "bias": {"99999": 1}}'}
    added = [(place, x, x.origin_input_ids, x.output_ids) for place, x in enumerate([bad, good])]
    processor.update_state(SimpleNamespace(removed=[], added=added, moved=[]))
    logits = processor.apply(torch.zeros(2, V))
    assert logits[0].isfinite().nonzero().tolist() == [[0]] and logits[1].equal(good.right()) and "99999" in caplog.text


def test_sglang(load):
    kind, draw = load("sglang").SteeringLogitProcessor, random.Random(0)
    requests, bad = [Req(seed) for seed in range(1, 4)], Req(0)
    params = [kind.params(x.controls) | {"__req__": weakref.proxy(x)} for x in requests]
    refused = {"controls": '{"type": "niwf", "corpus": "README.md"}', "__req__": weakref.proxy(bad)}
    for step in range(4):
        drafts = some_tokens(draw, step % 3)
        logits = kind()(
            torch.zeros(5, V), [*(x | {"__uncommitted_output_ids__": drafts} for x in params), None, refused]
        )
        assert torch.allclose(logits[:3], torch.stack([x.right(drafts) for x in requests])) and not logits[3:].any()
        for request in requests:
            request.output_ids += some_tokens(draw, 2)
    assert bad.to_finish.status == 400 and "README.md" in bad.to_finish.message and not requests[0].to_finish
    with pytest.raises(ValueError, match="tiltlm serve"):
        kind.params([{"type": "pplm", "label": "positive"}])


@pytest.mark.checkpoint
@pytest.mark.skipif("VLLM_PYTHON" not in os.environ, reason="needs VLLM_PYTHON, a Python that has vLLM and tiltlm")
def test_inside_a_real_vllm():
    """VLLM_USE_V2_MODEL_RUNNER chooses the interface."""
    subprocess.run([os.environ["VLLM_PYTHON"], ROOT / "tests" / "inside_vllm.py"], check=True)
