"""Every private PyTorch API that opwatch uses, so that a new release breaks one file."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

# The handle of the current stream, without building a `torch.cuda.Stream` (0.1 us against 5).
raw_stream: Callable[[int], int] = getattr(torch._C, "_cuda_getCurrentRawStream", None)  # type: ignore[assignment]

# A context in which ops skip every dispatch mode, ours and the user's.
no_dispatch: Callable[[], Any] = torch._C._DisableTorchDispatch

# A context in which `torch.func` transforms do not wrap new tensors.
no_transforms: Callable[[], Any] = torch._C._DisableFuncTorch


def default_store() -> Any:
    """The key-value store of the default process group."""
    return torch.distributed.distributed_c10d._get_default_store()
