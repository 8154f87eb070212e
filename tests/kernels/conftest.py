"""Fixtures that run a kernel test on each backend and device."""

import ctypes
import functools
import shutil
import subprocess
from dataclasses import dataclass, fields
from pathlib import Path

import pytest
import torch

import tiltlm_kernels
import tiny
from tiltlm_kernels import BiasRows, cpu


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


@pytest.fixture(scope="session")
def amx_library(tmp_path_factory):
    if not shutil.which("gcc"):
        pytest.skip("needs gcc")
    source, path = Path(__file__).with_name("amx_model.c"), tmp_path_factory.mktemp("amx") / "amx_model.so"
    subprocess.run(["gcc", "-O2", "-shared", "-fPIC", source, "-o", path], check=True)
    return ctypes.CDLL(path)


@pytest.fixture
def amx_model(request, monkeypatch):
    """Gives this CPU AMX through amx_model.c. Yields a function from the name of one of its variables to that."""
    isas = cpu.available_isas()
    if "amx" in isas or not {"avx512-vnni", "avx512-bf16"} <= set(isas):
        pytest.skip("the model of AMX needs a CPU with AVX-512 VNNI and BF16, and no AMX")
    library = request.getfixturevalue("amx_library")
    variable = functools.partial(ctypes.c_int.in_dll, library)
    for name in ("products", "faults", "configured_threads", "product_error"):
        variable(name).value = 0
    monkeypatch.setattr(cpu, "available_isas", lambda: [*isas, "amx"])
    library.install()
    yield variable
    library.uninstall()
    assert variable("faults").value == variable("configured_threads").value == 0


@pytest.fixture
def isa(request):
    """The name of an instruction set, given as an indirect parameter. AMX is the CPU's own or else the model's."""
    if request.param == "amx" and "amx" not in cpu.available_isas():
        request.getfixturevalue("amx_model")
    if request.param not in cpu.available_isas():
        pytest.skip(f"needs {request.param} in C")
    return request.param
