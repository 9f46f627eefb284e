"""What a plugin is given to work with."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from opwatch.batches.batch import Batch, Layout
from opwatch.batches.stream import Current
from opwatch.discovery.models import Models
from opwatch.discovery.optimizers import Optimizers
from opwatch.distributed.groups import is_distributed, new_group
from opwatch.errors import ConfigError
from opwatch.events.writer import EventLog
from opwatch.gpu.budget import Budget
from opwatch.gpu.kernel import Kernel
from opwatch.gpu.slots import Slots
from opwatch.hosting.guard import Guard
from opwatch.hosting.host import Host
from opwatch.hosting.plan import When
from opwatch.hosting.relay import Relay, Relays
from opwatch.recovery.rerun import Rerunner
from opwatch.steps.passes import Pass
from opwatch.steps.step import Rerun, StepMachine
from opwatch.taps import transforms
from opwatch.taps.graph_ops import Gradient
from opwatch.taps.selected import Selected, Tap
from opwatch.taps.selector import Selector


@dataclass(frozen=True)
class Resources:
    """The parts of a run that all its plugins' contexts read from."""

    events: EventLog
    layout: Layout
    models: Models
    optimizers: Optimizers
    machine: StepMachine
    current: Current
    budget: Budget
    data_group: Any
    rerunner: Rerunner
    relays: Relays


