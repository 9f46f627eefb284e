"""Logs each cause once, leaves out what is ignored, and puts lists of parameters into words."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

from opwatch.plugin import Context
from opwatch_plugins.loop_check.config import Kind

#: In a message, it stands for the parameters that are not ignored.
NAMES = "\0"
_GROUPS_SHOWN = 4
_LAYER_NUMBER = re.compile(r"(?<=\.)\d+(?=\.|$)")


class Reporter:
    def __init__(self, context: Context, ignore: Iterable[str]) -> None:
        self._context = context
        self._ignored = [entry.partition(":")[::2] for entry in ignore]
        self._reported: set[Hashable] = set()

    def wants(self, *kinds: Kind) -> bool:
        return any((kind, "") not in self._ignored for kind in kinds)

    def report(
        self,
        kind: Kind,
        message: str,
        advice: str,
        *,
        cause: Hashable = None,
        meant: bool = False,
        parameters: Sequence[str] = (),
        module: str | None = None,
        **fields: Any,
    ) -> None:
        """What is probably `meant` has the level `info`. A kind and a `cause` are logged once."""
        kept = [name for name in parameters if not self._ignores(kind, name)]
        if (parameters and not kept) or self._ignores(kind, module):
            return
        if (key := (kind, cause, meant)) not in self._reported:
            self._reported.add(key)
            self._context.report_problem(
                kind,
                message.replace(NAMES, in_words(kept) or "the weights"),
                advice,
                level="info" if meant else "warning",
                parameters=kept,
                module=module or common_module(kept),
                **fields,
            )

    def left_out(self, kinds: Sequence[Kind], why: str, traceback: str | None = None) -> None:
        if wanted := [kind for kind in kinds if self.wants(kind)]:
            log = self._context.log
            fields = {"kinds": wanted, "traceback": traceback}
            message = f"does not check for {', '.join(wanted)}: {why}"
            if traceback is None:
                log.info("checks_left_out", message=message, **fields)
            else:
                log.warning("checks_left_out", message=message, **fields)

    def _ignores(self, kind: Kind, path: str | None) -> bool:
        """A glob that matches a module also covers all that is inside it."""
        paths = [] if path is None else [path, *ancestors(path)]
        globs = (glob.strip() for ignored, glob in self._ignored if ignored == kind)
        return any(not glob or any(fnmatchcase(each, glob) for each in paths) for glob in globs)


def owner_of(name: str) -> str:
    return name.rpartition(".")[0]


def ancestors(path: str) -> list[str]:
    """The paths of the modules around it, innermost first and without the root."""
    parts = path.split(".")
    return [".".join(parts[:end]) for end in range(len(parts) - 1, 0, -1)]


def common_module(names: Sequence[str]) -> str | None:
    candidates = ancestors(names[0]) if names else []
    return next((each for each in candidates if all(n.startswith(f"{each}.") for n in names)), None)


def any_layer(path: str) -> str:
    return _LAYER_NUMBER.sub("*", path)


def in_words(names: Sequence[str]) -> str:
    """Like `head (weight, bias), blocks.*.norm.weight`."""
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(any_layer(owner_of(name)), []).append(name)
    parts = []
    for pattern, group in list(groups.items())[:_GROUPS_SHOWN]:
        owners = set(map(owner_of, group))
        module = owners.pop() if len(owners) == 1 else pattern
        leaves = list(dict.fromkeys(name.rpartition(".")[2] for name in group))
        listed = ", ".join(leaves[:_GROUPS_SHOWN] + ["..."] * (len(leaves) > _GROUPS_SHOWN))
        if not module:
            parts.append(listed)
        else:
            parts.append(f"{module}.{listed}" if len(leaves) == 1 else f"{module} ({listed})")
    rest = sum(map(len, list(groups.values())[_GROUPS_SHOWN:]))
    return ", ".join(parts) + (f" and {rest} more" if rest else "")
