"""One monitor's plugins, and the calls to them."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

import pluggy

from opwatch import hookspec
from opwatch.batches.batch import Batch
from opwatch.errors import PluginError
from opwatch.hosting.guard import Guard
from opwatch.hosting.guarded_batches import GuardedBatches
from opwatch.hosting.plan import Function, Hosted, Plan, Requests
from opwatch.hosting.registry import HOOKS
from opwatch.taps.selected import Tap
from opwatch.tensors.tree import tensors_in


class Host:
    """pluggy finds and checks the hooks. The calls are ours, so that each has its guard.

    Whatever changes a plugin, its requests or its failure only marks the plan as outdated.
    `plan` itself changes in `replan`, which the runtime calls between steps.
    """

    def __init__(self) -> None:
        self.plan = Plan.of(())
        #: The guard of each plugin that the next plan is made from, by its key.
        self.guards: dict[str, Guard] = {}
        self._hosted: dict[Guard, Hosted] = {}  # also those that wait to be swapped in
        self._outdated = self.any_failed = False
        self._closed: set[Guard] = set()

    def add(self, guard: Guard, make: Callable[[], Any]) -> None:
        """`make` builds the plugin, which may make its requests meanwhile.

        A guest stays aside until `swap` brings it in.
        """
        if not guard.guest:
            self.guards[guard.key] = guard
        self._put(Hosted(guard))
        instance = guard.call("__init__", make)
        if guard.failure is None:
            found = _implementations(instance, guard.key)
            hooks = {hook: _taking_all(hook, each) for hook, each in found.items()}
            order = {hook: each.trylast - each.tryfirst for hook, each in found.items()}
            self._put(replace(self._hosted[guard], instance=instance, hooks=hooks, order=order))

    def request(self, guard: Guard, change: Callable[[Requests], Requests]) -> None:
        if (plugin := self._hosted.get(guard)) is not None:
            self._put(replace(plugin, requests=change(plugin.requests)))

    def start_aside(self, guard: Guard) -> None:
        """Start a guest, with the state of the plugin of its class that it is to replace."""
        new, old = self._hosted[guard], self._plugins.get(guard.key)
        if old and type(old.instance) is type(new.instance) and "load_state_dict" in new.hooks:
            for state in self.state([guard.key]).values():
                guard.call("load_state_dict", new.hooks["load_state_dict"], state)
        if "on_start" in new.hooks:
            guard.wrap("on_start", new.hooks["on_start"])()

    def swap(self, key: str, guard: Guard | None) -> None:
        """Between steps: put a guest, or nothing, in the place of the plugin with that key."""
        if key in self.guards:
            self.retire(self.guards[key])
        if guard is None:
            self.guards.pop(key, None)
        else:
            self.guards[key] = guard
        self._outdated = True

    def retire(self, guard: Guard) -> None:
        guard.optional = guard.guest = True  # The job goes on, however its `on_close` ends.
        self._close(self._hosted[guard], None)
        self._closed.discard(guard)
        del self._hosted[guard]

    def only_observes(self, guard: Guard) -> bool:
        """A plugin with a say in the batches or the update must declare that it does."""
        plugin = self._hosted[guard]
        has_say = "before_update" in plugin.hooks or "wrap_batches" in plugin.hooks
        return not (guard.intervenes or getattr(plugin.instance, "changes_training", has_say))

    def watches_of(self, guard: Guard) -> tuple[Tap, ...]:
        return self._hosted[guard].requests.watches

    @property
    def _plugins(self) -> dict[str, Hosted]:
        return {key: self._hosted[guard] for key, guard in self.guards.items()}

    def intercept(self, wrap: Callable[[str, Function], Function]) -> None:
        """Replace each implementation with `wrap(hook, implementation)`."""
        for plugin in list(self._plugins.values()):
            hooks = {hook: wrap(hook, each) for hook, each in plugin.hooks.items()}
            self._put(replace(plugin, hooks=hooks))

    def note_failure(self) -> None:
        self._outdated = self.any_failed = True

    def disable_all(self, error: Exception) -> None:
        for plugin in list(self._plugins.values()):
            plugin.guard.failed("on_start", error)

    def replan(self) -> Plan:
        if self._outdated:
            self._outdated = False
            self.plan = Plan.of(list(self._plugins.values()))
        return self.plan

    @property
    def instances(self) -> dict[str, Any]:
        """By key, each plugin that could be made, disabled or not."""
        return {key: p.instance for key, p in self._plugins.items() if p.instance is not None}

    @property
    def failures(self) -> dict[str, PluginError]:
        return {key: guard.failure for key, guard in self.guards.items() if guard.failure}

    def having(self, hook: str) -> list[tuple[Guard, Function]]:
        """The enabled plugins that have `hook`. The caller must guard each function."""
        return [each for each in self.plan.hooks[hook] if each[0].failure is None]

    def call(self, hook: str, *arguments: Any) -> None:
        for guard, function in self.plan.hooks[hook]:
            if guard.failure is None:
                guard.call(hook, function, *arguments)

    def wrap_batches(
        self, batches: Iterator[Batch], training: bool | None
    ) -> list[Iterator[Batch]]:
        """The iterators that plugins put around `batches`, the innermost first."""
        chain = [batches]
        for guard, function in self.having("wrap_batches"):
            if (wrapped := GuardedBatches(guard, chain[-1]).start(function, training)) is not None:
                chain.append(wrapped)
        return chain[1:]

    def close(self, key: str, error: BaseException | None) -> None:
        """Call a plugin's `on_close` once. A disabled one is told its own failure."""
        self._close(self._plugins[key], error)

    def _close(self, plugin: Hosted, error: BaseException | None) -> None:
        if plugin.guard not in self._closed and "on_close" in plugin.hooks:
            self._closed.add(plugin.guard)
            plugin.guard.call("on_close", plugin.hooks["on_close"], plugin.guard.failure or error)

    def close_disabled(self) -> None:
        """For a step's end, when none of their code is running on any thread."""
        for key in self.failures:
            self.close(key, None)

    def state(self, keys: Collection[str] | None = None) -> dict[str, Any]:
        """A copy of the state of each plugin that has any, or of those with these keys."""
        states = {
            guard.key: guard.call("state_dict", _copy_result, function)
            for guard, function in self.having("state_dict")
            if keys is None or guard.key in keys
        }
        return {key: state for key, state in states.items() if state is not None}

    def state_to_roll_back(self) -> dict[str, Any]:
        return self.state(self.plan.rolled_back)

    def load_state(self, states: Mapping[str, Any]) -> None:
        for guard, function in self.having("load_state_dict"):
            if guard.key in states:
                guard.call("load_state_dict", function, _copy(states[guard.key]))

    def _put(self, plugin: Hosted) -> None:
        self._hosted[plugin.guard] = plugin
        self._outdated = True


def _implementations(instance: Any, key: str) -> dict[str, pluggy.HookImpl]:
    manager = pluggy.PluginManager("opwatch")
    manager.add_hookspecs(hookspec)
    manager.register(instance, key)
    manager.check_pending()
    return {hook: each for hook in HOOKS for each in getattr(manager.hook, hook).get_hookimpls()}


def _taking_all(hook: str, implementation: pluggy.HookImpl) -> Function:
    """Usually the plugin's function itself, since a call in between would cost every op."""
    function, names = implementation.function, list(implementation.argnames)
    if names == HOOKS[hook]:
        return function
    positions = [HOOKS[hook].index(name) for name in names]
    return lambda *args: function(*[args[at] for at in positions])


def _copy_result(state_dict: Function) -> Any:
    return _copy(state_dict())


def _copy(state: Any) -> Any:
    clones = {id(tensor): tensor.detach().clone() for _, tensor in tensors_in(state)}
    return copy.deepcopy(state, clones)  # a tensor's own deep copy is ten times slower
