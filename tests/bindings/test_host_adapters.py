"""The vLLM and SGLang adapters, driven by fakes that follow those engines' contracts."""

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
from tiltlm.adapters import servers
from tiltlm.transformers import SteeringProcessor

ROOT, VOCAB = Path(__file__).parents[2], len(tiny.tokenizer())
SLOT_INTERFACE, ROW_INTERFACE = "vllm.v1.worker.gpu.sample.logits_processor", "vllm.v1.sample.logits_processor"
CONTROL_SETS = [
    None,
    [{"type": "niwf", "corpus": "notes"}],
    [{"type": "valence", "target": "positive"}, {"type": "logit_bias", "bias": {"9": 2}}],
    [{"type": "ppmi", "corpus": "notes", "context": "cipher", "min_count": 1}],
]


class FakeAbort:
    def __init__(self, message, status, kind):
        self.message, self.status = message, status


class FakeRequest:
    to_finish = None

    def __init__(self, seed):
        rng = random.Random(seed)
        self.controls, self.tokenizer = CONTROL_SETS[seed % 4], tiny.tokenizer()
        self.origin_input_ids, self.output_ids = tiny.random_prompt(rng.randint(1, 9), seed), []
        self.extra_args = self.controls and {"controls": json.dumps(self.controls)}

    def expected_bias(self, drafts=()):
        """Returns the bias that a new transformers processor gives when fed the sequence one token at a time."""
        controls = [x | {"corpus": FakeRequest.corpus_path} if "corpus" in x else x for x in self.controls or ()]
        processor = SteeringProcessor(self.tokenizer, controls)
        ids = [*self.origin_input_ids, *self.output_ids, *drafts]
        for end in range(len(self.origin_input_ids), len(ids) + 1):
            scores = processor(torch.tensor([ids[:end]]), torch.zeros(1, VOCAB))
        return scores[0]


@pytest.fixture
def load_adapter(monkeypatch, tmp_path):
    """Returns a function that imports an adapter against fake vLLM and SGLang modules."""
    FakeRequest.corpus_path = str(tmp_path / "notes.safetensors")
    corpus_from_texts([tiny.TEXT], tiny.tokenizer()).save(FakeRequest.corpus_path)
    monkeypatch.setenv("TILTLM_ASSETS", json.dumps({"notes": FakeRequest.corpus_path}))
    servers._load_environment.cache_clear()

    def adapter(module_name, *interfaces):
        members = {name: {"LogitsProcessor": type("LogitsProcessor", (), {})} for name in interfaces}
        members["vllm.tokenizers"] = {"cached_tokenizer_from_config": lambda config: tiny.tokenizer()}
        members["sglang.srt.sampling.custom_logit_processor"] = {"CustomLogitProcessor": object}
        for name, attributes in ({"vllm": {}} | members).items():
            monkeypatch.setitem(sys.modules, name, module := types.ModuleType(name))
            vars(module).update(attributes)
        monkeypatch.setitem(sys.modules, FakeRequest.__module__, SimpleNamespace(FINISH_ABORT=FakeAbort))
        sys.modules.pop(f"tiltlm.{module_name}", None)
        return importlib.import_module(f"tiltlm.{module_name}")

    return adapter


def random_tokens(rng, count):
    return [rng.randrange(257, VOCAB) for _ in range(count)]


