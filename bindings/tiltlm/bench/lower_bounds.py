"""Lower bounds on a decode step's time: its weight matmuls alone, its recurrent states, and a read of its logits."""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode, handle_torch_function

from tiltlm.bench.timing import run_steps
from tiltlm.engine import Engine, core_of
from tiltlm_engine.requests.request import Request
from tiltlm_engine.runners.model_runner import ModelRunner
from tiltlm_engine.text.vocabulary import logit_width
from tiltlm_kernels.backends import load_backend
from tiltlm_kernels.matmul import Weight, linear
from tiltlm_kernels.recorders import CudaRecorder, record_without_gc


class MatmulRecorder(TorchFunctionMode):
    """Records the product of every linear layer and every set of experts that runs. Attention's are left out."""

    def __init__(self, grouped_linear: Callable[..., Tensor]) -> None:
        super().__init__()
        self.products: list[Callable[[], object]] = []
        self.weight_bytes = 0  # that they read. An expert counts only if a token went to it
        self._grouped_linear = grouped_linear
        self._inputs: dict[tuple[torch.Size, torch.dtype], Tensor] = {}  # one of each shape, to hold little memory

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Runs each torch call, and records it if it multiplies by a weight."""
        if func in (linear, F.linear):
            self._record_linear(args[0], args[1])
        elif func in (torch.addmm, Tensor.matmul) and args[-1].ndim == args[-2].ndim == 2:
            self._record_linear(args[-2], args[-1].T)
        elif func is self._grouped_linear:
            x, weight, _, starts, *_ = args
            self.products.append(partial(func, self._shared(x), *args[1:], **kwargs or {}))
            self.weight_bytes += _nbytes(weight) * int(starts.diff().count_nonzero()) // (len(starts) - 1)
        return func(*args, **kwargs or {})

    def grouped_linear(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Stands in for the kernel, which is no torch function, and makes it one."""
        return handle_torch_function(self._grouped_linear, (x,), x, *args, **kwargs)

    def replay(self) -> None:
        for product in self.products:
            product()

    def _record_linear(self, x: Tensor, weight: Weight) -> None:
        x = self._shared(x)
        self.products.append(lambda: linear(x, weight))
        self.weight_bytes += _nbytes(weight)

    def _shared(self, x: Tensor) -> Tensor:
        return self._inputs.setdefault((x.shape, x.dtype), x.clone())


def _nbytes(weight: Weight) -> int:
    return weight.numel() * weight.itemsize if isinstance(weight, Tensor) else weight.nbytes


def record_step_matmuls(engine: Engine, requests: Sequence[Request]) -> MatmulRecorder:
    """Records the weight matmuls of the requests' first decode-only step. No other thread may run an engine."""
    core = core_of(engine)
    moe_ops = load_backend(core.config.backend, engine.device, "moe")
    with (
        core.runner.graphs.paused() if isinstance(core.runner, ModelRunner) else contextlib.nullcontext(),
        contextlib.closing(run_steps(engine, requests)) as step_iter,
    ):
        while True:
            num_prefilled, recorder = engine.stats().prompt_tokens, MatmulRecorder(moe_ops.grouped_linear)
            with recorder, mock.patch.object(moe_ops, "grouped_linear", recorder.grouped_linear):
                next(step_iter)
            if engine.stats().prompt_tokens == num_prefilled:
                return recorder


def state_bytes(engine: Engine) -> int:
    """Returns the size of one row's recurrent states, which each step reads and writes. Only a hybrid has any."""
    if not isinstance(runner := core_of(engine).runner, ModelRunner):
        return 0
    layout = runner.kv_cache.layout
    return len(layout.state_layers) * layout.state_spec.num_heads * layout.state_spec.head_size * torch.float32.itemsize


def state_updater(engine: Engine, rows: int) -> Callable[[], object]:
    """Returns a function that reads and writes a batch's recurrent states once."""
    states = torch.ones(rows * state_bytes(engine) // torch.float32.itemsize, device=engine.device)
    return as_cuda_graph(states.neg_, engine.device)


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
