"""The steps in which a plugin does its work. Nothing here imports torch."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Schedule:
    """One step in `every_steps`, from `start_step` up to but not including `end_step`.

    Call it with a step's index, or pass it as `when`.
    """

    #: An empty range is a `ValueError`, and `every_steps=None` means never.
    start_step: int = 0
    end_step: int | None = None
    every_steps: int | None = 1

    def __post_init__(self) -> None:
        if self.every_steps is not None and self.every_steps < 1:
            raise ValueError(f"every_steps must be at least 1, not {self.every_steps}")
        if self.end_step is not None and self.end_step <= self.start_step:
            raise ValueError(
                f"there is no step from start_step {self.start_step} up to, but not including, "
                f"end_step {self.end_step}"
            )

    def __call__(self, step: int) -> bool:
        if step < self.start_step or (self.end_step is not None and step >= self.end_step):
            return False
        return self.every_steps is not None and (step - self.start_step) % self.every_steps == 0
