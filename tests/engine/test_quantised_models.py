"""Engines on quantised weights, against transformers on the same rounded weights."""

import copy
import functools
import statistics

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.pytorch_utils import Conv1D

import tiny
from pplm_autograd import PPLMSettings, ReferencePPLM
from tiltlm import PPLM, Engine, Head, Lookahead, Request, TiltError, Valence
from tiltlm.engine import core_of
from tiltlm_engine.models.loader import safetensors_files
from tiltlm_kernels.quantised.quantiser import dequantise

FAMILIES = [
    ("gpt2", {}),
    ("llama", {"attention_bias": True, "mlp_bias": True}),
    ("llama", {"tie_word_embeddings": True}),
    ("mistral", {"sliding_window": 20}),
    ("qwen2", {}),
    ("qwen3", {"head_dim": 16}),
    ("smollm3", {"no_rope_layer_interval": 2}),
]
UNPADDED = {"intermediate_size": 64}  # the reference has no weights for the rounding errors in a padded input
FIELDS = {"max_tokens": 4, "ignore_eos": True, "seed": 0, "logprobs": 10}
each_weight_format = pytest.mark.parametrize("weights", ["int8", "int4"])


def round_inputs(input_scales, group_size, module, inputs):
    """Rounds a layer's rotated inputs to 8 bits, as the C matmul does, and passes their gradient through."""
    [x], matrix = inputs, tiny.hadamard_matrix(group_size)
    groups = (x * input_scales).unflatten(-1, (-1, group_size)) @ matrix
    steps = groups.abs().amax(-1, keepdim=True) / 127
    rounded = ((groups / steps).round() * steps @ matrix).flatten(-2) / input_scales
    return x + (rounded - x).detach()


def round_inputs_of(module, weight):
    if weight.input_scales is not None:
        module.register_forward_pre_hook(
            functools.partial(round_inputs, weight.input_scales.clone(), weight.group_size)
        )


@torch.no_grad()
def with_dequantised_weights(model, engine):
    """Returns a float64 copy of the model with the engine's dequantised weights, each checked against the original."""
    reference = copy.deepcopy(model).double()
    (embedding := reference.get_input_embeddings().weight).copy_(embedding.half())  # the engine keeps 16 bits
    modules = [x for x in reference.base_model.modules() if isinstance(x, Conv1D | torch.nn.Linear)]
    for layer in core_of(engine).runner.model.layers:
        for linear in (layer.mixer.qkv_proj, layer.out_proj, layer.mlp.up_proj, layer.mlp.down_proj):
            rows = dequantise(linear.weight).cpu()
            while len(rows):
                weight = module.weight.T if isinstance(module := modules.pop(0), Conv1D) else module.weight
                rounded, rows = rows[: len(weight)], rows[len(weight) :]
                assert 0 < (rounded - weight).norm() < {8: 0.01, 6: 0.03, 4: 0.11}[linear.weight.bits] * weight.norm()
                weight.copy_(rounded)
                round_inputs_of(module, linear.weight)
    assert not modules
    return reference


@pytest.mark.parametrize("device", ["cpu", tiny.CUDA], indirect=True)
@each_weight_format
@pytest.mark.parametrize(("family", "settings"), FAMILIES)
@torch.no_grad()
def test_logits_match_transformers_on_the_dequantised_weights(family, settings, weights, device):
    model, prompts = tiny.model(family, **UNPADDED, **settings), [tiny.random_prompt(length) for length in (1, 16, 40)]
    engine = tiny.engine_on(device, model, weights=weights, kv_cache_dtype="float32")
    reference, head = with_dequantised_weights(model, engine), core_of(engine).runner.model.lm_head.projection.weight
    reference.lm_head.weight = torch.nn.Parameter(dequantise(head)[: len(model.lm_head.weight)].cpu().double())
    round_inputs_of(reference.lm_head, head)
    errors = []
    for prompt, completion in zip(prompts, engine.generate(prompts, **FIELDS), strict=True):
        logprobs = tiny.output_logits(reference, prompt, completion.token_ids).log_softmax(1)
        for expected, top_logprobs in zip(logprobs, completion.logprobs, strict=True):
            ids, values = map(list, zip(*top_logprobs, strict=True))
            errors += (torch.tensor(values) - expected[ids]).abs().tolist()
    assert max(errors) < 0.04 and statistics.median(errors) < 0.005  # an input may round the other way


