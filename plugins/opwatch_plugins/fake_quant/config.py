"""The options of the `fake_quant` plugin."""

from __future__ import annotations

from functools import cached_property

from pydantic import BaseModel, ConfigDict, Field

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


class FakeQuantConfig(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    rules: list[Rule] = Field(min_length=1, description="The first that matches a tensor wins.")
    start_step: int = Field(default=0, ge=0, description="The first step that is quantized.")
    freeze_step: int | None = Field(
        default=None, ge=0, description="The first step in which observers stand still."
    )
    apply: bool = Field(default=True, description="False measures without changing training.")
    every_steps: int | None = Field(
        default=100, ge=1, description="Steps between quant_stats events; null for none."
    )
    share_scales: bool = Field(
        default=False, description="Data-parallel ranks agree on the scales of activations."
    )
    export: bool = Field(
        default=False, description="Writes scales and quantized weights when the run ends."
    )

    def first_match(self, name: str) -> int | None:
        """The rule for a tensor that no forward pass has met, going by its name."""
        kind, _, rest = name.partition(":")
        path, _, key = rest.partition("#")
        for index, rule in enumerate(self.rules):
            select = rule.select
            matches = select.matches(path) or select.matches(path.rstrip("'"))  # a second model's
            if select.kind == kind and matches and select.pick in (None, key or "0"):
                return index
        return None
