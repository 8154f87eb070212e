"""Refuses a checkpoint whose tensors would change its output, but have no place in the model that was built."""

import re
from collections.abc import Iterable
from typing import Any

from tiltlm_engine.base.errors import TiltError, few

HARMLESS = re.compile(
    r"vision|visual|image|audio|projector|pooler|mtp|nextn"  # parts that text generation never runs
    r"|\.(attn|attention)\.(masked_)?bias$|causal_mask$|rotary_emb\.|_float_tensor$|\.version$"  # old, constant buffers
    r"|\.(k|v|kv|input)_scale$|_extra_state$"  # for quantised activations, which we keep in full precision
)


def check_unused(model: Any, keys: Iterable[str]) -> None:
    """`keys` are those that no parameter took. A separate head beside the model, such as a value head, is harmless."""
    config, buffers = model.config.get_text_config(), {plain_name(name, model) for name, _ in model.named_buffers()}
    roots = {plain_name(name, model).partition(".")[0] for name in model.state_dict()}
    # Multi-token prediction is often stored as further layers.
    mtp_count = getattr(config, "num_nextn_predict_layers", None) or getattr(config, "num_mtp_layers", None) or 0
    mtp_layers = tuple(f"layers.{config.num_hidden_layers + number}." for number in range(mtp_count))

    def matters(key: str) -> bool:
        name = plain_name(key, model)
        inside = name != key or name.partition(".")[0] in roots
        return inside and not (HARMLESS.search(key) or name in buffers or name.startswith(mtp_layers))

    if unused := sorted(filter(matters, keys)):
        raise TiltError(f"{type(model).__name__} would ignore its tensors {few(unused)}, and so give wrong output")


def check_quantisation(model: Any) -> None:
    """A loaded model no longer tells which tensors were dropped, but it keeps an unknown scheme as a dict."""
    from transformers.quantizers import AutoHfQuantizer

    scheme = getattr(model.config, "quantization_config", None)
    if isinstance(scheme, dict) and not AutoHfQuantizer.supports_quant_method(scheme):
        raise TiltError(
            f"transformers does not know the quantisation {scheme['quant_method']!r}, and drops its scales; "
            "if the weights need none, remove quantization_config from the model's config"
        )


def plain_name(name: str, model: Any) -> str:
    """A weight's name, without the parts that differ between files, and between versions of transformers."""
    wrappers = rf"^(({model.base_model_prefix}|model|language_model)\.)+"
    return re.sub(wrappers, "", name).replace("embed_out.", "lm_head.")
