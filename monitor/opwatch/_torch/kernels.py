"""Kernels of our own in the dispatcher."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from opwatch._torch.compiler import not_compiled_itself, swap_compiler
from opwatch._torch.dispatch import no_torch_function

_C: Any = torch._C
# Another thread may be inside a kernel, waiting for the GIL, when that is removed. The dispatcher
# would free it under that thread, so the latest ones are held here.
_removed = deque[Any](maxlen=1024)


def aten_overload(name: str) -> Any:
    """By a name like `mean` or `mean.dim`. None if this release of PyTorch lacks it."""
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet, None), overload or "default", None)


def listen_to_op(name: str, heard: Callable[[dict[str, Any], Any], None]) -> Callable[[], None]:
    """Have `heard` get the arguments, by name, and the result of each call. Returns the undo.

    Every call passes the key BackendSelect, just above its real kernel, and only ops that make a
    tensor from nothing have a kernel there.
    """
    op = aten_overload(name)
    below = _C._dispatch_keyset_full_after(_C.DispatchKey.BackendSelect)
    defaults = {each.name: each.default_value for each in op._schema.arguments}

    @not_compiled_itself
    def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        compiler = swap_compiler(None)
        try:
            with no_torch_function():
                result = op._handle.redispatch_boxed(keys & below, *args, **kwargs)
                heard(defaults | dict(zip(defaults, args, strict=False)) | kwargs, result)
        finally:
            swap_compiler(compiler)
        return result

    library = torch.library.Library("aten", "IMPL")
    library.impl(name, kernel, "BackendSelect", with_keyset=True)

    def undo() -> None:
        _removed.append(torch.library.get_kernel(op, "BackendSelect"))
        library._destroy()

    return undo
