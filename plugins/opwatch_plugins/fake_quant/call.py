"""One use of a quantizer: find the scales, quantize, and let the gradient through."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from types import ModuleType
from typing import Any, Literal

import torch
from torch import Tensor

from opwatch.plugin import merged_axes
from opwatch_plugins.fake_quant import kernels, noise, reference
from opwatch_plugins.fake_quant.op import as_one_op
from opwatch_plugins.fake_quant.scheme import QuantizerError, Scheme, Tiling

MAX_WINDOW_BYTES = 1 << 30
_WHOLE_NUMBER_BITS = {torch.bfloat16: 9, torch.float16: 12, torch.float32: 25, torch.float64: 54}


class ScaleSource(Enum):
    """Where the scales come from."""

    OBSERVER = auto()  # update the observer with this tensor
    FROZEN = auto()  # the observer as it stands or, if it has seen nothing, the tensor
    TENSOR = auto()  # the tensor's own largest magnitudes


@dataclass(slots=True)
class QuantizerCall:
    """Fill in the fields, `run` it, then read `state` and `scales` back.

    The state is float32 of shape (scheme.state_rows, *scales), held as int32 so that casting a
    model to half precision leaves it alone. With a zero point, the scales have a first axis of 2.
    """

    scheme: Scheme
    source: ScaleSource
    state: Tensor | None = None
    scales: Tensor | None = None  # if given, they overrule `source`
    share: Callable[[Tensor], object] | None = None  # raises peaks to those of other ranks
    empty: Callable[..., Tensor] = torch.empty  # allocates a new state
    tally: Tensor | None = None
    # Rounding is stochastic with a seed, or with a stream and its key to draw one from.
    seed: Tensor | None = None
    stream: Tensor | None = None
    key: int = 0

    def run(self, x: Tensor) -> Tensor:
        """The quantized tensor."""
        check_tensor(x)
        if not torch.is_grad_enabled():  # as inside a compiled graph, which passes gradients itself
            return as_one_op(self.compute, x)[0]
        result: Tensor = _StraightThrough.apply(x, self)
        return result

    def again(self) -> QuantizerCall:
        """A call that quantizes as this one did, and changes nothing."""
        return QuantizerCall(self.scheme, ScaleSource.TENSOR, scales=self.scales, seed=self.seed)

    def look(self, x: Tensor) -> None:
        """Update the observer and the tally as `run` would, without making a result."""
        check_tensor(x)
        with torch.no_grad():
            as_one_op(partial(self.compute, wants_result=False), x)

    def compute(
        self, x: Tensor, *, wants_result: bool = True, wants_mask: bool = False
    ) -> list[Tensor]:
        """Quantize outside autograd. Returns the result, then the mask of unclipped values."""
        scheme = self.scheme
        dense = prepared(x, scheme)
        tiling, shape = scheme.tile(dense.shape, dense.stride())
        backend = kernels if x.is_cuda else reference
        scales, state_to_fill = self._find_scales(backend, dense, tiling, shape)
        if self.stream is not None:
            self.seed = noise.next_seed(self.stream, self.key)
        out = None
        if wants_result:
            out = torch.empty_like(dense) if dense is x else dense
        unclipped = torch.empty_like(dense, dtype=torch.bool) if wants_mask else None
        if tiling.elements and (
            wants_result or self.tally is not None or state_to_fill is not None
        ):
            backend.quantize(
                dense,
                tiling,
                scheme,
                scales,
                out=out,
                state=state_to_fill,
                unclipped=unclipped,
                tally=self.tally,
                seed=self.seed,
            )
        if out is None:
            return []
        out = out.double() if x.dtype == torch.float64 else out
        return [out] if unclipped is None else [out, unclipped]

    def _find_scales(
        self, backend: ModuleType, x: Tensor, tiling: Tiling, shape: tuple[int, ...]
    ) -> tuple[Tensor | None, Tensor | None]:
        """The scales, or None to find them while quantizing; and the state that then takes them."""
        scheme = self.scheme
        if scheme.microscaled or not (tiling.elements or (self.share and tiling.scales)):
            return None, None
        if scheme.blocked:
            tiling, shape = tiling.whole(), ()
        if not scheme.symmetric:
            shape = (2, *shape)
        if self.scales is not None and self.scales.numel() == tiling.scales * scheme.sides:
            return self.scales, None
        state = None if self.source is ScaleSource.TENSOR else self._state_for(shape, x.device)
        if self.source is ScaleSource.FROZEN and state is not None:
            self.scales = state[0].view(torch.float32)
            return self.scales, None
        if tiling.grouped and (state is None or scheme.observer == "abs_max") and not self.share:
            return None, state
        if self.share is None:
            self.scales = backend.measure_and_observe(x, tiling, state, scheme)
            return self.scales, None
        if tiling.elements:
            peaks = backend.measure(x, tiling, scheme.sides)
        else:
            peaks = x.new_zeros(tiling.scales * scheme.sides, dtype=torch.int32)
        self.share(peaks)
        self.scales = backend.observe(peaks, state, scheme)
        return self.scales, None

    def _state_for(self, shape: tuple[int, ...], device: torch.device) -> Tensor | None:
        state, scheme = self.state, self.scheme
        if state is not None and state.shape[1:] == shape:
            if state.device != device:
                with torch.inference_mode(False):
                    self.state = state.to(device)
            return self.state
        if state is not None and scheme.observer != "abs_max":
            raise QuantizerError(
                f"{scheme.observer} has scales of shape {list(state.shape[1:])}, but this tensor "
                f"needs {list(shape)}: choose an axis whose length is fixed, or abs_max"
            )
        if self.source is ScaleSource.FROZEN:
            return None
        size = 4 * scheme.window * math.prod(shape)
        if scheme.observer == "range_abs_max" and size > MAX_WINDOW_BYTES:
            raise QuantizerError(
                f"a window of {scheme.window} for each of {math.prod(shape)} scales takes "
                f"{size / 2**30:.1f} GiB, and the limit is 1 GiB: shorten the window"
            )
        with torch.inference_mode(False):  # the state outlives the mode of its first call
            rows = (scheme.state_rows, *shape)
            self.state = self.empty(rows, dtype=torch.int32, device=device).zero_()
        return self.state


def in_graph(scheme: Scheme) -> Literal["straight_through", "elementwise"] | None:
    """How the gradient passes in a compiled graph. None if the result may need a wider dtype."""
    if not scheme.dequantize and scheme.bits > min(_WHOLE_NUMBER_BITS.values()):
        return None
    return "elementwise" if scheme.zero_clipped_grad else "straight_through"


def check_tensor(x: Tensor) -> None:
    if x.dtype not in _WHOLE_NUMBER_BITS:
        raise QuantizerError(f"only float16, bfloat16, float32 and float64 work, not {x.dtype}")
    if x.layout != torch.strided or x.is_nested:
        raise QuantizerError("sparse and nested tensors are not supported")
    if hasattr(x, "to_local"):
        raise QuantizerError("a DTensor, as tensor parallelism makes, is not supported")


def prepared(x: Tensor, scheme: Scheme) -> Tensor:
    """`x` if the kernels can read it as it is, or else a copy that may be overwritten."""
    order = torch.preserve_format if scheme.group is None else torch.contiguous_format
    if x.dtype == torch.float64:
        limit = reference.FLOAT_MAX
        return x.clamp(-limit, limit).where(x.isfinite(), x).to(torch.float32, memory_format=order)
    if not scheme.dequantize and scheme.bits > _WHOLE_NUMBER_BITS[x.dtype]:
        return x.to(torch.float32, memory_format=order)
    if not x.is_neg() and (x.is_contiguous() or (scheme.group is None and _is_dense(x))):
        return x
    return x.clone(memory_format=order)


def _is_dense(x: Tensor) -> bool:
    """Whether `x` is contiguous in some order of its axes, as a channels-last tensor is."""
    axes = merged_axes(x.shape, x.stride(), memory_order=True, positions=False)
    return len(axes) == 1 and axes[0].stride == 1


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, call: QuantizerCall) -> Tensor:
        ctx.masked = call.scheme.zero_clipped_grad and x.requires_grad
        result, *unclipped = as_one_op(partial(call.compute, wants_mask=ctx.masked), x)
        if ctx.masked:
            ctx.save_for_backward(*unclipped)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        # A product, so that a gradient that overflowed still shows.
        return (gradient * ctx.saved_tensors[0] if ctx.masked else gradient), None
