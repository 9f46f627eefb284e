"""The ops, modules and phases that the config narrows the check to."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase

from opwatch.plugin import Finding
from opwatch_plugins.nan_check.config import NanCheckConfig


class Scope:
    def __init__(self, config: NanCheckConfig) -> None:
        self._config = config
        self._known: dict[tuple[str, str | None, str], bool] = {}
        self.is_narrowed = bool(
            config.skip_ops
            or config.skip_modules
            or "*" not in config.ops
            or "*" not in config.modules
            or not {"forward", "backward", "optimizer"} <= set(config.phases)
        )

    def includes(self, op: str, module: str | None, phase: str) -> bool:
        if (known := self._known.get((op, module, phase))) is None:
            config, names = self._config, _op_names(op)
            chosen = _matches(names, config.ops) and not _matches(names, config.skip_ops)
            # In an update, the module is known only from the parameter that is ruined.
            placed = phase == "optimizer" or self._includes_module(module)
            known = self._known[op, module, phase] = chosen and placed and phase in config.phases
        return known

    def includes_finding(self, finding: Finding) -> bool:
        if finding.phase == "optimizer":
            return self._includes_module(finding.module)
        return self.includes_phase(finding.phase)

    def _includes_module(self, module: str | None) -> bool:
        config, paths = self._config, _with_ancestors(module)
        return _matches(paths, config.modules) and not _matches(paths, config.skip_modules)

    def includes_phase(self, phase: str) -> bool:
        return phase in self._config.phases

    def unmatched(self, modules: Iterable[str]) -> Iterator[tuple[str, str]]:
        """Each option and glob that has matched nothing so far."""
        ops = [name for op, _, _ in self._known for name in _op_names(op)]
        seen = {*modules, *(module for _, module, _ in self._known)}
        paths = [path for module in seen for path in _with_ancestors(module)]
        for option in ("ops", "skip_ops", "modules", "skip_modules"):
            names = ops if option.endswith("ops") else paths
            globs = getattr(self._config, option) if names else ()
            yield from ((option, glob) for glob in globs if not _matches(names, [glob]))


def _op_names(op: str) -> list[str]:
    return [op, op.removeprefix("aten.")]


def _with_ancestors(module: str | None) -> list[str]:
    parts = module.split(".") if module else []
    return [".", *(".".join(parts[: depth + 1]) for depth in range(len(parts)))]


def _matches(names: list[str], globs: list[str]) -> bool:
    return any(fnmatchcase(name, glob) for glob in globs for name in names)
