"""What a step cannot do without: its matrix products, and reading its logits once."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tiltlm.bench.timing import steps
from tiltlm.engine import Engine, core_of
from tiltlm_engine.models.graphs import CudaRecorder, record_without_gc
from tiltlm_engine.requests.request import Request
from tiltlm_engine.runners.model_runner import ModelRunner
from tiltlm_engine.text.vocabulary import logit_width
from tiltlm_kernels.matmul import Weight, linear


class Products(TorchFunctionMode):
    """Notes each product with a weight. Attention's are not among them."""

    def __init__(self) -> None:
        super().__init__()
        self.factors: list[tuple[Tensor, Weight]] = []
        self._inputs: dict[tuple[torch.Size, torch.dtype], Tensor] = {}  # one of each shape, to hold little memory

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (linear, F.linear):
            self._note(args[0], args[1])
        elif func in (torch.addmm, Tensor.matmul) and args[-1].ndim == args[-2].ndim == 2:
            self._note(args[-2], args[-1].T)
        return func(*args, **kwargs or {})

    def _note(self, x: Tensor, weight: Weight) -> None:
        self.factors.append((self._inputs.setdefault((x.shape, x.dtype), x.clone()), weight))


def step_products(engine: Engine, requests: Sequence[Request]) -> Callable[[], object]:
    """Does the products of the requests' first step with no prefill in it, and nothing else."""
    runner = core_of(engine).runner
    with (
        runner.graphs.paused() if isinstance(runner, ModelRunner) else contextlib.nullcontext(),
        contextlib.closing(steps(engine, requests)) as running,
    ):
        while True:
            prefilled = engine.stats().prompt_tokens
            with Products() as products:
                next(running)
            if engine.stats().prompt_tokens == prefilled:
                break

    def multiply() -> None:
        for x, weight in products.factors:
            linear(x, weight)

    return without_launches(multiply, engine.device)


def logits_read(engine: Engine, rows: int) -> Callable[[], object]:
    """As 64-bit integers, so that no arithmetic slows the read."""
    logits = torch.ones(rows, logit_width(core_of(engine).vocabulary.size), dtype=engine.dtype, device=engine.device)
    return without_launches(logits.view(torch.int64).sum, engine.device)


def without_launches(work: Callable[[], object], device: torch.device) -> Callable[[], object]:
    """On a GPU, the work as a graph. It must not wait for the device."""

    @torch.inference_mode()
    def run() -> list[Tensor]:
        work()
        return []

    if device.type != "cuda":
        return run
    run()
    replay, _ = record_without_gc(CudaRecorder(device), run)
    return lambda kept=work: replay()  # type: ignore[misc]  # the graph reads tensors that only `work` holds
