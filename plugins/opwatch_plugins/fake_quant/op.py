"""Shows the quantizer to dispatch modes as one op, `opwatch.fake_quantize`, on every device.

They cannot see a CuPy kernel, so nan_check would lose the trail of a NaN. And they would see too
much of the reference, whose ops differ when a selective checkpoint recomputes them.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from opwatch.plugin import dispatch_modes

Work = Callable[[Tensor], list[Tensor]]

_running: dict[int, Work] = {}  # an op takes no Python object, so it is given a key to this

_library = torch.library.Library("opwatch", "FRAGMENT")
_library.define("fake_quantize(Tensor x, int work) -> Tensor[]")
_library.impl("fake_quantize", lambda x, work: _running[work](x), "CompositeExplicitAutograd")
_library.impl("fake_quantize", torch.library.fallthrough_kernel, "Autograd")
_op = torch.ops.opwatch.fake_quantize.default


def as_one_op(work: Work, x: Tensor) -> list[Tensor]:
    """`work(x)`, which must return new tensors. Call it where no gradient is recorded."""
    if not dispatch_modes():  # nobody would see the op, and it takes as long as two launches
        return work(x)
    _running[id(work)] = work
    try:
        return _op(x, id(work))  # type: ignore[no-any-return]
    finally:
        del _running[id(work)]
