"""Random checkpoints of real shapes, and their GGUF files, which are written once and kept in a folder."""

import json
import shutil

import torch
from safetensors.torch import save_file

import gguf_files
from tiltlm.bench.random_models import random_model, spread_routing, synthetic_tokenizer

META = torch.device("meta")
MAX_POSITIONS = 32_768


def checkpoint(shape, folder):
    """Returns the folder of the shape's checkpoint, in bfloat16."""
    return _written_once(folder / shape / "checkpoint", lambda draft: save_checkpoint(shape, draft))


def write_gguf(load, folder):
    """Writes the GGUF files of the model that `load` returns, unless the folder has them."""

    def write(draft):
        with gguf_files.spawn_worker() as pool:
            gguf_files.quantised_files(load(), draft, pool)

    _written_once(folder / "gguf", write)


def _written_once(folder, write):
    if not folder.exists():
        shutil.rmtree(draft := folder.with_suffix(".part"), ignore_errors=True)
        draft.mkdir(parents=True)
        write(draft)
        draft.rename(folder)
    return folder


def save_checkpoint(shape, folder):
    """Initialises and saves a layer at a time, so that memory never holds the whole model."""
    model, shard_of = random_model(shape, torch.bfloat16, META), {}
    model.config.max_position_embeddings = MAX_POSITIONS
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
