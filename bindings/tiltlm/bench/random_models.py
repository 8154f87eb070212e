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
SHAPES: dict[str, tuple[tuple[Any, ...], dict[str, Any]]] = {
    "tiny": (("gpt2", 1000, 32, 2, 2), {}),
    "gpt2": (("gpt2", 50_257, 768, 12, 12), {}),
    "gpt2-medium": (("gpt2", 50_257, 1024, 24, 16), {}),
    "gpt2-large": (("gpt2", 50_257, 1280, 36, 20), {}),
    "smollm2-135m": (("llama", 49_152, 576, 30, 9), SMOL | {"tie_word_embeddings": True}),
    "llama-1b": (("llama", 128_256, 2048, 16, 32), SMALL_LLAMA),
    "llama-8b": (("llama", 128_256, 4096, 32, 32), LLAMA),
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
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=False).eval()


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