def test_vllm_batch_updates(load_adapter):
    processor = load_adapter("vllm", ROW_INTERFACE).SteeringLogitsProcessor(
        SimpleNamespace(model_config=None), "cpu", False
    )
    rng, batch = random.Random(0), []
    for step in range(16):
        removed, added, moved = [], [], []
        if len(batch) > 3 and step % 2:
            removed.append(removed_row := rng.randrange(len(batch) - 1))
            moved.append((len(batch) - 1, removed_row, SimpleNamespace(name="UNIDIRECTIONAL")))
            batch[removed_row] = batch.pop()
        else:
            row, new = rng.choice([0, len(batch), len(batch)]), FakeRequest(step // 2 + step)
            batch[row : row + 1] = [new]
            added.append((row, new, new.origin_input_ids, new.output_ids))
        if len(batch) > 1:
            one, other = rng.sample(range(len(batch)), 2)
            moved.append((one, other, SimpleNamespace(name="SWAP")))
            batch[one], batch[other] = batch[other], batch[one]
        processor.update_state(SimpleNamespace(removed=removed, added=added, moved=moved))
        expected = torch.stack([request.expected_bias() for request in batch])
        assert torch.allclose(processor.apply(torch.zeros(len(batch), VOCAB)), expected)
        for request in batch:
            request.output_ids += random_tokens(rng, 1)


def test_vllm_recycled_slots_with_drafts_and_partial_prompts(load_adapter):
    history, lengths = torch.zeros(3, 99, dtype=torch.int32), np.zeros(3, int)
    states = SimpleNamespace(all_token_ids=SimpleNamespace(gpu=history), prompt_len=SimpleNamespace(np=lengths))
    processor = load_adapter("vllm", SLOT_INTERFACE).SteeringLogitsProcessor(SimpleNamespace(model_config=None), states)
    rng, slots = random.Random(0), {}
    for step in range(12):
        slot, new = step % 3, FakeRequest(step)
        new.output_ids += random_tokens(rng, step % 5 == 0)  # as after a preemption
        slots[slot], lengths[slot] = new, len(new.origin_input_ids)
        assert processor.add_request(slot, new) == bool(new.controls)
        rows, expected = [], []
        for index in rng.sample(list(slots), len(slots)):
            request = slots[index]
            ids, drafts = request.origin_input_ids + request.output_ids, random_tokens(rng, rng.randrange(3))
            history[index, : len(ids)] = torch.tensor(ids)
            if request is new and step % 4 == 1 and lengths[index] > 1:
                rows.append((index, 0, ids[0], 0))
                expected.append(torch.zeros(VOCAB))
                continue
            rows += [(index, k, token, len(ids) - 1 + k) for k, token in enumerate([ids[-1], *drafts])]
            expected += [request.expected_bias(drafts[:k]) for k in range(len(drafts) + 1)]
            request.output_ids += drafts[: rng.randrange(3)] + random_tokens(rng, 1)
        names = ("expanded_idx_mapping", "expanded_local_pos", "input_ids", "pos")
        columns = dict(zip(names, torch.tensor(rows).T, strict=True))
        ctx = SimpleNamespace(idx_mapping_np=np.array(list(slots)), **columns)
        assert torch.allclose(processor.apply(torch.zeros(len(rows), VOCAB), ctx), torch.stack(expected))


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
def test_vllm_rejects_at_admission(load_adapter, controls, cause):
    processor_class = load_adapter("vllm", SLOT_INTERFACE, ROW_INTERFACE).SteeringLogitsProcessor
    assert all(
        issubclass(processor_class, sys.modules[name].LogitsProcessor) for name in (SLOT_INTERFACE, ROW_INTERFACE)
    )
    with pytest.raises(ValueError, match=cause):
        processor_class.validate_params(SimpleNamespace(extra_args={"controls": controls}))


def test_vllm_ends_a_request_that_only_the_worker_can_reject(load_adapter, caplog):
    processor = load_adapter("vllm", ROW_INTERFACE).SteeringLogitsProcessor(
        SimpleNamespace(model_config=None), "cpu", False
    )
    bad, good = FakeRequest(0), FakeRequest(1)
    bad.extra_args = {"controls": '{"type": "logit_bias", "bias": {"99999": 1}}'}
    added = [(row, x, x.origin_input_ids, x.output_ids) for row, x in enumerate([bad, good])]
    processor.update_state(SimpleNamespace(removed=[], added=added, moved=[]))
    logits = processor.apply(torch.zeros(2, VOCAB))
    assert logits[0].isfinite().nonzero().tolist() == [[0]]
    assert logits[1].equal(good.expected_bias()) and "99999" in caplog.text


def test_sglang_biases_rows_and_aborts_invalid_requests(load_adapter):
    processor_class, rng = load_adapter("sglang").SteeringLogitProcessor, random.Random(0)
    requests, bad = [FakeRequest(seed) for seed in range(1, 4)], FakeRequest(0)
    params = [processor_class.params(x.controls) | {"__req__": weakref.proxy(x)} for x in requests]
    invalid = {"controls": '{"type": "niwf", "corpus": "README.md"}', "__req__": weakref.proxy(bad)}
    for step in range(4):
        drafts = random_tokens(rng, step % 3)
        with_drafts = [entry | {"__uncommitted_output_ids__": drafts} for entry in params]
        logits = processor_class()(torch.zeros(5, VOCAB), [*with_drafts, None, invalid])
        assert torch.allclose(logits[:3], torch.stack([x.expected_bias(drafts) for x in requests]))
        assert not logits[3:].any()
        for request in requests:
            request.output_ids += random_tokens(rng, 2)
    assert bad.to_finish.status == 400 and "README.md" in bad.to_finish.message and not requests[0].to_finish
    with pytest.raises(ValueError, match="tiltlm serve"):
        processor_class.params([{"type": "pplm", "label": "positive"}])


@pytest.mark.checkpoint
@pytest.mark.skipif("VLLM_PYTHON" not in os.environ, reason="needs VLLM_PYTHON, a Python that has vLLM and tiltlm")
def test_inside_a_real_vllm():
    """VLLM_USE_V2_MODEL_RUNNER chooses the interface."""
    subprocess.run([os.environ["VLLM_PYTHON"], ROOT / "tests" / "inside_vllm.py"], check=True)
