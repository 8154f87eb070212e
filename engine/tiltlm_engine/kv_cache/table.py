"""Each slot's pages on the device, where a graph finds them."""

import numpy as np
import torch

from tiltlm_kernels.transfer import upload


class PageTable:
    """It has its full width from the start, so it never moves. Rows that pad a batch have the slot past the last."""

    def __init__(self, slots: int, width: int, device: torch.device) -> None:
        self.pages, self.spare = torch.zeros(slots + 1, width, dtype=torch.int64, device=device), slots

    def set(self, slots: np.ndarray, pages: np.ndarray) -> None:
        if len(slots):
            self.pages[upload(slots, self.pages.device), : pages.shape[1]] = upload(pages, self.pages.device)
