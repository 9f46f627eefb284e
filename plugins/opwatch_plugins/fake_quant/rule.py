"""One rule of the config."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from pydantic import Field

from opwatch.plugin import Selector
from opwatch_plugins.fake_quant.scheme import Scheme

KINDS = ("param", "input", "module", "grad")


class Rule(Scheme):
    """Which tensors to quantize, and how."""

    select: Selector = Field(description="A param:, input:, module: or grad: selector.")
    dynamic: bool = Field(
        default=False, description="Takes each tensor's own scale, and never freezes."
    )
    skip: bool = Field(default=False, description="Keeps these tensors from the rules below.")

    def fault(self) -> str | None:
        fault = super().fault()
        if self.select.kind not in KINDS:
            fault = f"only {', '.join(f'{kind}:' for kind in KINDS)} selectors can be quantized"
        elif self.dynamic and self.observer != "abs_max":
            fault = f"a dynamic scale has no history, so it cannot use {self.observer}"
        return fault and f"the rule for {self.select}: {fault}"

    def as_written(self) -> dict[str, Any]:
        """Its keys as a config would give them."""
        return {"select": str(self.select)} | self.model_dump(exclude_defaults=True)

    def idle_options(self) -> list[str]:
        """Options that were changed, although the observer does not read them."""
        read = {"abs_max": "", "range_abs_max": "window"}.get(self.observer, "rate")
        changed = self.model_dump(include={"window", "rate"}, exclude_defaults=True)
        return [option for option in changed if option != read]

    @cached_property
    def is_weight(self) -> bool:
        return bool(self.select.kind == "param")

    @cached_property
    def stateless(self) -> bool:
        """Whether nothing is kept between calls. An activation's groups are its batch's alone."""
        grouped = self.group_size is not None and not self.blocked and self.observer == "abs_max"
        return self.dynamic or self.microscaled or (grouped and not self.is_weight)
