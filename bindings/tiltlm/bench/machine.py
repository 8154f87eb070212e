"""Describes the hardware and the package versions, for a benchmark report."""

import importlib.metadata
import platform
import re
from pathlib import Path
from typing import Any

import torch

from tiltlm_kernels.matmul import cpu_has_bfloat16

PACKAGES = "tiltlm", "torch", "triton", "transformers"


def describe_machine(device: torch.device) -> dict[str, Any]:
    hardware = {
        "cpu": cpu_name(),
        "cpu_threads": torch.get_num_threads(),
        "cpu_instructions": torch.backends.cpu.get_cpu_capability(),
        "cpu_has_bfloat16": cpu_has_bfloat16(),
        "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        "system": platform.platform(),
    }
    packages = {name: next(iter(importlib.metadata.distributions(name=name)), None) for name in PACKAGES}
    versions = {name: package and package.version for name, package in packages.items()}
    return {
        "hardware": hardware,
        "versions": versions | {"python": platform.python_version(), "cuda": torch.version.cuda},
    }


def cpu_name() -> str:
    """Returns the CPU's name with its family and model, since a virtual machine's may cover several generations."""
    info = Path("/proc/cpuinfo")
    fields = dict(re.findall(r"^(.+?)\t+: (.*)$", info.read_text(), re.MULTILINE)) if info.exists() else {}
    if "cpu family" not in fields:
        return platform.processor() or platform.machine()
    return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"
