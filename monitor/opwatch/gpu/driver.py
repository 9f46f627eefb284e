"""Asks the CUDA driver about the visible GPUs, without creating a context on any.

It needs only the standard library and also runs as a script, which prints the answer as JSON:
the first question fixes which GPUs a process sees and bars CUDA from its forks, so a process that
has not used CUDA yet asks through a child.
"""

from __future__ import annotations

import ctypes
import json
import sys
from typing import Any

_NO_DEVICE = 100  # CUDA_ERROR_NO_DEVICE
_ATTRIBUTES = {  # CU_DEVICE_ATTRIBUTE_*
    "multiprocessors": 16,
    "threads_per_multiprocessor": 39,
    "major": 75,
    "minor": 76,
    "blocks_per_multiprocessor": 106,
}


def query() -> list[dict[str, Any]]:
    """One dict for each GPU. Raises OSError if the driver is missing or fails."""
    cuda = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")

    def check(function: str, status: int) -> None:
        if status:
            text = ctypes.c_char_p()
            cuda.cuGetErrorString(status, ctypes.byref(text))
            raise OSError(f"{function} failed with error {status}: {(text.value or b'').decode()}")

    def ask(function: str, *arguments: int, kind: Any = ctypes.c_int) -> int:
        answer = kind()
        check(function, getattr(cuda, function)(ctypes.byref(answer), *arguments))
        return int(answer.value)

    if (status := cuda.cuInit(0)) == _NO_DEVICE:
        return []
    check("cuInit", status)
    version = ask("cuDriverGetVersion")
    devices = []
    for index in range(ask("cuDeviceGetCount")):
        device, name = ask("cuDeviceGet", index), ctypes.create_string_buffer(256)
        check("cuDeviceGetName", cuda.cuDeviceGetName(name, len(name), device))
        devices.append(
            {
                "index": index,
                "name": name.value.decode(),
                "total_memory": ask("cuDeviceTotalMem_v2", device, kind=ctypes.c_size_t),
                "driver_version": f"{version // 1000}.{version % 1000 // 10}",
                **{key: ask("cuDeviceGetAttribute", n, device) for key, n in _ATTRIBUTES.items()},
            }
        )
    return devices


if __name__ == "__main__":
    try:
        print(json.dumps(query()))
    except OSError as error:
        sys.exit(str(error))
