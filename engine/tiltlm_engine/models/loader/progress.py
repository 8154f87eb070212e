"""The progress bar of a long load."""

from typing import Any

DELAY_SECONDS = 1  # a shorter load shows no bar


def progress_bar(description: str, total: int, unit: str) -> Any:
    """Returns a tqdm bar, which shows only on a terminal, and only if transformers' own bars are on."""
    from transformers.utils.logging import tqdm

    style = {"unit": unit, "unit_scale": True, "leave": False}
    return tqdm(desc=description, total=total, delay=DELAY_SECONDS, disable=None, **style)
