"""What the GPUs are, which launch shapes fill them, and the run's math settings."""

from __future__ import annotations

import json
import os
import platform
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from opwatch.errors import ConfigError, OpwatchError
from opwatch.gpu import driver
from opwatch.version import __version__

WARP = 32
# Capability 7.5 cards that were built without tensor cores.
_NO_TENSOR_CORES = re.compile(r"GTX 16|\bMX\d|\bT(400|500|550|600|1000|1200|2000)\b")


@dataclass(frozen=True)
class DeviceFacts:
    index: int
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    threads_per_multiprocessor: int
    blocks_per_multiprocessor: int
    tensor_cores: bool
    total_memory: int  # bytes
    driver_version: str  # the newest CUDA that the driver supports
    runtime_version: str | None  # the CUDA that PyTorch was built with

    @classmethod
    def from_driver(cls, major: int, minor: int, **answers: Any) -> DeviceFacts:
        return cls(
            capability=(major, minor),
            tensor_cores=major >= 7 and not _NO_TENSOR_CORES.search(answers["name"]),
            runtime_version=torch.version.cuda,
            **answers,
        )

    def resident_blocks(self, threads: int) -> int:
        warps = -(-threads // WARP)
        fitting = self.threads_per_multiprocessor // (warps * WARP)
        return self.multiprocessors * max(min(fitting, self.blocks_per_multiprocessor), 1)

    def describe(self) -> dict[str, Any]:
        described = asdict(self)
        major, minor = described.pop("capability")
        return described | {"compute_capability": f"{major}.{minor}"}


@cache
def device_facts(index: int) -> DeviceFacts:
    """The facts of a GPU that this process uses."""
    devices = _visible_devices(in_child=False)
    if not 0 <= index < len(devices):
        raise OpwatchError(f"there is no GPU {index}: {_count(len(devices))}")
    return devices[index]


@cache
def resident_blocks(index: int, threads: int) -> int:
    """How many blocks of `threads` threads fill the GPU once."""
    return device_facts(index).resident_blocks(threads)


def describe_devices() -> list[dict[str, Any]]:
    """Every visible GPU with its free memory. Reading that creates a context on each."""
    return [
        facts.describe() | {"free_memory": _free_memory(facts.index)}
        for facts in _visible_devices(in_child=False)
    ]


def why_no_gpu() -> str:
    """The likely reason why `describe_devices` is empty."""
    if torch.version.hip:
        return "this PyTorch is built for ROCm, which opwatch does not support"
    if torch.version.cuda is None:
        return f"PyTorch {torch.__version__} is built without CUDA"
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return f"CUDA_VISIBLE_DEVICES is {visible!r}"
    return "no NVIDIA driver or device was found"


def describe_run() -> dict[str, Any]:
    """The start event's script, versions, devices and TF32 settings. Leaves CUDA as it finds it."""
    run: dict[str, Any] = {"versions": _versions(), "devices": [], "tf32": tf32_settings()}
    # The script's arguments are left out, since they may hold a token.
    run["script"], run["working_dir"] = next(iter(sys.argv), None), str(Path.cwd())
    run["cuda_visible_devices"] = os.environ.get("CUDA_VISIBLE_DEVICES")
    try:
        devices = _visible_devices(in_child=not torch.cuda.is_initialized())
        run["devices"] = [facts.describe() for facts in devices]
    except OpwatchError as error:  # the script may not even want a GPU
        run["devices_error"] = str(error)
    return run


def check_selected(selected_gpus: Sequence[int]) -> None:
    if not selected_gpus:
        return
    count = torch.cuda.device_count()
    if missing := [str(index) for index in selected_gpus if not 0 <= index < count]:
        raise ConfigError(
            f"device.selected_gpus: there is no GPU {', '.join(missing)}: {_count(count)}"
        )


def tf32_settings() -> dict[str, bool]:
    """Whether float32 matrix products and cuDNN convolutions may round to TF32."""
    matmul, cudnn, _ = _precision_settings()
    return {"matmul": matmul.fp32_precision == "tf32", "cudnn": cudnn.fp32_precision == "tf32"}


@contextmanager
def tf32(setting: bool | None) -> Iterator[None]:
    """Switch TF32 on or off, or with None leave it alone, and put everything back on exit."""
    if setting is None:
        yield
        return
    # PyTorch has an old and a new set of switches. An old one also sets the new, and reading it
    # raises once the two disagree.
    mkldnn: Any = torch.backends.mkldnn
    precisions = [(each, each.fp32_precision) for each in (*_precision_settings(), mkldnn.matmul)]
    matmul, cudnn = "highest", True
    with suppress(RuntimeError):
        matmul = torch.get_float32_matmul_precision()
    with suppress(RuntimeError):
        cudnn = torch.backends.cudnn.allow_tf32
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = setting
    for owner in _precision_settings():
        owner.fp32_precision = "tf32" if setting else "ieee"
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(matmul)
        torch.backends.cudnn.allow_tf32 = cudnn
        for owner, precision in precisions:
            owner.fp32_precision = precision


def _precision_settings() -> tuple[Any, Any, Any]:
    cudnn: Any = torch.backends.cudnn
    return torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn


def _visible_devices(in_child: bool) -> list[DeviceFacts]:
    if torch.version.cuda is None or not torch.cuda.device_count():
        return []
    try:
        answers = _ask_child() if in_child else driver.query()
    except (OSError, subprocess.TimeoutExpired) as error:
        raise OpwatchError(f"the CUDA driver does not answer: {error}") from None
    return [DeviceFacts.from_driver(**answer) for answer in answers]


def _ask_child() -> Any:
    command = [sys.executable, "-I", "-S", driver.__file__]
    child = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    if child.returncode:
        raise OSError(child.stderr.strip())
    return json.loads(child.stdout)


def _free_memory(index: int) -> int | None:
    try:
        return torch.cuda.mem_get_info(index)[0]
    except RuntimeError:  # too full for one more context, or held by another process alone
        return None


def _count(devices: int) -> str:
    if not devices:
        return f"no GPU is visible ({why_no_gpu()})"
    return "the only one is 0" if devices == 1 else f"the visible ones are 0 to {devices - 1}"


def _versions() -> dict[str, str | None]:
    cupy = None
    for package in ("cupy", "cupy-cuda12x", "cupy-cuda13x"):
        with suppress(metadata.PackageNotFoundError):
            cupy = metadata.version(package)
    return {
        "opwatch": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "cupy": cupy,
    }
