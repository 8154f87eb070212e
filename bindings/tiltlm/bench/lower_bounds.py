"""Lower bounds on a decode step's time: its weight matmuls alone, and one read of its logits."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tiltlm.bench.timing import run_steps
from tiltlm.engine import Engine, core_of
from tiltlm_engine.requests.request import Request
from tiltlm_engine.runners.model_runner import ModelRunner
from tiltlm_engine.text.vocabulary import logit_width
from tiltlm_kernels.matmul import Weight, linear
from tiltlm_kernels.recorders import CudaRecorder, record_without_gc


class MatmulRecorder(TorchFunctionMode):
    """Records the input and the weight of every linear layer that runs. Attention's matmuls are left out."""

    def __init__(self) -> None:
        """Starts an empty list of the (input, weight) of each linear layer that runs, to replay and time later."""
        super().__init__()
        self.operands: list[tuple[Tensor, Weight]] = []
        self._inputs: dict[tuple[torch.Size, torch.dtype], Tensor] = {}  # one of each shape, to hold little memory

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Runs each torch call, and records its input and weight if it is a linear layer's matmul."""
        if func in (linear, F.linear):
            self._record(args[0], args[1])
        elif func in (torch.addmm, Tensor.matmul) and args[-1].ndim == args[-2].ndim == 2:
            self._record(args[-2], args[-1].T)
        return func(*args, **kwargs or {})

    def _record(self, x: Tensor, weight: Weight) -> None:
        self.operands.append((self._inputs.setdefault((x.shape, x.dtype), x.clone()), weight))


def record_step_matmuls(engine: Engine, requests: Sequence[Request]) -> Callable[[], object]:
    """Returns a function that repeats only the weight matmuls of the requests' first decode-only step."""
    runner = core_of(engine).runner
    with (
        runner.graphs.paused() if isinstance(runner, ModelRunner) else contextlib.nullcontext(),
        contextlib.closing(run_steps(engine, requests)) as step_iter,
    ):
        while True:
            num_prefilled = engine.stats().prompt_tokens
            with MatmulRecorder() as recorder:
                next(step_iter)
            if engine.stats().prompt_tokens == num_prefilled:
                break

    def run_matmuls() -> None:
        for x, weight in recorder.operands:
            linear(x, weight)

    return as_cuda_graph(run_matmuls, engine.device)


def logits_reader(engine: Engine, rows: int) -> Callable[[], object]:
    """Returns a function that reads a batch's logits once, as int64 so that no arithmetic slows the read."""
    logits = torch.ones(rows, logit_width(core_of(engine).vocabulary.size), dtype=engine.dtype, device=engine.device)
    return as_cuda_graph(logits.view(torch.int64).sum, engine.device)


def as_cuda_graph(work: Callable[[], object], device: torch.device) -> Callable[[], object]:
    """Returns `work` as a CUDA graph's replay on a GPU, with no launch overhead. It must not synchronise."""

    @torch.inference_mode()
    def run() -> list[Tensor]:
        work()
        return []  # the graph recorder expects a list of output tensors

    if device.type != "cuda":
        return run
    run()
    replay, _ = record_without_gc(CudaRecorder(device), run)
    return lambda kept=work: replay()  # type: ignore[misc]  # the graph reads tensors that only `work` holds
