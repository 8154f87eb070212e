"""`Engine.from_model` reads the weights of a model that is on the GPU in place. Bytes are counted by storage."""

import copy
import gc

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.multiprocessing.reductions import StorageWeakRef

import tiny
from tiltlm import PPLM, Engine
from tiltlm.bench.random_models import random_model
from tiltlm.engine import core_of
from tiltlm_engine.base.config import EngineConfig
from tiltlm_engine.models.loader import builder
from tiltlm_engine.models.loader.weights import WeightLoader

META, PROMPT = torch.device("meta"), [5, 9, 200, 31, 7]


def storage_bytes(*roots):
    """Returns the bytes of the distinct storages of all tensors in these objects and their attributes."""
    sizes, seen, stack = {}, set(), list(roots)
    while stack:
        if isinstance(x := stack.pop(), torch.Tensor):
            sizes[x.untyped_storage()._cdata] = x.untyped_storage().nbytes()
        elif id(x) not in seen and (isinstance(x, dict | list | tuple) or type(x).__module__.startswith("tiltlm")):
            seen.add(id(x))
            stack += (
                x.values() if isinstance(x, dict) else x if isinstance(x, list | tuple) else [getattr(x, "__dict__", 0)]
            )
    return sum(sizes.values())


def build_on_meta(model):
    pytest.importorskip("triton")
    config = EngineConfig(META, model.dtype, "triton", 1, None, True, False)
    return builder.build_native_model(model, config, model.config.vocab_size)


@pytest.fixture(params=["cpu", tiny.CUDA])
def device(request, monkeypatch):
    """A GPU, or a CPU that shares weights as a GPU does."""
    if request.param == "cpu":
        monkeypatch.setattr(builder, "is_shareable", lambda tensor, device, dtype: tensor.dtype == dtype)
    return request.param


@pytest.mark.parametrize("name", ["llama-8b", "gpt2", "qwen3-30b-a3b-4-layers"])
def test_an_engine_adds_only_its_lm_head_to_the_card(name):
    model = random_model(name, torch.bfloat16, META)
    size, head = storage_bytes(model.state_dict()), model.get_output_embeddings().weight.nbytes
    engines = []
    for count in (1, 2):  # the second engine finds the fused matrices of the first
        engines.append(build_on_meta(model))
        assert storage_bytes(model.state_dict()) == size
        assert count * head <= storage_bytes(model.state_dict(), engines) - size < count * (head + (3 << 20))


def test_a_layers_old_memory_is_freed_before_the_next_is_loaded(monkeypatch):
    model, alive, linear = random_model("llama-1b", torch.bfloat16, META), [], WeightLoader.linear
    old = [StorageWeakRef(layer.mlp.up_proj.weight.untyped_storage()) for layer in model.model.layers]
    monkeypatch.setattr(
        WeightLoader, "linear", lambda *x, **kw: alive.append(sum(not y.expired() for y in old)) or linear(*x, **kw)
    )
    build_on_meta(model)
    assert sorted(set(alive)) == list(range(len(old) + 1))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"attention_bias": True}),
        ("gpt2", {}),
        *tiny.slow_except([0], [tiny.RECENT_FAMILIES["qwen3.5"], *tiny.NON_LLAMA_FAMILIES]),
        *tiny.slow_except([], [x for name, x in tiny.RECENT_FAMILIES.items() if name != "qwen3.5"]),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
@torch.no_grad()
def test_the_engine_is_right_and_the_model_keeps_its_parameters_and_results(device, family, settings):
    reference = tiny.model(family, **settings)
    model, ids = copy.deepcopy(reference).to(device), torch.tensor([PROMPT], device=device)
    parameters, logits = list(model.parameters()), model(ids).logits
    engine = Engine.from_model(model, tiny.tokenizer(), warm_up=False)
    tiny.assert_logprobs_match(engine, reference, PROMPT)
    assert engine.fast_path and all(x is y for x, y in zip(model.parameters(), parameters, strict=True))
    assert all(torch.equal(x.cpu(), reference.state_dict()[name]) for name, x in model.state_dict().items())
    assert torch.equal(model(ids).logits, logits)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_pplm_takes_its_gradients_through_shared_weights(device, family):
    copied = Engine.from_model(
        tiny.model(family).double(), tiny.tokenizer(), dtype="float32", device=device, warm_up=False
    )
    shared = Engine.from_model(tiny.model(family).to(device), tiny.tokenizer(), warm_up=False)
    fields = {"controls": [PPLM(token_ids=[4, 5], iterations=1)], "max_tokens": 3, "logprobs": 1, "seed": 0}
    [ours], [expected] = (engine.generate(PROMPT, **fields) for engine in (shared, copied))
    assert ours.token_ids == expected.token_ids
    assert [x[0][1] for x in ours.logprobs] == pytest.approx([x[0][1] for x in expected.logprobs], abs=1e-3)


def test_the_model_can_still_be_trained_and_saved_and_outlives_the_engine(device, tmp_path):
    reference, ids = tiny.model("llama").to(device), torch.tensor([PROMPT], device=device)
    model = copy.deepcopy(reference)
    optimisers = [torch.optim.SGD(x.parameters(), 0.1) for x in (model, reference)]
    with torch.inference_mode():
        engine = Engine.from_model(model, tiny.tokenizer(), warm_up=False)
    fused = core_of(engine).runner.model.layers[0].mixer.qkv_proj.weight
    assert fused.data_ptr() == model.model.layers[0].self_attn.q_proj.weight.data_ptr()
    del engine, fused
    gc.collect()
    for x, optimiser in zip((model, reference), optimisers, strict=True):
        x(ids, labels=ids).loss.backward()
        optimiser.step()
    model.save_pretrained(tmp_path)
    save_file(model.state_dict(), tmp_path / "plain.safetensors")
    for file in ("model", "plain"):
        torch.testing.assert_close(load_file(tmp_path / f"{file}.safetensors", device), dict(reference.state_dict()))


def test_a_model_that_was_loaded_in_inference_mode_is_shared_too(device):
    with torch.inference_mode():
        model = tiny.model("llama").to(device)
    tiny.assert_logprobs_match(Engine.from_model(model, tiny.tokenizer(), warm_up=False), tiny.model("llama"), PROMPT)
    mlp = model.model.layers[0].mlp
    assert mlp.up_proj.weight.untyped_storage() is mlp.gate_proj.weight.untyped_storage()


@pytest.mark.parametrize("case", ["another dtype", "quantised", "views of a flat buffer", "on a CPU"])
def test_parameters_stay_where_they_are_if_the_engine_cannot_share_them(case, monkeypatch):
    model = tiny.model("llama", hidden_size=64, intermediate_size=64)
    if case != "on a CPU":
        monkeypatch.setattr(builder, "is_shareable", lambda tensor, device, dtype: tensor.dtype == dtype)
    if case == "views of a flat buffer":
        backwards = [*model.parameters()][::-1]
        torch.nn.utils.vector_to_parameters(torch.nn.utils.parameters_to_vector(backwards), backwards)
    addresses = [x.data_ptr() for x in model.parameters()]
    options = {"another dtype": {"dtype": "float16"}, "quantised": {"weights": "int8"}}.get(case, {})
    tiny.assert_logprobs_match(
        Engine.from_model(model, tiny.tokenizer(), **options), model, PROMPT, 0.5 if options else 3e-4
    )
    assert [x.data_ptr() for x in model.parameters()] == addresses
