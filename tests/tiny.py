"""A small tokenizer and random models, so that most tests need no download."""

import functools
import importlib.util
import math
import os
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from tiltlm import Engine, Head, Lexicon, StepControl, Vector
from tiltlm_kernels import native

TEXT = """\
The database stores tables on disk. A database answers a query with an index. Databases keep tables and an index.
Every query reads tables in the database. The index of a database speeds a query.
Cryptography hides a secret with a cipher. A cryptographer breaks the cipher. The cryptographic key guards a secret.
The cipher needs a key. The lake is calm. The road runs past the lake. Data structures hold data in memory.
"""
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 1024}
BLOCK_BYTES = 2 * 16 * 2 * 32 * 4  # of GPT-2 at these sizes
GQA_SIZES = {"intermediate_size": 48, "num_key_value_heads": 2}
_ROPE = {"rope_type": "default", "rope_theta": 300.0}
_GEMMA = {"head_dim": 16, "sliding_window": 7, "query_pre_attn_scalar": 5, "final_logit_softcapping": 2.0}
_GEMMA3_ROPE = {"sliding_attention": _ROPE, "full_attention": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}}
GEMMA3 = _GEMMA | {"layer_types": ["sliding_attention", "full_attention"], "rope_parameters": _GEMMA3_ROPE}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 64.0, "original_max_position_embeddings": 16}
_MIXED_LAYERS = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
QWEN3_5 = {
    **{"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 16},
    **{"head_dim": 16, "rope_parameters": _ROPE | {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}},
}
_GEMMA4 = _MIXED_LAYERS | {"head_dim": 8, "global_head_dim": 16, "final_logit_softcapping": 2.0}
_GEMMA4_LARGE = _GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_SMALL = {
    **_GEMMA4,
    **{"num_hidden_layers": 5, "layer_types": ["sliding_attention", *_MIXED_LAYERS["layer_types"] * 2]},
    **{"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    **{"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 420},
}
_GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 24}
_LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0, 1.5, 2.0],
    "long_factor": [9.0, 3.0, 5.0],
}
LONGROPE = {"rope_parameters": _LONGROPE | {"partial_rotary_factor": 0.75}, "original_max_position_embeddings": 48}
RECENT_FAMILIES = {  # with settings that are not their defaults
    "qwen3.5": ("qwen3_5_text", QWEN3_5 | {"attention_bias": True}),
    "qwen3.5 moe": ("qwen3_5_moe_text", QWEN3_5 | _EXPERTS | {"shared_expert_intermediate_size": 40}),
    "gemma 4 small": ("gemma4_text", GEMMA4_SMALL),
    "gemma 4 moe": ("gemma4_text", _GEMMA4_LARGE | _GEMMA4_EXPERTS | {"hidden_size_per_layer_input": 0}),
    "gemma 4 unified": ("gemma4_unified_text", _GEMMA4_LARGE | {"use_bidirectional_attention": "vision"}),
    "qwen3 moe": ("qwen3_moe", _EXPERTS | {"norm_topk_prob": False, "mlp_only_layers": [1], "head_dim": 16}),
    "mixtral": ("mixtral", {"num_local_experts": 3, "sliding_window": 70}),
    "gpt-oss": (
        "gpt_oss",
        _MIXED_LAYERS | {"num_local_experts": 6, "head_dim": 16, "swiglu_limit": 1.2, "rope_parameters": _YARN},
    ),
    "olmo 3": ("olmo3", _MIXED_LAYERS | {"rope_parameters": {"sliding_attention": _ROPE, "full_attention": _YARN}}),
    "ministral 3": ("ministral3", {"head_dim": 16, "rope_parameters": _YARN | {"llama_4_scaling_beta": 0.4}}),
    "longrope": ("phi3", LONGROPE),
}
_GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "attention_multiplier": 0.2, "logits_scaling": 1.7}
NON_LLAMA_FAMILIES = [  # families, with settings that are not their defaults
    ("gemma2", _GEMMA | {"attn_logit_softcapping": 1.5}),
    ("gemma3_text", GEMMA3),
    ("phi3", {"sliding_window": 7, "rope_parameters": _ROPE | {"partial_rotary_factor": 0.75}}),
    ("olmo2", {"attention_bias": True, "rope_parameters": _ROPE}),
    ("granite", _GRANITE | {"tie_word_embeddings": True, "mlp_bias": True}),
    ("gpt_neox", {"intermediate_size": 40, "rope_parameters": _ROPE | {"partial_rotary_factor": 0.5}}),
    ("gpt_neox", {"intermediate_size": 40, "use_parallel_residual": False, "hidden_act": "gelu_fast"}),
]
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 1234\n"
NEEDS_NATIVE = pytest.mark.skipif(not native.LIBRARY, reason="the C kernels are not built")
CUDA = pytest.param("cuda", marks=pytest.mark.cuda)
HAS_INTERPRETER = os.environ.get("TRITON_INTERPRET") == "1" and importlib.util.find_spec("triton") is not None
NEEDS_INTERPRETER = [
    pytest.mark.skipif(not HAS_INTERPRETER, reason="needs Triton's interpreter"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # from the interpreter's NumPy, on inf and NaN
]
REPLAYED = pytest.param("replayed", marks=NEEDS_INTERPRETER)
NATIVE_LIBRARY = native.LIBRARY


def slow_except(quick_indices, cases):
    """Returns the cases for `parametrize`, with all but those at `quick_indices` marked slow."""
    return [case if i in quick_indices else pytest.param(*case, marks=pytest.mark.slow) for i, case in enumerate(cases)]


def c_kernels(enabled):
    """Returns a patch that turns the C kernels on, or off as in an install that had no compiler."""
    return mock.patch.object(native, "LIBRARY", NATIVE_LIBRARY if enabled else None)


@functools.cache
def tokenizer(size=420):
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer, bpe.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=["<end>"], initial_alphabet=alphabet, show_progress=False
    )
    bpe.train_from_iterator([TEXT, TEXT.lower()], trainer)
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}assistant:"
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=bpe, eos_token="<end>", bos_token="<end>", chat_template=template, name_or_path=f"tiny-{size}"
    )


