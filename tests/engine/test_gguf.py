"""GGUF files as models, against the transformers models from which llama.cpp's converter wrote them."""

import shutil

import gguf
import numpy as np
import pytest
import torch

import gguf_models
import manual
import tiny
from gguf_models import FOLDER, MODELS, rewrite
from tiltlm import Engine, Steer, TiltError, Vector
from tiltlm.engine import core_of
from tiltlm_engine.assets.identity import ModelIdentity
from tiltlm_engine.models.loader.gguf.tokenizer import read_generation_config, read_tokenizer
from tiltlm_engine.models.loader.pretrained import load_model, load_tokenizer
from tiltlm_kernels import native
from tiltlm_kernels.quantised.quantiser import dequantise

Type = gguf.GGMLQuantizationType
PROMPT = list(range(5, 245, 8))
TEXTS = ["The lake is calm.", "  It's 12345 or\t3.14!\n\nHÉLLO, wörld 字 🙂 ", "a<end>b"]


@pytest.mark.parametrize(
    "name", [x if x in ("llama", "qwen3.5", "gpt-oss") else pytest.param(x, marks=pytest.mark.slow) for x in MODELS]
)
@torch.no_grad()
def test_a_converted_model_matches_the_original(name):
    path, reference, ids = FOLDER / f"{name}.gguf", gguf_models.model(name), torch.tensor([PROMPT])
    torch.testing.assert_close(load_model(path, torch.float32)(ids).logits, reference(ids).logits, atol=2e-5, rtol=0)
    engine = Engine(path, dtype="float32")
    assert engine.fast_path
    tiny.assert_logprobs_match(engine, reference, PROMPT, 1e-4)
    quantised = [Engine(path, dtype="float32", weights="int8") for _ in ("first", "from the cache")]
    first, second = (x.generate(PROMPT, max_tokens=3, seed=0, logprobs=5) for x in quantised)
    assert first == second


def quantised_file(path, types):
    """Writes a wider Llama whose matrices have these types, by a part of their names, and otherwise Q4_0."""
    generator, tensors = np.random.default_rng(0), {}
    for tensor in gguf.GGUFReader(FOLDER / "qwen3.gguf").tensors:
        shape = [x if x in (8, gguf_models.VOCAB_SIZE) else 4 * x for x in reversed(tensor.shape.tolist())]
        kind = next((x for part, x in types.items() if part in tensor.name), Type.Q4_0) if shape[1:] else Type.F32
        values = generator.normal(not shape[1:], 0.15, shape).astype(np.float32)
        tensors[tensor.name] = gguf.quantize(values, kind), kind
    sizes = {
        "embedding_length": 64,
        "feed_forward_length": 96,
        "attention.head_count": 16,
        "attention.head_count_kv": 8,
    }
    return rewrite("qwen3", path, {f"qwen3.{key}": x for key, x in sizes.items()}, tensors)


def layer_weights(engine):
    layer = core_of(engine).runner.model.layers[0]
    return [x.weight for x in (layer.mixer.qkv_proj, layer.out_proj, layer.mlp.up_proj, layer.mlp.down_proj)]


def test_each_matrix_gets_the_fewest_bits_that_keep_its_levels(tmp_path):
    types = {"attn_v": Type.Q8_0, "attn_output": Type.Q5_0, "ffn_down": Type.Q4_1}
    engine = Engine(path := quantised_file(tmp_path / "x.gguf", types), dtype="float32")
    qkv, out, up, down = layer_weights(engine)
    assert [x.bits for x in (qkv, out, up, down)] == [8, 8, 4, 4]
    stored = {x.name: gguf.dequantize(x.data, x.tensor_type) for x in gguf.GGUFReader(path).tensors}
    for weight, parts, error in [
        (out, ["attn_output"], 0.007),
        (up, ["ffn_gate", "ffn_up"], 0.003),
        (down, ["ffn_down"], 0.007),
    ]:
        expected = torch.cat([torch.from_numpy(stored[f"blk.0.{part}.weight"]) for part in parts])
        assert (dequantise(weight) - expected).norm() < error * expected.norm()
    tiny.assert_logprobs_match(engine, load_model(path, torch.float32), PROMPT, 0.2)  # C rounds the inputs
    for weights, bits in [("int8", [8] * 4), ("int4", [6 if native.LIBRARY else 4, 4, 4, 4])]:
        assert [x.bits for x in layer_weights(Engine(path, weights=weights))] == bits