@pytest.mark.slow
@pytest.mark.parametrize("device", [tiny.REPLAYED, tiny.CUDA], indirect=True)
def test_the_triton_and_torch_backends_sample_the_same_tokens(device):
    model, request = tiny.model("llama"), Request(tiny.random_prompt(20), max_tokens=4, ignore_eos=True, seed=0)
    with tiny.c_kernels(False):
        actual = tiny.engine_on(device, model, weights="int4").generate(request)
        assert actual == tiny.engine_on("cpu", model, weights="int4").generate(request)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@each_weight_format
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_pplm_matches_autograd(family, weights, dtype):
    model, head = tiny.model(family, **UNPADDED), tiny.head()
    engine = tiny.engine_on("cpu", model, weights=weights, dtype=dtype)
    control = PPLM(head=head, label=1, step_size=1.5, kl_scale=0, iterations=1)
    settings, errors = PPLMSettings(1, 1.5, 1.0, 0.95, 0, kl_scale=0), []
    model = with_dequantised_weights(model, engine)
    for prompt in map(tiny.random_prompt, range(8, 13)):
        [completion] = engine.generate(prompt, controls=[control], max_tokens=1, logprobs=20)
        reference = ReferencePPLM(model, prompt, settings, (head.weight, head.bias, 1))
        unperturbed, steered = reference.next_logits()
        ids, values = map(list, zip(*completion.logprobs[0], strict=True))
        expected = reference.fuse_logits(unperturbed, steered, 1.0).log_softmax(0)[ids]
        errors.append((torch.tensor(values) - expected).norm() / (unperturbed.log_softmax(0)[ids] - expected).norm())
    assert statistics.median(errors) < 0.2  # for a few prompts, this random model magnifies the gradient's rounding


@each_weight_format
def test_every_control_is_batch_invariant(weights):
    engine, head_target = tiny.engine("llama", weights=weights), {"head": tiny.head(), "label": 1}
    valence = Valence("positive", lexicon=tiny.lexicon()[0])
    controls = [Lookahead(**head_target), PPLM(**head_target, iterations=1), valence]
    kinds = [*({"controls": [x]} for x in controls), {"num_beams": 3}, {"repetition_penalty": 1.3}]
    requests = [Request("The lake", max_tokens=6, ignore_eos=True, seed=0, **kind) for kind in kinds]
    texts = [completion.text for completion in engine.generate(requests)]
    assert texts == [engine.generate(request)[0].text for request in requests] and len(set(texts)) > 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("family", "settings"), FAMILIES[:3])
def test_loading_reads_each_tensor_once_and_matches_an_in_memory_model(tmp_path, monkeypatch, family, settings, dtype):
    model, reads, read = tiny.model(family, **settings).to(dtype), [], safetensors_files._read_tensor
    model.generation_config.eos_token_id = [0, 7]
    folder = tiny.save_model(tmp_path / "model", model, max_shard_size="40KB")
    monkeypatch.setattr(safetensors_files, "_read_tensor", lambda file, key: reads.append(key) or read(file, key))
    monkeypatch.setattr("transformers.PreTrainedModel.from_pretrained", None)
    loaded = Engine(folder, dtype="float32", weights="int4")
    in_memory = tiny.engine_on("cpu", model, dtype="float32", weights="int4")
    assert loaded.generate("The lake", **FIELDS) == in_memory.generate("The lake", **FIELDS)
    assert len(reads) == len(set(reads)) == len(list(model.parameters())) and core_of(loaded).generation.eos == {0, 7}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop("transformer.h.1.ln_1.bias"), "lack the weight transformer.h.1.ln_1.bias"),
        (lambda tensors: tensors.update({"transformer.ln_f.bias": torch.ones(3)}), r"has shape \[3\]"),
    ],
)
def test_a_weight_that_is_missing_or_misshapen_is_refused(tmp_path, change, message):
    file = tiny.save_model(tmp_path, tiny.model()) / "model.safetensors"
    change(tensors := {name: x.clone() for name, x in load_file(file).items()})
    save_file(tensors, file)
    with pytest.raises(TiltError, match=message):
        Engine(tmp_path, weights="int8")


def test_unsupported_formats_and_models_are_refused_with_the_cause(tmp_path):
    with pytest.raises(TiltError, match="int8"):
        tiny.engine(weights="int2")
    for name, model in [("gemma", tiny.model("gemma")), ("t5", tiny.seq2seq("t5"))]:
        with pytest.raises(TiltError, match="cannot quantise .* is not one of tiltlm's model families"):
            Engine(tiny.save_model(tmp_path / name, model), weights="int8")


def test_weights_in_pytorchs_own_format_are_quantised_too(tmp_path):
    (tiny.save_model(tmp_path, model := tiny.model("llama")) / "model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    expected = tiny.engine_for(model, weights="int8").generate("The lake", **FIELDS)
    assert Engine(tmp_path, dtype="float32", weights="int8").generate("The lake", **FIELDS) == expected


def test_a_head_trained_on_quantised_weights_fits_the_unquantised_model(tmp_path):
    from tiltlm import train_head

    texts = tiny.TEXT.replace("\n", " ").split(". ")[:10] * 2
    train_head(tiny.engine(weights="int8"), texts, ["no", "yes"] * 10).save(tmp_path / "head.safetensors")
    control = Lookahead(head=Head.load(tmp_path / "head.safetensors"), label="yes")
    assert tiny.engine().generate("The", controls=[control], max_tokens=2)[0].label == "yes"


@pytest.mark.checkpoint
def test_the_packaged_head_is_found_for_a_quantised_model():
    with Engine("openai-community/gpt2", dtype="float32", weights="int8") as engine:
        assert engine.generate("The lake", controls=[Lookahead(label="positive")], max_tokens=2)[0].label == "positive"
