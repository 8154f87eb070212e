"""Emulates CUDA graphs on a CPU: operations are recorded without running, then replayed on the same memory."""

import contextlib
from functools import partial
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.runtime.jit import KernelInterface

from tiltlm_kernels import recorders

aten = torch.ops.aten


class OpInterceptor(TorchDispatchMode):
    """Passes each torch operation that is not a view to `on_operation`, and each Triton launch to `on_kernel`."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), "CompositeImplicitAutograd"):
            with self:  # such as `reshape`, which may be a view or a copy
                return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if func is not aten.lift_fresh.default and (func.is_view or func is aten._unsafe_view.default):
            return func(*args, **kwargs)
        return self.on_operation(func, args, kwargs)

    @contextlib.contextmanager
    def intercept(self):
        with mock.patch.object(KernelInterface, "__getitem__", lambda *args: partial(self.on_kernel, *args)), self:
            yield self


class GraphRecording(OpInterceptor):
    def __init__(self):
        super().__init__()
        self.steps, self.memory = [], []

    def on_operation(self, func, args, kwargs):
        """Records the operation and returns zeros in the shape of its outputs. Raises if a capture forbids it."""
        if func in (aten._local_scalar_dense.default, aten.nonzero.default):
            raise RuntimeError("a capture cannot read a tensor on the host")
        if func is aten.lift_fresh.default:
            raise RuntimeError("a capture cannot take a tensor from the host")
        if func._schema.is_mutable:
            self.steps.append(partial(func, *args, **kwargs))
            return kwargs.get("out", args[0])
        on_meta = tree_map_only(
            torch.Tensor, lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta"), args
        )
        shapes = func(*on_meta, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))
        outputs = tree_map_only(torch.Tensor, lambda x: torch.zeros_like(x, device="cpu"), shapes)
        self.memory += tree_leaves(outputs)
        if "empty" not in func.name():
            self.steps.append(lambda: torch._foreach_copy_(tree_leaves(outputs), tree_leaves(func(*args, **kwargs))))
        return outputs

    def on_kernel(self, kernel, grid, *args, **options):
        self.steps.append(partial(kernel.run, *args, grid=grid, warmup=False, **options))


class ReplayRecorder:
    """Stands in for `CudaRecorder`. The C kernels must be off, since it cannot intercept their calls."""

    def __init__(self):
        self.pools = {}

    def record(self, work, pool):
        with GraphRecording().intercept() as recording:
            results = work()
        memory = self.pools.setdefault(pool, [])
        memory += recording.memory

        def replay():
            for tensor in memory:  # graphs share it, so nothing in it outlasts the next replay
                tensor.fill_(torch.nan if tensor.is_floating_point() else 1)
            for step in recording.steps:
                step()

        return replay, results

    def release(self, pool):
        self.pools.pop(pool, None)


def default_recorder(device, backend):
    return ReplayRecorder() if backend == "triton" else recorders.default_recorder(device, backend)
