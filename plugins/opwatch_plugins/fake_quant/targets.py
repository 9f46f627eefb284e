"""Which rule takes which tensor."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from torch import Tensor

from opwatch.plugin import Context, Selected
from opwatch_plugins.fake_quant.config import FakeQuantConfig
from opwatch_plugins.fake_quant.rule import Rule
from opwatch_plugins.fake_quant.scheme import QuantizerError


class Target(NamedTuple):
    """A tensor's name, with its rule."""

    name: str
    rule: Rule
    number: int  # the rule's index
    plugin: str

    def error(self, problem: object, action: str = "quantize") -> QuantizerError:
        place = f"plugins.{self.plugin}.rules.{self.number} ({self.rule.select})"
        return QuantizerError(f"{place} cannot {action} {self.name}: {problem}")

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except QuantizerError as error:
            raise self.error(error) from None


class Targets:
    def __init__(self, config: FakeQuantConfig, context: Context) -> None:
        self._config, self._context = config, context
        #: Those that a forward pass has met, also under a rule that skips them.
        self.met: dict[str, Target] = {}

    def take(self, number: int, selected: Selected) -> Target | None:
        """The target, if the rule `number` is the one to quantize what it has selected."""
        # A tensor's name must not depend on the selector, or on what else its module returned.
        name = selected.name.partition("#")[0]
        name = name if selected.key in ("", "0") else f"{name}#{selected.key}"
        if (target := self.met.get(name)) is None:
            target = self.met[name] = self._target(name, number)
        if target.number != number or target.rule.skip:
            return None
        # Token ids and masks are among a module's inputs, and a dry run has only shapes.
        x = selected.value
        return target if x.is_floating_point() and not x.is_meta else None

    def find(self, name: str, *aliases: str) -> Target | None:
        """The target of this name, whether or not a forward pass has met it."""
        if (target := self.met.get(name)) is None:
            matches = map(self._config.first_match, (name, *aliases))
            if not (numbers := [number for number in matches if number is not None]):
                return None
            target = self._target(name, min(numbers))
        return None if target.rule.skip else target

    def picked_from(self, name: str) -> list[Target]:
        """What rules pick from a module's other arguments or results, like `input:attn#query`."""
        kind, _, path = name.partition(":")
        picks = {each.select.pick for each in self._config.rules if each.select.kind == kind}
        names = (f"{kind}:{path}#{pick}" for pick in sorted(filter(None, picks - {"0"})))
        return list(filter(None, map(self.find, names)))

    def weights(self) -> list[tuple[Target, Tensor]]:
        """Each selected parameter once. A tied one is selected by any of its paths."""
        paths = defaultdict(list)
        for prefix, module in self._context.named_modules():
            for path, weight in module.named_parameters(prefix, False, remove_duplicate=False):
                paths[id(weight)].append(f"param:{path}")
        return [
            (target, weight)
            for path, weight in self._context.named_parameters().items()
            if weight.is_floating_point()
            and (target := self.find(f"param:{path}", *paths[id(weight)]))
        ]

    def _target(self, name: str, number: int) -> Target:
        return Target(name, self._config.rules[number], number, self._context.name)
