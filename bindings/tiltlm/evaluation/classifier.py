"""The text classifier that judges samples, which the engine's `Verify` shares."""

from tiltlm_engine.assets.classifier import Classifier

__all__ = ["Classifier"]