@pytest.mark.parametrize("kind", [Type.Q8_0, Type.Q5_0, Type.Q4_1, Type.Q4_0])
def test_a_rounded_embedding_is_still_the_same_model_and_a_retrained_one_is_not(kind):
    embedding, noise = torch.randn(2, 16, 64, generator=torch.Generator().manual_seed(0))
    rounded = torch.from_numpy(gguf.dequantize(gguf.quantize(embedding.numpy(), kind), kind)).half()
    retrained = embedding + noise * 4 * (rounded - embedding).std()
    exact, rounded, retrained = (ModelIdentity.from_embedding("x", 2, x) for x in (embedding, rounded, retrained))
    assert exact.matches(rounded) and rounded.matches(exact)
    assert not retrained.matches(rounded) and not retrained.matches(exact)


def test_a_vector_for_the_float_file_steers_the_quantised_one(tmp_path):
    floats = Engine(quantised_file(tmp_path / "floats.gguf", {"": Type.F32}))
    steer = Steer(Vector({0: torch.ones(64)}, None, core_of(floats).assets.identity))
    assert Engine(quantised_file(tmp_path / "x.gguf", {})).generate("The", controls=[steer], max_tokens=1)


def test_the_tokenizer_and_chat_template_match_the_original():
    tokenizer, original = load_tokenizer(FOLDER / "llama.gguf"), tiny.tokenizer(gguf_models.VOCAB_SIZE - 1)
    assert tokenizer.get_vocab() == original.get_vocab()  # without the row that pads the embedding
    for text in TEXTS:
        assert (ids := tokenizer.encode(text)) == original.encode(text) and tokenizer.decode(ids) == text
    [completion] = Engine(FOLDER / "llama.gguf").generate(messages=[{"role": "user", "content": "Hi"}], max_tokens=1)
    assert completion.prompt == "user: Hi<end>assistant:"


def tokenizer_keys(**settings):
    return {f"tokenizer.ggml.{key}": value for key, value in settings.items()}


@pytest.mark.parametrize(("adds_space", "pieces"), [(True, ["<s>", "▁a", "bc"]), (False, ["<s>", "a", "bc"])])
def test_sentencepiece_merges_the_pair_with_the_best_score_first(adds_space, pieces):
    tokens = ["<s>", "▁", "a", "b", "c", "ab", "bc", "▁a", "<0xC3>", "<0xA9>"]
    scores, types = [0, 0, 0, 0, 0, -3, -1, -2, 0, 0], [3, 1, 1, 1, 1, 1, 1, 1, 6, 6]
    keys = tokenizer_keys(model="llama", tokens=tokens, scores=scores, token_type=types, bos_token_id=0)
    tokenizer = read_tokenizer(keys | tokenizer_keys(add_space_prefix=adds_space), "x")
    assert tokenizer.convert_ids_to_tokens(tokenizer.encode("abc")) == pieces
    assert tokenizer.decode(tokenizer.encode("abc é"), skip_special_tokens=True) == "abc é"


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("gpt-2", ["It", "'s", " 12345", " McCoy"]),
        ("smollm", ["It", "'s", " ", *"12345", " McCoy"]),
        ("llama-bpe", ["It", "'s", " ", "123", "45", " McCoy"]),
        ("qwen2", ["It", "'s", " ", *"12345", " McCoy"]),
        ("tekken", ["It", "'s", " ", *"12345", " Mc", "Coy"]),
        ("gpt-4o", ["It's", " ", "123", "45", " Mc", "Coy"]),
    ],
)
def test_each_pre_tokenizer_cuts_words_in_its_own_way(pre, words):
    tokenizer, text = (
        read_tokenizer(tokenizer_keys(model="gpt2", pre=pre, tokens=["a"], merges=[]), "x"),
        "".join(words),
    )
    spans = tokenizer.backend_tokenizer.pre_tokenizer.pre_tokenize_str(text)
    assert [text[start:end] for _, (start, end) in spans] == words


@pytest.mark.parametrize(
    ("tokens", "ends"),
    [
        (["<eos>", "<start_of_turn>", "<end_of_turn>", "</s>"], [0, 2]),
        (["<|return|>", "<|end|>", "<|call|>", "<|start|>"], [0, 2]),
        (["<|endoftext|>", "<|end|>", "<|user|>", "<|system|>"], [0, 1]),
    ],
)
def test_the_tokens_that_end_a_turn_are_found(tokens, ends):
    keys = tokenizer_keys(tokens=[*tokens, "<|im_end|>"], token_type=[3, 3, 3, 3, 1], eos_token_id=0)
    assert read_generation_config(keys).eos_token_id == ends


