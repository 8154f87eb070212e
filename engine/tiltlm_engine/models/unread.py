"""A model whose parameters stay in their files until each is asked for, so that it is never in memory as a whole."""

import contextlib
import os
from functools import partial
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from tiltlm_engine.base.errors import TiltError
from tiltlm_engine.models.unused_weights import check_unused, plain_name


def read(parameter: Tensor) -> Tensor:
    return getattr(parameter, "read_from_file", parameter.detach)()


def attach_files(model: Any, name: str | os.PathLike[str], revision: str | None) -> None:
    """`model` is on the meta device. Its parameters get the dtypes of their files, and `read` gives their values."""
    from transformers import GenerationConfig

    with contextlib.suppress(OSError):  # with no file of them, the settings in the config stand
        model.generation_config = GenerationConfig.from_pretrained(name, revision=revision)
    stored, head = _stored(os.fspath(name), revision), model.get_output_embeddings()
    keys = {plain_name(key, model): key for key in stored}
    if "lm_head.weight" in keys:  # they may differ, whatever the config says
        head.weight = torch.nn.Parameter(torch.empty_like(head.weight))
    for own, parameter in model.named_parameters():
        if ".vision_tower." in own:  # no text reaches it
            continue
        if not (key := keys.pop(plain_name(own, model), None)):
            raise TiltError(f"its files lack the weight {own}")
        with safe_open(stored[key], "pt") as file:
            part = file.get_slice(key)
            if part.get_shape() != list(parameter.shape):
                raise TiltError(f"its weight {own} has shape {part.get_shape()}, and not {list(parameter.shape)}")
            parameter.data = parameter.data.to(part[:1].dtype)
        parameter.read_from_file = partial(_tensor, stored[key], key)
    check_unused(model, keys.values())


def _stored(name: str, revision: str | None) -> dict[str, str]:
    """The file of each tensor."""
    from transformers.utils.hub import cached_file, get_checkpoint_shard_files

    find = partial(cached_file, name, revision=revision, _raise_exceptions_for_missing_entries=False)
    if single := find("model.safetensors"):
        files = [single]
    elif index := find("model.safetensors.index.json"):
        files, _ = get_checkpoint_shard_files(name, index, revision=revision)
    else:
        raise TiltError("quantising while loading needs its weights as safetensors; Engine.from_model takes any")
    return {key: file for file in files for key in safe_open(file, "pt").keys()}  # noqa: SIM118 (it is no dict)


def _tensor(path: str, key: str) -> Tensor:
    """A copy, since the pages of a file count as memory for as long as it is mapped."""
    with safe_open(path, "pt") as file:
        return file.get_tensor(key).clone()
