"""Reads one feature of a sparse autoencoder in SAELens's layout: a folder with its configuration and its weights."""

import json
import re
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor

from tiltlm_engine.base.errors import TiltError, preview
from tiltlm_engine.base.files import open_lines

CONFIG, WEIGHTS = "cfg.json", "sae_weights.safetensors"
# TransformerLens's hooks whose values go straight into a block's output, and the blocks' own modules in transformers.
BLOCK_OUTPUT = re.compile(r"blocks\.(\d+)\.hook_(?:resid_post|mlp_out)|(?:\w+\.)*(?:layers|h)\.(\d+)")
BLOCK_INPUT = re.compile(r"blocks\.(\d+)\.hook_resid_pre")


def sae_files(path: Path) -> list[Path]:
    """Returns the configuration and the weights if `path` is an autoencoder's folder or weights, and else nothing."""
    weights = path if path.name.lower() == WEIGHTS else path / WEIGHTS
    return [weights.with_name(CONFIG), weights] if weights.is_file() else []


def read_feature(config_path: Path, weights_path: Path, feature: int | None) -> tuple[int, Tensor, dict[str, Any]]:
    """Returns the block whose output the feature lies in, its row of the decoder, and a record of its origin."""
    with open_lines(config_path) as lines:
        try:
            config = json.loads("".join(lines))
            config = {**config, **(config.get("metadata") or {})}  # where SAELens keeps the hook from version 6 on
        except (json.JSONDecodeError, TypeError, RecursionError):
            raise TiltError("it is not a JSON object") from None
    # A transcoder's decoder writes to another place than its encoder reads. The oldest files say `hook_point`.
    is_transcoder = "transcoder" in str(config.get("architecture"))
    hook = config.get("hook_name_out") if is_transcoder else config.get("hook_name") or config.get("hook_point")
    layer = _layer_of(hook)
    with safe_open(weights_path, "pt") as file:
        if "W_dec" not in file.keys() or len((decoder := file.get_slice("W_dec")).get_shape()) != 2:  # noqa: SIM118
            raise TiltError("it has no W_dec of shape [features, width]")
        count = decoder.get_shape()[0]
        if feature is None or feature >= count:
            raise TiltError(f"it is a sparse autoencoder; end the path with one of its features, #0 to #{count - 1}")
        return layer, decoder[feature], {"feature": feature, "hook": hook, "sae_model": config.get("model_name")}


def _layer_of(hook: Any) -> int:
    if not isinstance(hook, str):
        raise TiltError(f"{CONFIG} does not name the hook that the decoder writes to")
    if match := BLOCK_OUTPUT.fullmatch(hook):
        return int(match[1] or match[2])
    if (match := BLOCK_INPUT.fullmatch(hook)) and int(match[1]):  # a block's input is the output of the one before
        return int(match[1]) - 1
    raise TiltError(
        f"its hook, {preview([hook])}, is not at a block's output, where vectors act; "
        "those that are: hook_resid_post, hook_mlp_out, and hook_resid_pre from block 1 on"
    )