def sentencepiece_like():
    """Returns a tokenizer like Llama 2's: "▁" for a space, a prefix space that decoding strips, and byte fallback."""
    pieces = ["<s>", "▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    bpe = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, [("▁", "a")], byte_fallback=True))
    bpe.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    bpe.decoder = decoders.Sequence(steps)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=bpe, bos_token="<s>")


def model(family="gpt2", **settings):
    defaults = SIZES | {"vocab_size": len(tokenizer()), "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    if family not in ("gpt2", "gpt_neox", "opt", "mamba"):
        defaults |= GQA_SIZES
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **defaults | settings)
    return add_weight_noise(transformers.AutoModelForCausalLM.from_config(config))


def multimodal(family):
    """Returns a random vision-language model whose vision tower is larger than its language model."""
    ids = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    text = SIZES | GQA_SIZES | ids | {"vocab_size": len(tokenizer()), "head_dim": 8}
    if family == "mistral3":
        vision = SIZES | {"intermediate_size": 256, "head_dim": 8, "image_size": 8, "patch_size": 4}
    else:
        vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 512, "num_heads": 4, "out_hidden_size": 32}
        vision |= {"patch_size": 2, "num_position_embeddings": 4, "deepstack_visual_indexes": []}
        text["rope_parameters"] = _ROPE | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
    if family == "qwen3_5":
        text |= {f"linear_{x}_head_dim": 8 for x in ("key", "value")}
        text |= {f"linear_num_{x}_heads": 2 for x in ("key", "value")}
        text["layer_types"] = ["linear_attention", "full_attention"]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=vision)
    return add_weight_noise(transformers.AutoModelForImageTextToText.from_config(config))


def save_model(folder, hf_model, **options):
    hf_model.save_pretrained(folder, **options)
    tokenizer().save_pretrained(folder)
    return folder


def output_logits(hf_model, prompt, output_ids):
    """Returns a transformers model's logits for each output token, given the tokens before it."""
    return hf_model(input_ids=torch.tensor([prompt + output_ids])).logits[0, len(prompt) - 1 : -1]


@torch.no_grad()
def assert_logprobs_match(engine, reference, prompt, tolerance=3e-4, **fields):
    """Asserts that the engine's top logprobs at each generated token match those of a transformers model."""
    [completion] = engine.generate(prompt, max_tokens=4, logprobs=20, ignore_eos=True, seed=0, **fields)
    logits = output_logits(reference, prompt, completion.token_ids)[:, : len(engine.tokenizer)]
    for expected, top_logprobs in zip(logits.log_softmax(1), completion.logprobs, strict=True):
        tokens, values = zip(*top_logprobs, strict=True)
        assert values == pytest.approx(expected[list(tokens)].tolist(), abs=tolerance)


