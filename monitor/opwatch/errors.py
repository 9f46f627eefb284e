"""The exceptions that opwatch raises."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from opwatch.finding import Finding


class OpwatchError(Exception):
    """The base of every error that opwatch raises on purpose."""


class ConfigError(OpwatchError):
    """The configuration is wrong, or does not fit the run that it is used for."""


class Unsupported(OpwatchError):
    """opwatch cannot work in this set-up, through no fault of a plugin."""


class DroppedElsewhere(OpwatchError):
    def __init__(self) -> None:
        super().__init__("it was disabled on another rank")


class StoppedByCheck(OpwatchError):
    """A check has found trouble in training, and has logged it."""


class NonFiniteError(StoppedByCheck):
    """A NaN or an infinity did damage."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding)  # in `args`, so that the error crosses process boundaries
        #: The `Finding` that says where it was born.
        self.finding = finding


class SpikeError(StoppedByCheck):
    """The loss or the gradient norm has spiked, and the config says to stop there."""


class PluginError(OpwatchError):
    """A plugin's code raised. `__cause__` is its exception."""

    def __init__(self, plugin: str, hook: str, step: int, problem: str) -> None:
        super().__init__(plugin, hook, step, problem)
        #: The plugin's key, and where it failed.
        self.plugin, self.hook, self.step = plugin, hook, step

    def __str__(self) -> str:
        return "the plugin {!r} failed in {} at step {}: {}".format(*self.args)
