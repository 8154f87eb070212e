"""An OpenAI-compatible server. It needs the `serve` extra."""

from tiltlm.server.app import create_app

__all__ = ["create_app"]
