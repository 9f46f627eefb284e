"""Turns whatever a plugin logs into values of strict JSON."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence, Set
from decimal import Decimal
from enum import Enum
from typing import Any

from pydantic import BaseModel

_MAX_DEPTH = 64  # also ends a structure that contains itself


def plain(value: Any, depth: int = 0) -> Any:
    """`value` as dicts, lists, text and finite numbers; the others are "nan", "inf", "-inf"."""
    if value is None or type(value) in (int, bool):
        return value
    if type(value) is str:  # a file name may hold lone surrogates, which JSON readers refuse
        return value if value.isascii() else value.encode(errors="backslashreplace").decode()
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(float(value))
    if depth > _MAX_DEPTH:
        return "..."
    if isinstance(value, Mapping):
        return {str(key): plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [plain(item, depth + 1) for item in value]
    return plain(_unwrap(value), depth + 1)


def _unwrap(value: Any) -> Any:
    if isinstance(value, type):
        return value.__qualname__
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, Decimal):
        return float(value)
    if isinstance(value, BaseModel):
        return value.model_dump()
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Set):
        return sorted(value, key=str)
    if isinstance(value, BaseException):
        return f"{type(value).__name__}: {value}"
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if hasattr(value, "tolist"):  # tensors, arrays and NumPy's scalars
        try:
            return value.tolist()
        except (RuntimeError, TypeError):  # meta and sparse tensors
            return str(value)
    text = str(value)
    return text.removeprefix("torch.") if type(value).__module__ == "torch" else text