@functools.cache
def hadamard_matrix(size):
    """Sylvester's, in float64 and orthonormal."""
    signs = [[(-1) ** (row & column).bit_count() for column in range(size)] for row in range(size)]
    return torch.tensor(signs, dtype=torch.float64) / size**0.5


def add_weight_noise(hf_model, size=0.2):
    for parameter in hf_model.parameters():  # large enough that positions, biases and norms all show in the logits
        parameter.data += torch.randn_like(parameter) * size
    for name, buffer in hf_model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.3, 1.2)
    for name, parameter in hf_model.named_parameters():
        if name.endswith("A_log"):  # a slow decay, or the recurrent state would hardly matter
            parameter.data.uniform_(-5, 0)
    return hf_model.eval()


def seq2seq(family, **generation):
    ids = {"eos_token_id": 0, "pad_token_id": 1, "decoder_start_token_id": 2}
    sizes = {"d_model": 32, "vocab_size": len(tokenizer())} | ids
    if family == "t5":
        sizes |= {"d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
    else:
        parts = {"layers": 2, "attention_heads": 4, "ffn_dim": 48}
        sizes |= {f"{side}_{name}": x for side in ("encoder", "decoder") for name, x in parts.items()}
        sizes |= {"max_position_embeddings": 128}
    torch.manual_seed(0)
    hf_model = transformers.AutoModelForSeq2SeqLM.from_config(transformers.AutoConfig.for_model(family, **sizes))
    for parameter in hf_model.parameters():
        parameter.data = parameter.data * (0.2 if parameter.ndim > 1 else 1) + torch.randn_like(parameter) * 0.3
    hf_model.generation_config = transformers.GenerationConfig(**ids, **generation)
    return hf_model.eval()


def engine(family="gpt2", **options):
    return engine_for(model(family), **options)


def engine_for(hf_model, **options):
    return Engine.from_model(hf_model, tokenizer(), **options)


def engine_on(device, hf_model, **options):
    """Returns an engine for the model on a device that the `device` fixture names."""
    placement = {"device": "cpu", "backend": "triton"} if device == "replayed" else {"device": device}
    return engine_for(hf_model, **placement, **options)


def head(labels=("negative", "positive"), seed=0):
    generator = torch.Generator().manual_seed(seed)
    weight = torch.randn(len(labels), SIZES["hidden_size"], generator=generator)
    return Head(weight, torch.randn(len(labels), generator=generator), labels)


def vector(seed=0, layers=(0, 1)):
    generator = torch.Generator().manual_seed(seed)
    return Vector({layer: torch.randn(SIZES["hidden_size"], generator=generator) for layer in layers})


@functools.cache
def lexicon(seed=0):
    """Returns a lexicon with a random valence for nearly every token, and those valences by token id."""
    texts = [tokenizer().decode([token], skip_special_tokens=True).strip() for token in range(len(tokenizer()))]
    values = torch.rand(len(texts), generator=torch.Generator().manual_seed(seed)).tolist()
    words = {text: value for text, value in zip(texts, values, strict=True) if text}
    return Lexicon(words, ignore_case=False, pieces=True), torch.tensor([words.get(text, 0.5) for text in texts])


def random_prompt(length, seed=0):
    generator = torch.Generator().manual_seed(seed + length)
    return torch.randint(1, len(tokenizer()), (length,), generator=generator).tolist()


def drain(engine):
    """Steps the engine until it has no work. Returns the chunks."""
    chunks = []
    while engine.has_work:
        chunks += engine.step()
    return chunks


@dataclass(frozen=True)
class ForceTokens(StepControl):
    """Masks the logits so that the model outputs exactly these tokens."""

    tokens: tuple[int, ...]

    def adjust(self, logits, rows):
        token_ids = torch.tensor([[self.tokens[len(row.output_ids)]] for row in rows], device=logits.device)
        return torch.full_like(logits, -torch.inf).scatter_(1, token_ids, 0)


@dataclass(frozen=True)
class NoTokenTwice(StepControl):
    def start(self, scope):
        return []

    def adjust(self, logits, rows):
        for row_logits, row in zip(logits, rows, strict=True):
            row_logits[row.state] = -math.inf
        return logits

    def advance(self, state, token):
        state.append(token)
        return state
