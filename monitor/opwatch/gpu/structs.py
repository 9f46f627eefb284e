"""A kernel's parameters as a struct with named fields, which the compiler checks."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from typing import Any

_PARAMETER_BYTES = """
template <class Kernel> struct OpwatchParameters;
template <class... P> struct OpwatchParameters<void(P...)> {
  static constexpr unsigned long long bytes = (sizeof(P) + ... + 0);
};"""


def cuda_struct(name: str, /, **fields: Any) -> Any:
    """Make a `ctypes.Structure` of these ctypes, in order, that mirrors the CUDA struct `name`.

    The name `""` is for a list of several parameters. Fields start as zero, and setting one that
    does not exist is an AttributeError.
    """
    return type(name, (ctypes.Structure,), {"_fields_": list(fields.items()), "__slots__": ()})


def layout_checks(kernel: str, parameters: Any) -> Iterator[str]:
    """CUDA declarations that compile only if `kernel` takes what `parameters` declares."""
    yield _PARAMETER_BYTES
    size = ctypes.sizeof(parameters)
    yield _check(f"OpwatchParameters<decltype({kernel})>::bytes", size, f"the size of {kernel}")
    yield from _struct_checks(parameters)


def _struct_checks(kind: Any) -> Iterator[str]:
    if issubclass(kind, ctypes.Array):
        yield from _struct_checks(kind._type_)
    elif issubclass(kind, ctypes.Structure):
        if name := kind.__name__:
            yield _check(f"sizeof({name})", ctypes.sizeof(kind), f"the size of {name}")
        for field, inner, *_ in kind._fields_:
            if name:
                # NVRTC has no `offsetof`, and only its latest releases have `__builtin_offsetof`.
                offset = f"__INTADDR__(&(({name}*)0)->{field})"
                yield _check(offset, getattr(kind, field).offset, f"{name}.{field}")
            yield from _struct_checks(inner)


def _check(expression: str, expected: int, what: str) -> str:
    return f'static_assert({expression} == {expected}, "{what} differs in Python");'
