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
GROUPED = {"intermediate_size": 48, "num_key_value_heads": 2}
_ROPE = {"rope_type": "default", "rope_theta": 300.0}
_GEMMA = {"head_dim": 16, "sliding_window": 7, "query_pre_attn_scalar": 5, "final_logit_softcapping": 2.0}
_GEMMA3_ROPE = {"sliding_attention": _ROPE, "full_attention": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}}
GEMMA3 = _GEMMA | {"layer_types": ["sliding_attention", "full_attention"], "rope_parameters": _GEMMA3_ROPE}
_GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "attention_multiplier": 0.2, "logits_scaling": 1.7}
UNLIKE_LLAMA = [  # families, with settings that are not their defaults
    ("gemma2", _GEMMA | {"attn_logit_softcapping": 1.5}),
    ("gemma3_text", GEMMA3),
    ("phi3", {"sliding_window": 7, "rope_parameters": _ROPE | {"partial_rotary_factor": 0.75}}),
    ("olmo2", {"attention_bias": True, "rope_parameters": _ROPE}),
    ("granite", _GRANITE | {"tie_word_embeddings": True, "mlp_bias": True}),
    ("gpt_neox", {"intermediate_size": 40, "rope_parameters": _ROPE | {"partial_rotary_factor": 0.5}}),
    ("gpt_neox", {"intermediate_size": 40, "use_parallel_residual": False, "hidden_act": "gelu_fast"}),
]
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 1234\n"
NEEDS_NATIVE = pytest.mark.skipif(not native.LIBRARY, reason="the C loops are not built")
CUDA = pytest.param("cuda", marks=pytest.mark.cuda)
INTERPRETS = os.environ.get("TRITON_INTERPRET") == "1" and importlib.util.find_spec("triton") is not None
NEEDS_INTERPRETER = [
    pytest.mark.skipif(not INTERPRETS, reason="needs Triton's interpreter"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # its NumPy, on inf and NaN
]
REPLAYED = pytest.param("replayed", marks=NEEDS_INTERPRETER)
BUILT = native.LIBRARY


def slow_but(quick, cases):
    """Cases to parametrize with, of which `make test` runs only those at these indices."""
    return [case if at in quick else pytest.param(*case, marks=pytest.mark.slow) for at, case in enumerate(cases)]


def native_loops(wanted):
    """Without them, as an install that had no compiler."""
    return mock.patch.object(native, "LIBRARY", BUILT if wanted else None)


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
    """As Llama 2's: a mark for the space, one put in front and stripped again, and bytes for what it lacks."""
    pieces = ["<s>", "▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    bpe = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, [("▁", "a")], byte_fallback=True))
    bpe.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    bpe.decoder = decoders.Sequence(steps)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=bpe, bos_token="<s>")


def model(family="gpt2", **settings):
    defaults = SIZES | {"vocab_size": len(tokenizer()), "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    if family not in ("gpt2", "gpt_neox", "opt", "mamba"):
        defaults |= GROUPED
    torch.manual_seed(0)
    built = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **defaults | settings)
    )
    return jittered(built)


def multimodal(family):
    """With a vision tower that is larger than its language model."""
    ids = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    text = SIZES | GROUPED | ids | {"vocab_size": len(tokenizer()), "head_dim": 8}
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
    return jittered(transformers.AutoModelForImageTextToText.from_config(config))


def saved(folder, built):
    built.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


@torch.no_grad()
def assert_matches(running, oracle, prompt, tolerance=3e-4, **fields):
    """The engine's likeliest tokens have the log-probabilities that a transformers model gives them."""
    [sample] = running.generate(prompt, max_tokens=4, logprobs=20, ignore_eos=True, seed=0, **fields)
    logits = oracle(input_ids=torch.tensor([prompt + sample.token_ids])).logits[0, len(prompt) - 1 : -1]
    for expected, best in zip(logits[:, : len(running.tokenizer)].log_softmax(1), sample.logprobs, strict=True):
        tokens, values = zip(*best, strict=True)
        assert values == pytest.approx(expected[list(tokens)].tolist(), abs=tolerance)


def jittered(built):
    for parameter in built.parameters():  # large enough that positions, biases and norms all show in the logits
        parameter.data += torch.randn_like(parameter) * 0.2
    return built.eval()


def seq2seq(family, **generation):
    sizes = {
        "d_model": 32,
        "vocab_size": len(tokenizer()),
        "eos_token_id": 0,
        "pad_token_id": 1,
        "decoder_start_token_id": 2,
    }
    if family == "t5":
        sizes |= {"d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
    else:
        parts = {"layers": 2, "attention_heads": 4, "ffn_dim": 48}
        sizes |= {f"{side}_{name}": x for side in ("encoder", "decoder") for name, x in parts.items()}
        sizes |= {"max_position_embeddings": 128}
    torch.manual_seed(0)
    built = transformers.AutoModelForSeq2SeqLM.from_config(transformers.AutoConfig.for_model(family, **sizes))
    for parameter in built.parameters():
        parameter.data = parameter.data * (0.2 if parameter.ndim > 1 else 1) + torch.randn_like(parameter) * 0.3
    ids = {name: x for name, x in sizes.items() if name.endswith("_id")}
    built.generation_config = transformers.GenerationConfig(**ids, **generation)
    return built.eval()


def engine(family="gpt2", **options):
    return Engine.from_model(model(family), tokenizer(), **options)


def on(device, model, **options):
    """An engine on what the `device` fixture gives."""
    place = {"device": "cpu", "backend": "triton"} if device == "replayed" else {"device": device}
    return Engine.from_model(model, tokenizer(), **place, **options)


def head(labels=("negative", "positive"), seed=0):
    generator = torch.Generator().manual_seed(seed)
    weight = torch.randn(len(labels), SIZES["hidden_size"], generator=generator)
    return Head(weight, torch.randn(len(labels), generator=generator), labels)


def vector(seed=0, blocks=(0, 1)):
    generator = torch.Generator().manual_seed(seed)
    return Vector({block: torch.randn(SIZES["hidden_size"], generator=generator) for block in blocks})


@functools.cache
def lexicon(seed=0):
    """With a random valence for nearly every token, and those valences."""
    texts = [tokenizer().decode([token], skip_special_tokens=True).strip() for token in range(len(tokenizer()))]
    values = torch.rand(len(texts), generator=torch.Generator().manual_seed(seed)).tolist()
    words = {text: value for text, value in zip(texts, values, strict=True) if text}
    return Lexicon(words, ignore_case=False, pieces=True), torch.tensor([words.get(text, 0.5) for text in texts])


def random_prompt(length, seed=0):
    return torch.randint(
        1, len(tokenizer()), (length,), generator=torch.Generator().manual_seed(seed + length)
    ).tolist()


def drain(running):
    chunks = []
    while running.has_work:
        chunks += running.step()
    return chunks


@dataclass(frozen=True)
class Script(StepControl):
    """Makes the model write these tokens."""

    tokens: tuple[int, ...]

    def adjust(self, logits, rows):
        wanted = torch.tensor([[self.tokens[len(row.output_ids)]] for row in rows], device=logits.device)
        return torch.full_like(logits, -torch.inf).scatter_(1, wanted, 0)


@dataclass(frozen=True)
class NoTokenTwice(StepControl):
    def start(self, scope):
        return []

    def adjust(self, logits, rows):
        for own, row in zip(logits, rows, strict=True):
            own[row.state] = -math.inf
        return logits

    def advance(self, state, token):
        state.append(token)
        return state
