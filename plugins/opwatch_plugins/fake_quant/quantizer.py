"""The quantizer as a module."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import pydantic
import torch
from torch import Tensor, nn

from opwatch.plugin import CheckpointLog, GraphFunction
from opwatch_plugins.fake_quant import noise
from opwatch_plugins.fake_quant.call import QuantizerCall, ScaleSource, in_graph
from opwatch_plugins.fake_quant.scheme import Format, Observer, QuantizerError, Rounding, Scheme


class FakeQuantizer(nn.Module):
    """A module that rounds a tensor as a [`fake_quant` rule](fake_quant.md#fakequantizer) does."""

    state: Tensor
    stream: Tensor

    def __init__(
        self,
        bits: int = 8,
        format: Format = "int",
        observer: Observer = "abs_max",
        rounding: Rounding = "half_away",
        narrow_range: bool = True,
        axis: int | None = None,
        group_size: int | None = None,
        window: int = 10000,
        rate: float = 0.9,
        dequantize: bool = True,
        *,
        zero_clipped_grad: bool = False,
        symmetric: bool = True,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        try:
            self._scheme = Scheme(
                bits=bits,
                format=format,
                observer=observer,
                rounding=rounding,
                narrow_range=narrow_range,
                axis=axis,
                group_size=group_size,
                window=window,
                rate=rate,
                dequantize=dequantize,
                zero_clipped_grad=zero_clipped_grad,
                symmetric=symmetric,
            )
        except pydantic.ValidationError as error:
            faults = (
                f"{fault['loc'][0]}={fault['input']!r}: {fault['msg']}"
                if fault["loc"]
                else str(fault["ctx"]["error"])
                for fault in error.errors()
            )
            raise QuantizerError(f"FakeQuantizer: {'; '.join(faults)}") from None
        self._checkpointed: CheckpointLog[QuantizerCall] = CheckpointLog()
        self.register_buffer("state", torch.zeros(0, dtype=torch.int32))
        if rounding == "stochastic":
            origin = torch.get_rng_state().tolist() if seed is None else seed
            self.register_buffer("stream", torch.tensor(noise.key_of(str(origin))))
        self.register_load_state_dict_pre_hook(_make_room)
        self._bind()

    def _bind(self) -> None:
        gradient = in_graph(self._scheme)
        self._run: Callable[[Tensor], Tensor] = (
            GraphFunction(self._quantize, gradient)
            if gradient
            else torch.compiler.disable(self._quantize)
        )

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_run"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._bind()

    @property
    def scale(self) -> Tensor | None:
        """The observer's clipping thresholds, or None if it has seen nothing."""
        return self.state[0].view(torch.float32).clone() if self.state.numel() else None

    def forward(self, x: Tensor) -> Tensor:
        return self._run(x)

    def _quantize(self, x: Tensor) -> Tensor:
        if torch.jit.is_tracing():  # type: ignore[attr-defined]
            raise QuantizerError(
                "torch.jit.trace cannot record a FakeQuantizer: put nn.Identity() in its place"
            )
        if (first := self._checkpointed.recall()) is not None:
            return first.again().run(x)
        buffer = self.state  # A module takes a microsecond to look a buffer up.
        state = buffer if buffer.numel() else None
        call = QuantizerCall(
            self._scheme, ScaleSource.OBSERVER if self.training else ScaleSource.FROZEN, state
        )
        if self.training and self._scheme.rounding == "stochastic":
            call.stream = self.stream = noise.moved(self.stream, x.device)
        result = call.run(x)
        self._checkpointed.record(call.again())
        if call.state is not state and call.state is not None:
            self.state = call.state
        return result

    def extra_repr(self) -> str:
        options = self._scheme.model_dump(exclude_defaults=True)
        return ", ".join(f"{name}={value!r}" for name, value in options.items())


def _make_room(module: FakeQuantizer, saved: dict[str, Any], prefix: str, *_: object) -> None:
    """The state takes its shape from the first tensor, which a new module has not seen."""
    state = saved.get(f"{prefix}state")
    if state is None:
        return
    if state.numel():
        check_state(state, module._scheme, f"{prefix}state")
    if state.shape != module.state.shape:
        with torch.inference_mode(False):
            module.state = module.state.new_empty(state.shape)


def check_state(state: Tensor, scheme: Scheme, name: str) -> None:
    """Refuse a saved state that another observer, or a cast, has made."""
    if state.dtype != torch.int32:
        raise QuantizerError(f"the saved {name} was cast to {state.dtype}, which ruins it")
    if state.shape[:1] != (scheme.state_rows,):
        raise QuantizerError(f"the saved {name} is from another observer or window")
