"""OpenMP gives each calling thread a team of its own. Once teams outnumber the cores, they sleep between operations
where they would have spun, which slows decoding by a seventh. So only the thread that decodes should keep one."""

import torch

from tiltlm_kernels import native

SOFT = 1


def release_team() -> None:
    """End this thread's team. Its next parallel operation starts another."""
    if pause := getattr(native.LIBRARY, "omp_pause_resource_all", None):
        pause(SOFT)


def work_alone() -> None:
    """For this thread only, unlike `torch.set_num_threads`."""
    torch.get_num_threads()  # torch sets a thread's count at its first use, and must not do so later
    if set_count := getattr(native.LIBRARY, "omp_set_num_threads", None):
        set_count(1)
