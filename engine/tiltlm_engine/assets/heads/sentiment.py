"""Forwards to the registry, until its importers use that."""

from typing import Any

from tiltlm_engine.assets.registry import SENTIMENT_CLASSIFIER, _packaged, packaged_folder  # noqa: F401

FOLDER = packaged_folder("head")


def packaged_head(model: Any) -> Any:
    return next((asset for asset in _packaged("head") if asset._identity.matches(model)), None)
