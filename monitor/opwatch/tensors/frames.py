"""The tensors that an exception may be about."""

from __future__ import annotations

import traceback

from torch import Tensor

_FRAMES = 2


def tensors_near(error: BaseException) -> list[Tensor]:
    """The local variables and arguments of its innermost frames, the innermost first."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    found: list[Tensor] = []
    for frame in reversed(frames[-_FRAMES:]):
        for value in list(frame.f_locals.values()):
            items = value if type(value) is tuple else (value,)
            found += [item for item in items if issubclass(type(item), Tensor)]
    return found
