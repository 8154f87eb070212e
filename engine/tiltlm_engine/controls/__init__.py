"""A file or a folder for each method. This file imports nothing, so that a method's `params` load without torch."""

import importlib
from typing import Any


def __getattr__(name: str) -> Any:
    if not name[0].isupper() and name not in ("as_control", "register_control"):
        raise AttributeError(name)
    return getattr(importlib.import_module("tiltlm_engine.controls.builtin"), name)
