"""Forwards to the registry, until its importers use that."""

from typing import Any

from tiltlm_engine.assets.registry import SENTIMENT as NAME  # noqa: F401
from tiltlm_engine.assets.registry import _packaged, packaged_folder

FOLDER = packaged_folder("vector")


def packaged_vector(model: Any) -> Any:
    return next((asset for asset in _packaged("vector") if asset._identity.matches(model)), None)
