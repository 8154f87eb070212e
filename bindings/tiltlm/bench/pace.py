"""How fast the machine is right now. A shared one speeds up and slows down from one minute to the next."""

from collections.abc import Callable

import torch

from tiltlm.bench.timing import seconds_each


def pace_gauge(device: torch.device) -> Callable[[], dict[str, float]]:
    """Times fixed work that runs none of tiltlm's code: one piece bound by memory, and one by arithmetic."""
    width = 4096 if device.type == "cuda" else 384
    uncached, square = torch.ones(1 << 26, device=device), torch.ones(width, width, device=device)
    return lambda: {
        "memory": seconds_each(uncached.sum, device, rounds=5),
        "arithmetic": seconds_each(lambda: square @ square, device, rounds=25),
    }
