"""Random checkpoints of real shapes, and their GGUF files, which are written once and kept in a folder.

python benchmarks/random_checkpoints.py FOLDER SHAPE...
"""

import json
import shutil
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

import gguf_files
from tiltlm.bench.random_models import random_model, spread_routing, synthetic_tokenizer
from tiltlm_engine.models.loader.pretrained import load_model

META = torch.device("meta")


def kept_files(shape, folder):
    """Returns the folder of a shape's bfloat16 checkpoint and its GGUF files by weight format, writing them if new."""
    if not (kept := folder / shape).exists():
        draft = folder / f"{shape}.part"
        shutil.rmtree(draft, ignore_errors=True)
        save_checkpoint(shape, draft / "checkpoint")
        with gguf_files.spawn_worker() as pool:
            gguf_files.quantised_files(load_model(draft / "checkpoint", torch.bfloat16), draft, pool)
        draft.rename(kept)
    return kept / "checkpoint", {path.stem: path for path in kept.glob("*.gguf")}


def save_checkpoint(shape, folder):
    """Initialises and saves a layer at a time, so that memory never holds the whole model."""
    model, shard_of = random_model(shape, torch.bfloat16, META), {}
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    synthetic_tokenizer(model.config.vocab_size).save_pretrained(folder)
    parts = ["model.embed_tokens", *(f"model.layers.{i}" for i in range(len(model.model.layers))), "model.norm"]
    for part in parts if model.config.tie_word_embeddings else [*parts, "lm_head"]:
        module = model.get_submodule(part).to_empty(device="cpu")
        for tensor in module.parameters():
            vars(tensor).pop("_is_hf_initialized", None)
        module.apply(model._init_weights)
        spread_routing(model)
        save_file(tensors := module.state_dict(prefix=f"{part}."), folder / f"{part}.safetensors")
        shard_of |= dict.fromkeys(tensors, f"{part}.safetensors")
        module.to(META)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shard_of}))


if __name__ == "__main__":
    for name in sys.argv[2:]:
        kept_files(name, Path(sys.argv[1]))
