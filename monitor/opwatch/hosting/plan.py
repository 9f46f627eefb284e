"""What the plugins have asked for, as one value that is swapped between steps."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

from opwatch.bus.dispatch import Listener
from opwatch.hosting.guard import Guard
from opwatch.hosting.registry import HOOKS
from opwatch.steps.retention import MAX_KEPT_BYTES
from opwatch.taps.selected import Tap
from opwatch.taps.selector import SAMPLE_LOSSES

Function = Callable[..., Any]
When = Callable[[int], bool]


@dataclass(frozen=True)
class Requests:
    """One plugin's standing requests. `Context` explains them."""

    watches: tuple[Tap, ...] = ()
    transforms: tuple[Tap, ...] = ()
    ops_when: When | None = None
    views: bool = True
    rewinds: bool = True
    rollback: bool = True
    inputs: bool | None = None
    sample_losses: bool = False


@dataclass(frozen=True)
class Hosted:
    """One plugin. Each of its `hooks` takes all of that hook's arguments, in their order."""

    guard: Guard
    instance: Any = None
    hooks: Mapping[str, Function] = field(default_factory=dict)
    #: -1 for a hook that is marked `tryfirst`, and 1 for `trylast`.
    order: Mapping[str, int] = field(default_factory=dict)
    requests: Requests = Requests()


@dataclass(frozen=True)
class Plan:
    #: For each hook, the plugins that have it, in the order of the config.
    hooks: Mapping[str, tuple[tuple[Guard, Function], ...]]
    listeners: tuple[Listener, ...]
    watches: tuple[Tap, ...]
    transforms: tuple[Tap, ...]
    #: Some plugin wants the step's model calls and their random state.
    records: bool
    #: Some plugin may skip or rerun a step.
    rewinds: bool
    #: The keys of the plugins whose state a skip takes back.
    rolled_back: frozenset[str]
    #: What a step's earlier passes may keep alive, and whether their batches count towards it.
    kept_bytes: int
    releases_batches: bool
    #: Some plugin wants each sample's loss.
    sample_losses: bool

    @classmethod
    def of(cls, plugins: Iterable[Hosted]) -> Plan:
        enabled = [each for each in plugins if each.guard.failure is None]
        requests = [each.requests for each in enabled]
        deciding = [each.requests for each in enabled if "before_update" in each.hooks]
        keeps = any(each.inputs for each in requests) or any(r.inputs is None for r in deciding)
        hooks = {
            hook: tuple((each.guard, each.hooks[hook]) for each in _having(hook, enabled))
            for hook in HOOKS
        }
        return cls(
            hooks=MappingProxyType(hooks),
            listeners=tuple(map(_listener, _having("on_op", enabled))),
            watches=tuple(tap for each in requests for tap in each.watches),
            transforms=tuple(tap for each in requests for tap in each.transforms),
            records=bool(deciding),
            rewinds=any(each.rewinds for each in deciding),
            rolled_back=frozenset(each.guard.key for each in enabled if each.requests.rollback),
            kept_bytes=MAX_KEPT_BYTES if keeps else 0,
            releases_batches=all(each.inputs is not None for each in requests),
            sample_losses=any(map(_wants_sample_losses, requests)),
        )

    def wanting_ops(self, step: int) -> list[Listener]:
        return [each for each in self.listeners if each.when is None or each.when(step)]


def _wants_sample_losses(requests: Requests) -> bool:
    return requests.sample_losses or any(tap.selector == SAMPLE_LOSSES for tap in requests.watches)


def _having(hook: str, plugins: list[Hosted]) -> list[Hosted]:
    return sorted((each for each in plugins if hook in each.hooks), key=lambda p: p.order[hook])


def _listener(plugin: Hosted) -> Listener:
    hooks, requests = plugin.hooks, plugin.requests
    return Listener(
        hooks["on_op"], hooks.get("before_write"), requests.views, requests.ops_when, plugin.guard
    )
