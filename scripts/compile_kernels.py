"""Compiles every kernel with the NVRTC of one CUDA release, as CuPy would. Needs no GPU.

python scripts/compile_kernels.py 12    # with nvidia-cuda-nvrtc-cu12 installed
python scripts/compile_kernels.py 13    # with nvidia-cuda-nvrtc installed
"""

import ctypes
import sys
from importlib import metadata
from pathlib import Path

from opwatch.gpu.kernel import COMPILE_OPTIONS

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


def compile_kernel(nvrtc: ctypes.CDLL, path: Path, architecture: str) -> tuple[bool, str]:
    """Whether it compiled, and the compiler's log."""
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), path.read_bytes(), bytes(path), 0, None, None)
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
