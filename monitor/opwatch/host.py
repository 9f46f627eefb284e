"""One monitor's plugins, and the calls to them."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import Any

import pluggy

from opwatch import hookspec
from opwatch.structure import tensors_in


class Host:
    def __init__(self) -> None:
        self.plugins: dict[str, Any] = {}
        self._manager = pluggy.PluginManager("opwatch")
        self._manager.add_hookspecs(hookspec)
        self.hook = self._manager.hook
        self._functions: dict[str, dict[str, Callable[..., Any]]] = {}

    def register(self, plugins: Mapping[str, Any]) -> None:
        self.plugins.update(plugins)
        for key, plugin in reversed(self.plugins.items()):  # pluggy calls the last one first
            self._manager.register(plugin, key)
        self._manager.check_pending()

    def functions(self, hook: str) -> dict[str, Callable[..., Any]]:
        """Each plugin's implementation of `hook`, by key, to call with keywords."""
        if hook not in self._functions:
            found = reversed(getattr(self.hook, hook).get_hookimpls())
            self._functions[hook] = {each.plugin_name: _by_keyword(each) for each in found}
        return self._functions[hook]

    def op_functions(self, hook: str) -> dict[str, Callable[[Any], None]]:
        """The same for the hooks that fire for every op, without a layer in between."""
        found = reversed(getattr(self.hook, hook).get_hookimpls())
        return {
            each.plugin_name: each.function if each.argnames else _without_argument(each.function)
            for each in found
        }

    def state(self) -> dict[str, Any]:
        """A copy of the state of each plugin that has any."""
        states = {key: function() for key, function in self.functions("state_dict").items()}
        return {key: _copy(state) for key, state in states.items() if state is not None}

    def load_state(self, states: Mapping[str, Any]) -> None:
        for key, function in self.functions("load_state_dict").items():
            if key in states:
                function(state=_copy(states[key]))


def _by_keyword(implementation: pluggy.HookImpl) -> Callable[..., Any]:
    function, names = implementation.function, implementation.argnames
    return lambda **given: function(*(given[name] for name in names))


def _without_argument(function: Callable[[], Any]) -> Callable[[Any], None]:
    return lambda op: function()


def _copy(state: Any) -> Any:
    clones = {id(tensor): tensor.detach().clone() for _, tensor in tensors_in(state)}
    return copy.deepcopy(state, clones)  # a tensor's own deep copy is ten times slower
