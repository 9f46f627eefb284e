"""The tensors that an exception may be about."""

from __future__ import annotations

import traceback
from itertools import chain, islice
from types import FrameType

from torch import Tensor

_FRAMES = 2


def tensors_near(error: BaseException) -> list[Tensor]:
    """The local variables and arguments of the innermost frames that have any, innermost first."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    having = filter(None, map(_values_in, reversed(frames)))
    return list(chain.from_iterable(islice(having, _FRAMES)))


def _values_in(frame: FrameType) -> list[Tensor]:
    """Without integers: LAPACK's errors are raised from frames that hold only a status code."""
    values = list(frame.f_locals.values())
    items = chain.from_iterable(each if type(each) is tuple else (each,) for each in values)
    tensors = (item for item in items if issubclass(type(item), Tensor))
    return [each for each in tensors if each.is_floating_point() or each.is_complex()]
