"""Closes the socket of a client that has stopped reading. ASGI has no way to, and uvicorn would wait for ever."""

import asyncio
from typing import Any

from starlette.types import Receive


def transport_of(receive: Receive) -> Any:
    """uvicorn's, or None under another server or behind middleware that wraps `receive`."""
    return getattr(getattr(receive, "__self__", None), "transport", None)


def close_when_stalled(transport: Any, seconds: float, unsent_before: int | None = None) -> None:
    """For a reply that has been handed over whole. A slow reader is left alone for as long as it takes anything."""
    if transport and (unsent := transport.get_write_buffer_size()):
        if unsent == unsent_before:
            transport.abort()
        else:
            asyncio.get_running_loop().call_later(seconds, close_when_stalled, transport, seconds, unsent)
