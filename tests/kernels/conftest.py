"""Fixtures that run a kernel test on each backend and device."""

import functools
from dataclasses import dataclass, fields

import pytest
import torch

import tiltlm_kernels
import tiny
from tiltlm_kernels import BiasRows


@dataclass(frozen=True)
class Target:
    """A backend on a device. Its methods take and return CPU tensors."""

    backend: str
    device: str
    native: bool = False

    @property
    def interpreted(self):
        return (self.backend, self.device) == ("triton", "cpu")

    def move(self, value):
        if isinstance(value, BiasRows):
            return BiasRows(*(self.move(getattr(value, field.name)) for field in fields(value)))
        return value.to(self.device) if isinstance(value, torch.Tensor) else value

    def call(self, name, *tensors, **settings):
        settings = {key: self.move(value) for key, value in settings.items()}
        return getattr(tiltlm_kernels, name)(*map(self.move, tensors), backend=self.backend, **settings).cpu()

    sample = functools.partialmethod(call, "sample")
    sample_pair = functools.partialmethod(call, "sample_pair")


TARGETS = [
    pytest.param(Target("torch", "cpu"), id="torch"),
    pytest.param(Target("torch", "cpu", native=True), id="native", marks=tiny.NEEDS_NATIVE),
    pytest.param(Target("triton", "cpu"), id="interpreter", marks=tiny.NEEDS_INTERPRETER),
    pytest.param(Target("torch", "cuda"), id="torch-cuda", marks=pytest.mark.cuda),
    pytest.param(Target("triton", "cuda"), id="triton-cuda", marks=pytest.mark.cuda),
]


@pytest.fixture(params=TARGETS, scope="module")
def target(request):
    with tiny.c_kernels(request.param.native):
        yield request.param


@pytest.fixture(params=[TARGETS[2], TARGETS[4]], scope="module")
def triton_target(request):
    """The Triton targets. Their reference runs on the CPU, in torch."""
    with tiny.c_kernels(False):
        yield request.param


@pytest.fixture(params=[TARGETS[0], TARGETS[1], TARGETS[3]], scope="module")
def torch_target(request):
    with tiny.c_kernels(request.param.native):
        yield request.param
