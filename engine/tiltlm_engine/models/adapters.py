"""A LoRA adapter's folder, which is merged into its base model."""

import json
import os
import warnings
from pathlib import Path
from typing import Any

from tiltlm_engine.base.errors import TiltError

TOKENIZER_FILE = "tokenizer_config.json"


def base_of(name: str | os.PathLike[str], revision: str | None) -> tuple[str, str | None] | None:
    """The model that it adapts and its revision, if it is an adapter and no whole model."""
    if _file(name, revision, "config.json") or not (file := _file(name, revision, "adapter_config.json")):
        return None
    config = json.loads(Path(file).read_bytes())
    if config.get("peft_type") != "LORA":
        raise TiltError(f"it is an adapter of the kind {config.get('peft_type')}, and only LoRA can be merged")
    if not (base := config.get("base_model_name_or_path")):
        raise TiltError("its adapter_config.json has no base_model_name_or_path")
    return base, config.get("revision")


def has_tokenizer(name: str | os.PathLike[str], revision: str | None) -> bool:
    return bool(_file(name, revision, TOKENIZER_FILE))


def merged(model: Any, name: str | os.PathLike[str], revision: str | None) -> Any:
    try:
        from peft import PeftModel
    except ModuleNotFoundError:
        raise TiltError("an adapter needs peft; install tiltlm with its `adapters` extra") from None
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")  # peft would run without them
        adapted = PeftModel.from_pretrained(model, os.fspath(name), torch_device="cpu", revision=revision)
    whole = adapted.merge_and_unload(safe_merge=True)
    whole.name_or_path = whole.config.name_or_path = os.fspath(name)
    return whole


def _file(name: str | os.PathLike[str], revision: str | None, file: str) -> str | None:
    from transformers.utils import cached_file

    quiet = {f"_raise_exceptions_for_{x}": False for x in ("missing_entries", "connection_errors", "gated_repo")}
    return None if os.path.isfile(name) else cached_file(os.fspath(name), file, revision=revision, **quiet)
