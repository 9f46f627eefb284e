"""What a plugin is given to work with."""

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from opwatch.batches.batch import Batch, Layout
from opwatch.distributed.ranks import is_distributed, new_group
from opwatch.errors import ConfigError
from opwatch.gpu.kernel import Kernel
from opwatch.gpu.slots import Slots
from opwatch.hosting.guard import Guard
from opwatch.steps.passes import Pass
from opwatch.steps.tracker import Tracker
from opwatch.taps import transforms
from opwatch.taps.selected import Selected, Tap
from opwatch.taps.selector import Selector

When = Callable[[int], bool]


class Context:
    """A plugin's view of the run. Make standing requests in `__init__` or `on_start`."""

    def __init__(self, guard: Guard, tracker: Tracker) -> None:
        #: The plugin's key in the config.
        self.name = guard.key
        self.log = tracker.events.logger(guard.key)
        self._guard, self._tracker = guard, tracker
        self._ops_when: When | None = None
        self._views = self._rewinds = True

    # The run

    @property
    def run_dir(self) -> Path:
        return self._tracker.events.run_dir

    @property
    def plugin_dir(self) -> Path:
        """The folder for this plugin's files, made when it is first asked for."""
        folder = self.run_dir / self.name
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    @property
    def attempt(self) -> int:
        return self._tracker.events.attempt

    @property
    def rank(self) -> int:
        return self._tracker.events.rank

    @property
    def world_size(self) -> int:
        return self._tracker.events.world_size

    @property
    def data_group(self) -> Any:
        """The data-parallel ranks that the monitor was given. None means all ranks."""
        return self._tracker.data_group

    @property
    def layout(self) -> Layout:
        return self._tracker.layout

    @property
    def models(self) -> list[nn.Module]:
        return self._tracker.models.all()

    @property
    def optimizers(self) -> list[Optimizer]:
        return self._tracker.optimizers.all()

    def module_paths(self) -> list[str]:
        """Of every watched model, without wrappers. The root's is empty."""
        return self._tracker.models.paths()

    def named_parameters(self) -> dict[str, Tensor]:
        """Of every watched model, each once, by a path without wrappers."""
        return self._tracker.models.parameters()

    def named_buffers(self) -> dict[str, Tensor]:
        return self._tracker.models.buffers()

    # The moment

    @property
    def step(self) -> int:
        """The index of the step in progress, or else of the next one."""
        return self._tracker.index

    @property
    def batch(self) -> Batch | None:
        return self._tracker.batch

    @property
    def current_pass(self) -> Pass:
        """The forward and backward pass that ops belong to now."""
        return self._tracker.current_pass

    @property
    def training(self) -> bool:
        """False during evaluation."""
        return self._tracker.training

    # Standing requests

    def watch(
        self,
        selector: Selector | str,
        fn: Callable[[Selected], None],
        when: When | None = None,
        *,
        ragged: bool = False,
    ) -> None:
        """Show `fn` the selected tensors, in the steps whose index `when` accepts.

        With `ragged`, a KeyedJaggedTensor or a list with a tensor for each sample comes whole.
        """
        tap = Tap(self._guard, self._parse(selector), fn, self._guarded(when), ragged)
        self._tracker.taps.watches.append(tap)

    def transform(
        self, selector: Selector | str, fn: Callable[[Selected], Tensor], when: When | None = None
    ) -> None:
        """Replace the selected tensors with what `fn` returns. Runs before any watcher."""
        parsed = self._parse(selector)
        if parsed.kind not in transforms.KINDS:
            kinds = ", ".join(f"{kind}:" for kind in transforms.KINDS)
            raise ConfigError(f"{self.name}: cannot replace {str(parsed)!r}, only {kinds} tensors")
        self._tracker.taps.transforms.append(Tap(self._guard, parsed, fn, self._guarded(when)))

    def want_ops(self, when: When | None = None, *, views: bool = True) -> None:
        """Narrow `on_op` to the steps that `when` accepts, and to ops that are not mere views."""
        self._ops_when, self._views = self._guarded(when), views

    def want_rewinds(self, wanted: bool) -> None:
        """A plugin with `before_update` that will never skip or rerun saves a copy a step."""
        self._rewinds = wanted

    def _guarded(self, when: When | None) -> When | None:
        return None if when is None else self._guard.wrap("when", when)

    def _parse(self, selector: Selector | str) -> Selector:
        try:
            return Selector.parse(selector)
        except ValueError as error:
            raise ConfigError(f"{self.name}: {error}") from None

    # Devices and ranks

    def kernel(self, source: str, name: str) -> Kernel:
        return Kernel(source, name)

    def slots(self, device: torch.device, width: int) -> Slots:
        return Slots(device, width, self._tracker.budget)

    def empty(
        self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, purpose: str
    ) -> Tensor:
        """Uninitialised memory that counts against the monitor's cap."""
        return self._tracker.budget.empty(shape, dtype, device, f"{self.name}: {purpose}")

    def process_group(self, timeout: timedelta | None = None, backend: str | None = None) -> Any:
        """A new group over the data-parallel ranks, which must all ask. None in one process."""
        self._guard.needs_every_rank("asks for a process group")
        return new_group(self.data_group, timeout, backend) if is_distributed() else None
