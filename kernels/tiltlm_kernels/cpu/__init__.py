"""The instruction sets that the C kernels choose among as they run."""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from tiltlm_kernels import native

ISAS = "plain", "avx2", "avx-vnni", "avx512", "avx512-vnni", "avx512-bf16", "amx"


def available_isas() -> list[str]:
    library = native.LIBRARY or native.QUANTISED_LIBRARY
    bits = library.cpu_isas() if library else 0
    return [name for bit, name in enumerate(ISAS) if bits >> bit & 1]


def usable_isas(candidates: Sequence[str], amx_is_right: Callable[[], bool]) -> list[str]:
    """Returns those of a kernel's instruction sets that the CPU has. AMX must also pass the kernel's own check."""
    available = available_isas()
    isas = [name for name in candidates if name in available]
    if "amx" in isas:
        # A kernel's first call may come while a tape records, and a tape sees only its own thread.
        with ThreadPoolExecutor(1, initializer=native.disable_omp_threads) as pool:
            if not pool.submit(amx_is_right).result():
                logging.getLogger("tiltlm").warning(
                    "%s runs without AMX, which failed a check", amx_is_right.__module__
                )
                isas.remove("amx")
    return isas
