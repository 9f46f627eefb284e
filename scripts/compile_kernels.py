"""Compiles every kernel with the NVRTC of one CUDA release, as CuPy would. Needs no GPU.

That includes the checks that its structs are those which Python declares.

python scripts/compile_kernels.py 12    # with nvidia-cuda-nvrtc-cu12 installed
python scripts/compile_kernels.py 13    # with nvidia-cuda-nvrtc installed
"""

import ctypes
import sys
from importlib import import_module, metadata
from pathlib import Path

import torch

from opwatch.gpu.kernel import COMPILE_OPTIONS, checks

ROOT = Path(__file__).resolve().parent.parent
FOLDERS = ("monitor", "plugins", "examples")
PACKAGES = {"12": "nvidia-cuda-nvrtc-cu12", "13": "nvidia-cuda-nvrtc"}
ARCHITECTURES = ("sm_75", "sm_90")  # the oldest that CUDA 13 supports, and the H100


def load_nvrtc(major: str) -> ctypes.CDLL:
    files = metadata.files(PACKAGES[major]) or []

    def load(prefix: str) -> ctypes.CDLL:
        return ctypes.CDLL(str(next(f for f in files if f.name.startswith(prefix)).locate()))

    load(f"libnvrtc-builtins.so.{major}")  # NVRTC opens it by name, and it is on no search path
    return load(f"libnvrtc.so.{major}")


def declare_kernels() -> None:
    """Those that are made for each variant are declared as the one that their file defaults to."""
    for name in ("balance.packing", "dump.gather"):
        import_module(f"opwatch_plugins.{name}")
    import_module("opwatch.scan.kernels")
    import_module("opwatch.scan.table")
    import_module("opwatch_plugins.tensor_stats.kernel")._kernel(torch.float32, False, False, False)
    quantizing = import_module("opwatch_plugins.fake_quant.kernels")
    for name in ("measure", "quantize"):
        quantizing._kernel(quantizing._Variant("BFLOAT16", 8, "CHANNELS"), name)


def with_checks(path: Path) -> bytes:
    text = path.read_text(encoding="utf-8")
    lines = (line for source in checks if source.endswith(text) for line in checks[source])
    return "\n".join([text, *dict.fromkeys(lines)]).encode()


def compile_kernel(nvrtc: ctypes.CDLL, path: Path, architecture: str) -> tuple[bool, str]:
    """Whether it compiled, and the compiler's log."""
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), with_checks(path), bytes(path), 0, None, None)
    options = [option.encode() for option in (*COMPILE_OPTIONS, f"-arch={architecture}")]
    status = nvrtc.nvrtcCompileProgram(
        program, len(options), (ctypes.c_char_p * len(options))(*options)
    )
    nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    log = ctypes.create_string_buffer(size.value + 1)
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    return status == 0, log.value.decode()


def main(major: str) -> None:
    nvrtc = load_nvrtc(major)
    declare_kernels()
    kernels = sorted(path for top in FOLDERS for path in (ROOT / top).rglob("*.cu"))
    if not kernels:
        sys.exit("found no .cu file")
    failures = 0
    for path in kernels:
        for architecture in ARCHITECTURES:
            compiled, log = compile_kernel(nvrtc, path, architecture)
            failures += not compiled
            verdict = "ok" if compiled else "FAILED"
            print(f"CUDA {major} {architecture} {path.relative_to(ROOT)}: {verdict}\n{log}".strip())
    sys.exit(failures > 0)


if __name__ == "__main__":
    if sys.argv[1:] not in (["12"], ["13"]):
        sys.exit(__doc__)
    main(sys.argv[1])