class Context:
    """A plugin's view of the run.

    A standing request that is made after `on_start` holds from the end of the next step.
    """

    def __init__(self, guard: Guard, host: Host, run: Resources) -> None:
        #: The plugin's key in the config.
        self.name = guard.key
        self.log = run.events.logger(guard.key)
        self._guard, self._host, self._run = guard, host, run

    # The run

    @property
    def run_dir(self) -> Path:
        return self._run.events.run_dir

    @property
    def plugin_dir(self) -> Path:
        """The folder for this plugin's files, made when it is first asked for."""
        folder = self.run_dir / self.name
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    @property
    def attempt(self) -> int:
        return self._run.events.attempt

    @property
    def rank(self) -> int:
        return self._run.events.rank

    @property
    def world_size(self) -> int:
        return self._run.events.world_size

    @property
    def data_group(self) -> Any:
        """The data-parallel ranks that the monitor was given. None means all ranks."""
        return self._run.data_group

    @property
    def layout(self) -> Layout:
        return self._run.layout

    @property
    def models(self) -> list[nn.Module]:
        return self._run.models.all()

    @property
    def optimizers(self) -> list[Optimizer]:
        return self._run.optimizers.all()

    def module_paths(self) -> list[str]:
        """Of every watched model, without wrappers. The root's is empty."""
        return self._run.models.paths()

    def named_modules(self) -> list[tuple[str, nn.Module]]:
        """Of every watched model, each once, with a path without wrappers."""
        models = self._run.models
        return [(models.members[id(module)].path, module) for module in models.modules()]

    def named_parameters(self) -> dict[str, Tensor]:
        """Of every watched model, each once, by a path without wrappers."""
        return self._run.models.parameters()

    def named_buffers(self, written_parameters: bool = False) -> dict[str, Tensor]:
        """With `written_parameters`, also the frozen ones that a skip puts back like buffers."""
        return self._run.models.buffers(written_parameters)

    # The moment

    @property
    def step(self) -> int:
        """The index of the step in progress, or else of the next one."""
        return self._run.machine.index

    @property
    def batch(self) -> Batch | None:
        return self._run.current.batch

    @property
    def current_pass(self) -> Pass:
        """The forward and backward pass that ops belong to now."""
        return self._run.machine.current

    @property
    def training(self) -> bool:
        """False during evaluation."""
        return self._run.current.training

    def rerun_to_error(self, tensors: list[Tensor]) -> AbstractContextManager[Rerun]:
        """For `on_exception`: like `step.rerun()`, for the pass in progress and on this rank alone.

        Its `suspects` are what it has in the place of `tensors`.
        """
        return self._run.rerunner.run_to_error(tensors)

    def report_problem(
        self,
        kind: str,
        message: str,
        advice: str,
        *,
        level: Literal["warning", "info"] = "warning",
        step: int | None = None,
        evidence: Mapping[str, Any] | None = None,
        samples: Sequence[int | str] = (),
        named_by: Literal["id", "index", "row"] | None = None,
        parameters: Sequence[str] = (),
        module: str | None = None,
        source: str | None = None,
        action: Literal["warn", "skip", "raise"] = "warn",
        **more: Any,
    ) -> None:
        """Log the event `problem`, with `more` as further fields. It only tells of `action`."""
        if level not in ("warning", "info"):
            raise ValueError(f"a problem's level is 'warning' or 'info', not {level!r}")
        log = self.log.warning if level == "warning" else self.log.info
        log(
            "problem",
            step=self.step if step is None else step,
            kind=kind,
            message=message,
            advice=advice,
            evidence=evidence or None,
            samples=list(samples),
            named_by=named_by,
            parameters=list(parameters),
            module=module,
            source=source,
            action=action,
            **more,
        )

    def relay(self) -> Relay:
        """A new one, which turns the events that it is shown into what loggers take."""
        return Relay(self._run.relays)

    # Standing requests

    def watch(
        self,
        selector: Selector | str,
        fn: Callable[[Selected], None],
        when: When | None = None,
        *,
        ragged: bool = False,
        in_graph: bool = False,
    ) -> None:
        """Show `fn` the selected tensors, in the steps whose index `when` accepts.

        With `ragged`, a KeyedJaggedTensor or a list with a tensor for each sample comes whole.
        With `in_graph`, compiled code stays compiled, and calls `fn` with detached tensors whose
        memory it uses again once `fn` has returned.
        """
        parsed, due = self._parse(selector), self._guarded(when)
        tap = Tap(self._guard, parsed, fn, due, ragged, observes=True, in_graph=in_graph)
        self._host.request(self.name, lambda old: replace(old, watches=(*old.watches, tap)))

    def transform(
        self,
        selector: Selector | str,
        fn: Callable[[Selected], Tensor],
        when: When | None = None,
        *,
        in_graph: Gradient | None = None,
    ) -> None:
        """Replace the selected tensors with what `fn` returns. Runs before any watcher.

        With `in_graph`, which says how the gradient passes `fn`, compiled code stays compiled.
        `fn` must then return its tensor, or a new one of the same shape, dtype and device.
        """
        if in_graph not in (None, *get_args(Gradient)):
            known = " or ".join(map(repr, get_args(Gradient)))
            raise ConfigError(f"{self.name}: a transform's in_graph is {known}, not {in_graph!r}")
        parsed = self._parse(selector)
        if parsed.kind not in transforms.KINDS:
            kinds = ", ".join(f"{kind}:" for kind in transforms.KINDS)
            raise ConfigError(f"{self.name}: cannot replace {str(parsed)!r}, only {kinds} tensors")
        tap = Tap(self._guard, parsed, fn, self._guarded(when), in_graph=in_graph or False)
        self._host.request(self.name, lambda old: replace(old, transforms=(*old.transforms, tap)))

    def want_ops(self, when: When | None = None, *, views: bool = True) -> None:
        """Narrow `on_op` to the steps that `when` accepts, and to ops that are not mere views."""
        self._request(ops_when=self._guarded(when), views=views)

    def want_rewinds(self, wanted: bool) -> None:
        """A plugin with `before_update` that will never skip or rerun saves a copy a step."""
        self._request(rewinds=wanted)

    def want_rollback(self, wanted: bool) -> None:
        """With False, a skip leaves this plugin's state as it is. Checkpoints still hold it."""
        self._request(rollback=wanted)

    def want_inputs(self, wanted: bool) -> None:
        """Whether it needs the batches and model inputs of a step's earlier passes, up to a cap.

        Unless every plugin has said, a step keeps all its batches.
        """
        self._request(inputs=wanted)

    def _request(self, **changes: Any) -> None:
        self._host.request(self.name, lambda old: replace(old, **changes))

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
        return Slots(device, width, self._run.budget)

    def empty(
        self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, purpose: str
    ) -> Tensor:
        """Uninitialised memory that counts against the monitor's cap."""
        return self._run.budget.empty(shape, dtype, device, f"{self.name}: {purpose}")

    def process_group(self, timeout: timedelta | None = None, backend: str | None = None) -> Any:
        """A new group over the data-parallel ranks, which must all ask. None in one process."""
        self._guard.needs_every_rank("asks for a process group")
        return new_group(self.data_group, timeout, backend) if is_distributed() else None
