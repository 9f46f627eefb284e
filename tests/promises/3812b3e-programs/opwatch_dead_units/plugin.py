"""The options, the hooks and the events."""

from __future__ import annotations

import torch
from pydantic import BaseModel, Field

from opwatch import ConfigError, hookimpl
from opwatch.plugin import Context, Selected, Selector, Step, plain_tensor
from opwatch_dead_units.fired import Fired

MOST_LISTED = 16


class DeadUnits:
    """Counts the units of a layer that stay at zero for a whole window of steps."""

    class Config(BaseModel):
        select: list[Selector] = Field(min_length=1, description="The activations to watch.")
        axis: int = Field(default=-1, description="The axis of the units; 1 for channels.")
        threshold: float = Field(default=0.0, ge=0, description="A unit fires beyond this size.")
        window: int = Field(default=100, ge=1, description="Steps between reports.")
        warn_above: float = Field(
            default=0.5, ge=0, le=1, description="Warn when a larger share of a layer is dead."
        )

    def __init__(self, config: DeadUnits.Config, context: Context) -> None:
        self._config, self._context = config, context
        self._fired = Fired(context, config.axis, config.threshold)
        self._steps = self._last_step = 0
        self._warned: set[str] = set()
        for selector in config.select:
            context.watch(selector, self._see)

    def _see(self, selected: Selected) -> None:
        if not (selected.training and isinstance(selected.value, torch.Tensor)):
            return
        values = plain_tensor(selected.value)
        if not -values.dim() <= self._config.axis < values.dim():
            raise ConfigError(
                f"{self._context.name}: {selected.name} has the shape {list(values.shape)}, "
                f"with no axis {self._config.axis}"
            )
        if values.numel():
            self._fired.add(selected.name, values)

    @hookimpl
    def on_step_end(self, step: Step) -> None:
        self._steps, self._last_step = self._steps + 1, step.index
        if self._steps == self._config.window:
            self._report()
        else:
            self._fired.end_step()

    @hookimpl
    def on_close(self, error: BaseException | None) -> None:
        if self._steps and error is None:
            self._report()

    def _report(self) -> None:
        log = self._context.log.bind(step=self._last_step)
        steps, self._steps = self._steps, 0
        for (name, units), fired in self._fired.take().items():
            dead = (~fired).nonzero().flatten().tolist()
            fields = {"name": name, "units": units, "dead": len(dead), "steps": steps}
            log.info("dead_units", **fields, first=dead[:MOST_LISTED])
            # A unit that fires rarely may miss a window that the run's end has cut short.
            is_dying = steps == self._config.window and len(dead) > self._config.warn_above * units
            if is_dying and name not in self._warned:
                self._warned.add(name)
                message = f"{len(dead)} of the {units} units of {name} never fired in {steps} steps"
                log.warning("dying_layer", **fields, message=message)
