"""Dispatch modes and function modes, and calling ops from inside them."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from operator import or_
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_C: Any = torch._C


# A context in which ops skip every dispatch mode, ours and the user's.
no_dispatch: Callable[[], Any] = _C._DisableTorchDispatch

# A context in which `torch.func` transforms do not wrap new tensors.
no_transforms: Callable[[], Any] = _C._DisableFuncTorch

#: How many dispatch modes see this thread's ops now.
dispatch_modes: Callable[[], int] = _C._len_torch_dispatch_stack

# Whether a `__torch_function__`, of one of these arguments or of a mode, would see a call.
has_torch_function: Callable[[tuple[Any, ...]], bool] = _C._has_torch_function
no_torch_function: Callable[[], Any] = _C.DisableTorchFunction


class DispatchMode(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # that wrapper costs 2 us an op, and nothing compiles while the mode is on


def add_mode(mode: DispatchMode) -> None:
    """Put `mode` beneath this thread's other modes, whose `with` blocks may end before ours."""
    others = [each for each in _pop_modes() if each is not mode]
    for each in (mode, *others):
        _C._push_on_torch_dispatch_stack(each)


def remove_mode(mode: DispatchMode) -> bool:
    """Take `mode` off this thread's stack, and say whether it was there."""
    modes = _pop_modes()
    for each in modes:
        if each is not mode:
            _C._push_on_torch_dispatch_stack(each)
    return mode in modes


def _pop_modes() -> list[Any]:
    count = _C._len_torch_dispatch_stack()
    if count and _C._get_dispatch_stack_at(0).is_infra_mode():  # they keep their own slots
        count = sum(not _C._get_dispatch_stack_at(i).is_infra_mode() for i in range(count))
    return [_C._pop_torch_dispatch_stack(None) for _ in range(count)][::-1]


def schema_of(func: Any) -> Any | None:
    """None for a higher-order operator."""
    return getattr(func, "_schema", None)


# Functions that take just the arguments of a common op, and parse them in microseconds less.
_BINDINGS: dict[str, Any] = {
    **{f"aten.{name}.default": getattr(_C.TensorBase, name) for name in ("detach", "t", "relu_")},
    "aten.transpose.int": _C.TensorBase.transpose,
    **{
        f"aten.{name}.default": getattr(_C._VariableFunctions, name)
        for name in ("mm", "addmm", "bmm", "convolution", "cudnn_batch_norm", "native_layer_norm")
    },
}


def entry_of(func: Any) -> Callable[..., Any]:
    """The quickest way to call `func`."""
    if type(func) is not torch._ops.OpOverload:
        return func  # type: ignore[no-any-return]
    return _BINDINGS.get(str(func), func._op)  # type: ignore[no-any-return]


def _key_set(*names: str) -> Any:
    return reduce(or_, (_C.DispatchKeySet(getattr(_C.DispatchKey, name)) for name in names))


_LAZY_VIEW_KEYS = _key_set("Conjugate", "Negative", "ZeroTensor")


def as_outside_modes(func: Any, reached_through: str | None) -> Callable[..., Any]:
    """`func` for a dispatch mode to call, if its kernel may call other ops.

    PyTorch switches off every dispatch key above a mode, so the inner ops would read a conjugate
    or negative view as its plain memory, and would miss autocast. The mode cannot see whether an
    outer op's autocast rule has switched that off. So the caller's autocast comes back only if the
    outer op is known, as `reached_through`, and has no rule.
    """
    if type(func) is not torch._ops.OpOverload:
        return func  # type: ignore[no-any-return]
    entry = entry_of(func)
    has_rule = _C._dispatch_has_kernel_for_dispatch_key
    is_dispatched = reached_through and _C._dispatch_has_kernel(reached_through)  # unlike `prim`'s
    keys = ("AutocastCPU", "AutocastCUDA") if is_dispatched else ()
    unruled = [key for key in keys if not has_rule(reached_through, key)]
    autocast = _key_set(*unruled) if unruled else None

    def call(*args: Any, **kwargs: Any) -> Any:
        excluded = _C._dispatch_tls_local_exclude_set() - _LAZY_VIEW_KEYS
        if autocast is not None:
            with _C._RestorePythonTLSSnapshot():
                excluded -= autocast - _C._dispatch_tls_local_exclude_set()
        with _C._ForceDispatchKeyGuard(_C._dispatch_tls_local_include_set(), excluded):
            return entry(*args, **kwargs)

    return call


transforms_are_active: Callable[[], bool] = _C._are_functorch_transforms_active


def add_function_mode(mode: Any) -> None:
    """Put `mode` beneath the script's own, but above that of `set_default_device`.

    That one must be lowest. The one of `with torch.device(...)`, which has no `old_device`, is
    pushed and popped like any other.
    """
    modes = [_C._pop_torch_function_stack() for _ in range(_C._len_torch_function_stack())][::-1]
    modes.insert(bool(modes) and hasattr(modes[0], "old_device"), mode)
    for each in modes:
        _C._push_on_torch_function_stack(each)


def remove_function_mode(mode: Any) -> None:
    modes = [_C._pop_torch_function_stack() for _ in range(_C._len_torch_function_stack())]
    for each in reversed(modes):
        if each is not mode:
            _C._push_on_torch_function_stack(each)
