"""The tables inside a module, and the wrappers around one."""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter
from typing import Any

from torch import nn

conv2d_forward = nn.Conv2d._conv_forward
_MODULE_FIELDS = frozenset(vars(nn.Module()))
_WRAPPED_CHILD = {
    "OptimizedModule": "_orig_mod",
    "DistributedDataParallel": "module",
    "ActivationWrapper": "_checkpoint_wrapped_module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "DeepSpeedEngine": "module",
}


def wrapped_by(module: nn.Module) -> nn.Module | None:
    """The module inside an engine, or a DDP, checkpoint or compile wrapper."""
    for kind in type(module).__mro__:
        if kind.__name__ in _WRAPPED_CHILD and kind.__module__.startswith(("torch.", "deepspeed.")):
            return module._modules.get(_WRAPPED_CHILD[kind.__name__])
    return None


def uncompiled(module: nn.Module, to_call: bool) -> nn.Module:
    """The module in a compile wrapper, which holds `__call__` as it once was, and so may hide it.

    If it is `to_call` in the wrapper's place, a wrapper with hooks stays.
    """
    inner = module._modules.get("_orig_mod")
    hooked = to_call and (module._forward_hooks or module._forward_pre_hooks)
    return module if inner is None or hooked or "forward" not in vars(module) else inner


def module_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    forward = module._forward_pre_hooks, module._forward_hooks
    backward = module._backward_pre_hooks, module._backward_hooks
    return [hook for table in (*forward, *backward) for hook in table.values()]


def is_compiled(module: nn.Module) -> bool:
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None


def own_children(module: nn.Module) -> dict[str, nn.Module | None]:
    return getattr(module, "_modules", {})  # a module under construction has none yet


def is_initializing(module: nn.Module) -> bool:
    """Whether it is a lazy module whose first call has yet to fill its parameters."""
    return "_initialize_hook" in vars(module)


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The live table, so that a replaced parameter is found under its name."""
    return module._parameters


def own_attributes(module: nn.Module) -> dict[str, Any]:
    """What its class has set on it, beside parameters, buffers and submodules."""
    return {name: value for name, value in vars(module).items() if name not in _MODULE_FIELDS}


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def is_joined(ddp: nn.Module) -> bool:
    """Whether DDP runs under `Join`, where ranks take different numbers of steps."""
    return bool(ddp._join_config.enable)  # type: ignore[union-attr]


def communication_hooks(ddp: nn.Module) -> list[tuple[Callable[..., Any], Any]]:
    """Each hook that was registered with DDP, and its state."""
    return ddp._comm_hooks  # type: ignore[return-value]


#: Of a module: what `module.compile()` has made, or None; and what its call runs without that.
compiled_call, plain_call = attrgetter("_compiled_call_impl"), attrgetter("_call_impl")


def is_pytorchs_call(function: object) -> bool:
    """Whether it is `nn.Module.__call__` as PyTorch has it, which only picks one of those two."""
    return function is vars(nn.Module)["_wrapped_call_impl"]
