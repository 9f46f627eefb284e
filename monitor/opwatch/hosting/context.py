"""What a plugin is given to work with."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from opwatch import _torch
from opwatch.batches.batch import Batch, Layout
from opwatch.batches.stream import Current
from opwatch.bus.source import find_site, user_line
from opwatch.discovery.models import Models
from opwatch.discovery.optimizers import Optimizers
from opwatch.distributed.agreement import Agreement
from opwatch.distributed.groups import is_distributed, new_prefix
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
    decides_late: bool
    agreement: Agreement
    #: Gives what `Context.accumulation` says.
    accumulation: Callable[[], int | None]


class Context:
    """A plugin's view of the run.

    Call `watch`, `transform` and the `want_` methods in `__init__` or `on_start`. A later call
    takes effect once the step in progress, or else the next one, has ended.
    """

    def __init__(self, guard: Guard, host: Host, run: Resources) -> None:
        #: The plugin's key in the config.
        self.name = guard.key
        #: A [structlog logger](events.md#logging-from-a-plugin).
        self.log = run.events.logger(guard.key)
        self._guard, self._host, self._run = guard, host, run
        self._store_prefix = ""

    # The run

    @property
    def run_dir(self) -> Path:
        """The run folder."""
        return self._run.events.run_dir

    @property
    def plugin_dir(self) -> Path:
        """The folder for this plugin's files, made when it is first asked for."""
        folder = self.run_dir / self.name
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    @property
    def attempt(self) -> int:
        """The number of this launch in the run folder."""
        return self._run.events.attempt

    @property
    def rank(self) -> int:
        """This process's rank."""
        return self._run.events.rank

    @property
    def world_size(self) -> int:
        """The number of ranks."""
        return self._run.events.world_size

    @property
    def data_group(self) -> Any:
        """The data-parallel ranks that the monitor was given. None means all ranks."""
        return self._run.data_group

    @property
    def decides_late(self) -> bool:
        """Whether the config says `decide: late`."""
        return self._run.decides_late

    @property
    def accumulation(self) -> int | None:
        """Under a trainer's callback, which applies `Batch.weight`, the batches in a step."""
        return self._run.accumulation()

    @property
    def layout(self) -> Layout:
        """The config's `Layout` of batches."""
        return self._run.layout

    @property
    def models(self) -> list[nn.Module]:
        """The watched models."""
        return self._run.models.all()

    @property
    def optimizers(self) -> list[Optimizer]:
        """The watched optimizers."""
        return list(map(self._run.optimizers.shown, self._run.optimizers.all()))

    @property
    def engine(self) -> str | None:
        """`FSDP1` or `DeepSpeed`, if parameters and optimizers are shown by shard; else None."""
        return next((engine.name for engine in self._run.models.engines), None)

    @property
    def ddps(self) -> list[nn.Module]:
        """Each DistributedDataParallel around a watched module, called or not."""
        return self._run.models.find_ddps()

    @property
    def ran_compiled(self) -> bool:
        """Whether compiled code has run, which wanting ops would turn into eager code."""
        return self._run.models.ran_compiled or self._run.models.saw_compiled_call

    def module_paths(self) -> list[str]:
        """The path of every watched module, without wrappers. The root's is empty."""
        return self._run.models.paths()

    def named_modules(self) -> list[tuple[str, nn.Module]]:
        """Every watched module once, with its path."""
        models = self._run.models
        return [(models.members[id(module)].path, module) for module in models.modules()]

    def named_parameters(self) -> dict[str, Tensor]:
        """Every watched parameter once, by its path."""
        return self._run.models.shown_parameters()

    def named_buffers(self, written_parameters: bool = False) -> dict[str, Tensor]:
        """The buffers, and with `written_parameters` the frozen parameters that forward writes."""
        return self._run.models.buffers(written_parameters)

    # The moment

    @property
    def step(self) -> int:
        """The index of the step in progress, or else of the next one."""
        return self._run.machine.index

    @property
    def batch(self) -> Batch | None:
        """The current `Batch`, or None."""
        return self._run.current.batch

    @property
    def current_pass(self) -> Pass:
        """The `Pass` in progress."""
        return self._run.machine.current

    @property
    def training(self) -> bool:
        """False during evaluation."""
        return self._run.current.training

    def source(self) -> str | None:
        """In a hook, `file:line` of the loop's call that fired it."""
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        caller = next((each for each in frames if each.f_code is Guard.call.__code__), None)
        return user_line(find_site(caller, None))

    def rerun_to_error(self, tensors: list[Tensor]) -> AbstractContextManager[Rerun]:
        """In `on_exception`, run the pass in progress again, on this rank and without a backward.

        It works like `step.rerun()`. The result's `suspects` stand for `tensors`.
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
        """Log a [`problem`](event_reference.md#problem), with `more` as further fields.

        `step` defaults to the current one. `action` only records what you did: skip or raise
        yourself.
        """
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
        """Make a `Relay`."""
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
        """Call `fn` with each [selected](selectors.md) tensor, in the steps that `when` accepts.

        `when` gets the step's index. With `ragged`, a KeyedJaggedTensor or a list with a tensor for
        each sample comes whole. With `in_graph`, [compiled code stays
        compiled](plugins.md#inside-compiled-code).
        """
        parsed, due = self._parse(selector), self._guarded(when)
        tap = Tap(self._guard, parsed, fn, due, ragged, observes=True, in_graph=in_graph)
        self._host.request(self._guard, lambda old: replace(old, watches=(*old.watches, tap)))

    def transform(
        self,
        selector: Selector | str,
        fn: Callable[[Selected], Tensor],
        when: When | None = None,
        *,
        in_graph: Gradient | None = None,
    ) -> None:
        """Replace the selected tensors with what `fn` returns, before any watcher sees them.

        Gradients flow through `fn`. The other arguments are those of `watch`.
        """
        self._guard.intervene()
        if in_graph not in (None, *get_args(Gradient)):
            known = " or ".join(map(repr, get_args(Gradient)))
            raise ConfigError(f"{self.name}: a transform's in_graph is {known}, not {in_graph!r}")
        parsed = self._parse(selector)
        if parsed.kind not in transforms.KINDS:
            kinds = ", ".join(f"{kind}:" for kind in transforms.KINDS)
            raise ConfigError(f"{self.name}: cannot replace {str(parsed)!r}, only {kinds} tensors")
        tap = Tap(self._guard, parsed, fn, self._guarded(when), in_graph=in_graph or False)
        self._host.request(self._guard, lambda old: replace(old, transforms=(*old.transforms, tap)))

    def want_ops(self, when: When | None = None, *, views: bool = True) -> None:
        """Narrow `on_op` to the steps that `when` accepts. `views=False` leaves out view ops."""
        self._request(ops_when=self._guarded(when), views=views)

    def want_rewinds(self, wanted: bool) -> None:
        """False promises never to skip or rerun a step, which saves copying the buffers."""
        self._request(rewinds=wanted)

    def want_rollback(self, wanted: bool) -> None:
        """With False, a skip leaves this plugin's state as it is. Checkpoints still hold it."""
        self._request(rollback=wanted)

    def want_inputs(self, wanted: bool) -> None:
        """Say whether it needs the [inputs](plugins.md#memory) of a step's earlier passes."""
        self._request(inputs=wanted)

    def want_sample_losses(self) -> None:
        """Have each pass measure what its `sample_losses()` gives."""
        self._request(sample_losses=True)

    def _request(self, **changes: Any) -> None:
        self._host.request(self._guard, lambda old: replace(old, **changes))

    def _guarded(self, when: When | None) -> When | None:
        return None if when is None else self._guard.wrap("when", when)

    def _parse(self, selector: Selector | str) -> Selector:
        try:
            return Selector.parse(selector)
        except ValueError as error:
            raise ConfigError(f"{self.name}: {error}") from None

    # Devices and ranks

    def kernel(self, source: str, name: str) -> Kernel:
        """Make a `Kernel`."""
        return Kernel(source, name)

    def slots(self, device: torch.device, width: int) -> Slots:
        """Make `Slots`, which count against the [memory cap](config.md#devices)."""
        return Slots(device, width, self._run.budget)

    def empty(
        self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, purpose: str
    ) -> Tensor:
        """Allocate a tensor that counts against the cap. It may outlive `inference_mode`."""
        return self._run.budget.empty(shape, dtype, device, f"{self.name}: {purpose}")

    def store(self) -> Any:
        """This plugin's part of the job's key-value store, or None in one process.

        Unlike a collective, it lets ranks leave notes without waiting for each other.
        """
        if not is_distributed():
            return None
        self._store_prefix = self._store_prefix or new_prefix(f"{self.attempt}/{self.name}")
        return _torch.prefixed_store(self._store_prefix)

    def process_group(self, timeout: timedelta | None = None, backend: str | None = None) -> Any:
        """Make a group of the data-parallel ranks, which must all ask. None in one process.

        It has the job's backends and timeout by default.
        """
        self._guard.needs_every_rank("asks for a process group")
        return self._run.agreement.new_group(timeout, backend) if is_distributed() else None