def test_a_split_file_loads_from_any_part_and_a_missing_part_is_named(tmp_path):
    rewrite("llama", tmp_path / "x.gguf", split_max_tensors=15)
    first, second, third = sorted(tmp_path.glob("x-0000?-of-00003.gguf"))
    tiny.assert_logprobs_match(Engine(second, dtype="float32"), gguf_models.model("llama"), PROMPT)
    with pytest.raises(TiltError, match="split into 3 files"):
        Engine(shutil.copy(first, tmp_path / "renamed.gguf"))
    third.unlink()
    with pytest.raises(TiltError, match=f"no file .*{third.name}"):
        Engine(first)


def test_a_file_may_be_named_within_a_repo_or_lack_its_suffix(tmp_path, monkeypatch):
    for name, value in manual.make_hub_cache(tmp_path / "hub", {"owner/repo": FOLDER}).items():
        monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
    expected = Engine(FOLDER / "llama.gguf").generate("The", seed=0, max_tokens=3)
    for name in ("owner/repo:llama.gguf", shutil.copy(FOLDER / "llama.gguf", tmp_path / "sha256-0123")):
        assert Engine(name).generate("The", seed=0, max_tokens=3) == expected
    with pytest.raises(TiltError, match="named by its file"):
        Engine(FOLDER)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "not a GGUF file"),
        (lambda data: b"<!DOCTYPE html>", "not a GGUF file"),
        (lambda data: tiny.LFS_POINTER.encode(), "Git LFS pointer"),
        (lambda data: data[:4] + b"\0\0\0\3" + data[8:], "little-endian"),
        (lambda data: data[:16] + b"\xff" * 8 + data[24:], "cut off or damaged"),
        *((lambda data, end=end: data[:end], "cut off") for end in (4, 30, 2000, 7000, -100)),
    ],
)
def test_a_damaged_file_is_refused_with_the_cause(tmp_path, damage, message):
    (path := tmp_path / "x.gguf").write_bytes(damage((FOLDER / "llama.gguf").read_bytes()))
    for load in (Engine, load_tokenizer):
        with pytest.raises(TiltError, match=f"cannot load .*x.gguf: .*{message}"):
            load(path)


ONES = np.ones(4, np.float32), Type.F32


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({"general.architecture": "mamba"}, {}, "architecture is 'mamba', and GGUF is read only for gemma2"),
        ({"general.architecture": "clip", "general.type": "mmproj"}, {}, "projector, and not a language model"),
        ({"general.type": "adapter"}, {}, "a LoRA adapter"),
        ({"llama.attention.clamp_kqv": 8.0}, {}, "would ignore its settings 'attention.clamp_kqv'"),
        ({"llama.attention.causal": False}, {}, "attention.causal is False"),
        ({"llama.rope.dimension_count": 4}, {}, "rope.dimension_count is 4, and only 8"),
        ({"llama.rope.scaling.type": "other"}, {}, "scaling is of the type other"),
        ({"llama.block_count": None}, {}, "lacks the setting llama.block_count"),
        ({"llama.block_count": 2**30}, {}, "states 1,073,741,824 layers"),
        ({"llama.block_count": 1}, {}, "would ignore its tensors 'blk.1."),
        ({"llama.feed_forward_length": 32}, {}, r"has shape \[24\], and not \[32\]"),
        ({"tokenizer.ggml.pre": "falcon"}, {}, "pre-tokenizer is 'falcon'"),
        ({"tokenizer.ggml.model": "none"}, {}, "tokenizer is of the kind 'none'"),
        ({}, {"blk.0.attn_q_norm.weight": ONES}, "would ignore its tensors 'blk.0.attn_q_norm.weight'"),
        ({}, {"blk.1.ffn_up.weight": None}, "lacks the tensors 'blk.1.ffn_up.weight'"),
        ({}, {"rope_freqs.weight": ONES}, "not Llama 3's scaling"),
    ],
)
def test_a_file_that_would_run_wrongly_is_refused_with_the_cause(tmp_path, metadata, tensors, message):
    with pytest.raises(TiltError, match=message):
        Engine(rewrite("llama", tmp_path / "x.gguf", metadata, tensors))
