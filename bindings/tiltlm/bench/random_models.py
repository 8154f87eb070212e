"""Random-weight models of real shapes for benchmarks, with a tokenizer, classifier head and steering vector to fit."""

import itertools
import os
import string
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tiltlm_engine.assets.heads import Head
from tiltlm_engine.assets.vectors import Vector
from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.models.loader.pretrained import check_causal, from_pretrained

END = "<end>"
SIZES = "model_type", "vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads"
SMOL = {"intermediate_size": 1536, "num_key_value_heads": 3, "max_position_embeddings": 8192}
LLAMA = {"intermediate_size": 14_336, "num_key_value_heads": 8, "max_position_embeddings": 8192}
SMALL_LLAMA = LLAMA | {"intermediate_size": 8192, "tie_word_embeddings": True}
HYBRID = {"intermediate_size": 3584, "num_key_value_heads": 2, "head_dim": 256, "tie_word_embeddings": True}
HYBRID |= {"linear_num_key_heads": 16, "linear_num_value_heads": 16}  # of 128, in three layers out of four
MIXTURE = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
MIXTURE |= {"num_key_value_heads": 4, "head_dim": 128}
TINY_HYBRID = HYBRID | {"intermediate_size": 64, "num_key_value_heads": 1, "head_dim": 32, "linear_num_key_heads": 2}
TINY_HYBRID |= {"linear_num_value_heads": 2, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
TINY_MIXTURE = MIXTURE | {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
TINY_MIXTURE |= {"num_key_value_heads": 1, "head_dim": 32}
SHAPES: dict[str, tuple[tuple[Any, ...], dict[str, Any]]] = {
    "tiny": (("gpt2", 1000, 32, 2, 2), {}),
    "tiny-hybrid": (("qwen3_5_text", 1000, 64, 4, 2), TINY_HYBRID),
    "tiny-moe": (("qwen3_moe", 1000, 64, 2, 2), TINY_MIXTURE),
    "gpt2": (("gpt2", 50_257, 768, 12, 12), {}),
    "gpt2-medium": (("gpt2", 50_257, 1024, 24, 16), {}),
    "gpt2-large": (("gpt2", 50_257, 1280, 36, 20), {}),
    "smollm2-135m": (("llama", 49_152, 576, 30, 9), SMOL | {"tie_word_embeddings": True}),
    "llama-1b": (("llama", 128_256, 2048, 16, 32), SMALL_LLAMA),
    "llama-8b": (("llama", 128_256, 4096, 32, 32), LLAMA),
    "qwen3.5-0.8b": (("qwen3_5_text", 248_320, 1024, 24, 8), HYBRID),
    "qwen3-30b-a3b": (("qwen3_moe", 151_936, 2048, 48, 32), MIXTURE),
    "qwen3-30b-a3b-4-layers": (("qwen3_moe", 151_936, 2048, 4, 32), MIXTURE),
}


def random_model(name: str, dtype: torch.dtype, device: torch.device) -> Any:
    """Builds a transformers model from a name in SHAPES, with or without its owner, or a folder with a config.json."""
    shape = SHAPES.get(name.rpartition("/")[2].lower().removesuffix("-instruct"))
    if os.path.exists(name):
        config = from_pretrained(transformers.AutoConfig, name)
    elif shape:
        sizes = dict(zip(SIZES, shape[0], strict=True))
        config = transformers.AutoConfig.for_model(**sizes, **shape[1], bos_token_id=0, eos_token_id=0)
    else:
        raise TiltError(f"random weights need a folder with a config.json, or one of {', '.join(SHAPES)}, not {name}")
    check_causal(config)
    torch.manual_seed(0)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=False).eval()
    spread_routing(model)
    return model


def spread_routing(model: Any) -> None:
    """Makes a mixture's random routers spread tokens evenly over the experts, which is the aim of load balancing.

    Under transformers' small initial embeddings, attention's average over the context swamps the token. A whole text
    then goes to the same few experts, and a pass reads a fraction of the weights that a trained model's does.
    """
    if any(".experts." in name for name, _ in model.named_parameters()):
        torch.nn.init.normal_(model.get_input_embeddings().weight)


def synthetic_tokenizer(size: int) -> Any:
    """Builds a word-level tokenizer of all short letter strings, so lexicons and frequency lists know some of them."""
    spellings = (itertools.product(string.ascii_lowercase, repeat=length) for length in itertools.count(1))
    words = ("▁" + "".join(letters) for letters in itertools.chain.from_iterable(spellings))
    backend = Tokenizer(models.WordLevel(dict(zip(itertools.chain([END], words), range(size), strict=False)), END))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=END, eos_token=END)


def random_head(hidden_size: int) -> Head:
    weight = torch.randn(2, hidden_size, generator=torch.Generator().manual_seed(0))
    return Head(weight / hidden_size**0.5, torch.zeros(2), ("negative", "positive"))


def random_vector(num_layers: int, hidden_size: int, seed: int = 0) -> Vector:
    directions = torch.randn(num_layers, hidden_size, generator=torch.Generator().manual_seed(seed))
    return Vector(dict(enumerate(directions / hidden_size**0.5)))
