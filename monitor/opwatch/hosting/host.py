"""One monitor's plugins, and the calls to them."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import pluggy

from opwatch import hookspec
from opwatch.hosting.guard import Guard
from opwatch.hosting.guarded_batches import GuardedBatches
from opwatch.hosting.registry import HOOKS
from opwatch.tensors.tree import tensors_in

if TYPE_CHECKING:
    from opwatch.batches.batch import Batch

Function = Callable[..., Any]


class Host:
    """pluggy finds and orders the hooks. The calls are ours, so that each has its guard."""

    def __init__(self) -> None:
        self.plugins: dict[str, Any] = {}
        self.guards: dict[str, Guard] = {}
        #: `hook.on_batch(batch=...)` calls every plugin.
        self.hook = SimpleNamespace(**{name: partial(self._call, name) for name in HOOKS})
        self.hook.on_step_end = self._end_step
        # By hook and key. Each takes all of the hook's arguments, in their order.
        self._bare: dict[str, dict[str, Function]] = {name: {} for name in HOOKS}
        self._guarded: dict[str, dict[str, Function]] = {}
        self._closed: set[str] = set()

    def register(self, plugins: Mapping[str, Any]) -> None:
        self.plugins.update(plugins)
        manager = pluggy.PluginManager("opwatch")
        manager.add_hookspecs(hookspec)
        for key, plugin in reversed(self.plugins.items()):  # pluggy calls the last one first
            manager.register(plugin, key)
        manager.check_pending()
        for hook in HOOKS:
            found = reversed(getattr(manager.hook, hook).get_hookimpls())
            self._bare[hook] = {each.plugin_name: _taking_all(hook, each) for each in found}
        self.refresh()

    def intercept(self, wrap: Callable[[str, Function], Function]) -> None:
        """Replace each implementation with `wrap(hook, implementation)`."""
        for hook, functions in self._bare.items():
            self._bare[hook] = {key: wrap(hook, each) for key, each in functions.items()}
        self.refresh()

    def refresh(self) -> None:
        """Leave out the plugins that have been disabled since the last call."""
        self._guarded = {}

    def bare_functions(self, hook: str) -> dict[str, Function]:
        """Each enabled plugin's implementation of `hook`, by key. The caller must guard it."""
        return {key: each for key, each in self._bare[hook].items() if not self.guards[key].failure}

    def functions(self, hook: str) -> dict[str, Function]:
        """The same with its guard, to call with keywords."""
        cache = self._guarded
        if hook not in cache:
            cache[hook] = {
                key: _guarded(self.guards[key], hook, function)
                for key, function in self.bare_functions(hook).items()
            }
        return cache[hook]

    def close(self, key: str, error: BaseException | None) -> None:
        """Call a plugin's `on_close` once. A disabled one is told its own failure."""
        if key not in self._closed and (on_close := self._bare["on_close"].get(key)):
            self._closed.add(key)
            guard = self.guards[key]
            guard.call("on_close", on_close, guard.failure or error)

    def state(self) -> dict[str, Any]:
        """A copy of the state of each plugin that has any."""
        states = {
            key: self.guards[key].call("state_dict", _copy_result, function)
            for key, function in self.bare_functions("state_dict").items()
        }
        return {key: state for key, state in states.items() if state is not None}

    def load_state(self, states: Mapping[str, Any]) -> None:
        for key, function in self.functions("load_state_dict").items():
            if key in states:
                function(state=_copy(states[key]))

    def _call(self, hook: str, **given: Any) -> None:
        for function in self.functions(hook).values():
            function(**given)

    def _end_step(self, **given: Any) -> None:
        self._call("on_step_end", **given)
        for key, guard in self.guards.items():
            if guard.failure:  # none of its code is running now, on any thread
                self.close(key, None)


def _taking_all(hook: str, implementation: pluggy.HookImpl) -> Function:
    """Usually the plugin's function itself, since a call in between would cost every op."""
    function, names = implementation.function, list(implementation.argnames)
    if names == HOOKS[hook]:
        return function
    positions = [HOOKS[hook].index(name) for name in names]
    return lambda *args: function(*[args[at] for at in positions])


def _guarded(guard: Guard, hook: str, function: Function) -> Function:
    def wrap_batches(batches: Iterator[Batch], training: bool | None) -> Iterator[Batch] | None:
        return None if guard.failure else GuardedBatches(guard, batches).start(function, training)

    if hook == "wrap_batches":
        return wrap_batches
    call, names = guard.wrap(hook, function), HOOKS[hook]
    return lambda **given: call(*[given[name] for name in names])


def _copy_result(state_dict: Function) -> Any:
    return _copy(state_dict())


def _copy(state: Any) -> Any:
    clones = {id(tensor): tensor.detach().clone() for _, tensor in tensors_in(state)}
    return copy.deepcopy(state, clones)  # a tensor's own deep copy is ten times slower
