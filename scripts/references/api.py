"""The body of docs/api.md: the names that docs/api.toml promises, described by the source."""

from __future__ import annotations

import inspect
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any

from opwatch import _torch
from references import ROOT
from references.source import descriptions, members, one_line, signature, spelled

# Users get these classes from opwatch without importing them, so the page gives no path.
UNEXPORTED = {"Bundle", "Rerun", "Run", "Schema"}
# PyTorch's built-in functions tell no signature, and have no docstring of ours. So each comes
# with the module that describes it, and its arguments.
PYTORCHS_OWN = {
    "dispatch_modes": (_torch.dispatch, "()"),
    "raw_stream": (_torch.tensors, "(index, /)"),
}


@dataclass(frozen=True)
class Promise:
    """One key of docs/api.toml."""

    module: str
    name: str
    constructed: bool
    rows: list[list[str]]

    @property
    def value(self) -> Any:
        return resolve_name(f"{self.module}:{self.name}")

    @property
    def members(self) -> set[str]:
        return {name for row in self.rows for name in row}


def sections() -> dict[str, list[Promise]]:
    listed = tomllib.loads((ROOT / "docs/api.toml").read_text(encoding="utf-8"))
    return {title: [_promise(*entry) for entry in each.items()] for title, each in listed.items()}


def promises() -> list[Promise]:
    return [promise for section in sections().values() for promise in section]


def body() -> str:
    return "\n\n".join(block for each in sections().items() for block in _section(*each))


def _promise(key: str, rows: list[str]) -> Promise:
    module, name = key.removesuffix("()").split(":")
    return Promise(module, name, key.endswith("()"), [row.split() for row in rows])


def _section(title: str, listed: list[Promise]) -> Iterator[str]:
    yield f"## {title}"
    if plain := [f"- `{_spelling(each)}`: {_summary(each)}" for each in listed if not each.rows]:
        yield "\n".join(plain)
    for promise in (each for each in listed if each.rows):
        if inspect.ismodule(promise.value):
            yield one_line(promise.value.__doc__)
        else:
            path = "" if promise.name in UNEXPORTED else f"`{_spelling(promise)}`: "
            yield from (f"### {promise.name}", path + _summary(promise))
        yield "\n".join(_rows(promise))


def _spelling(promise: Promise) -> str:
    path = f"{promise.module}.{promise.name}"
    if promise.name in PYTORCHS_OWN:
        return path + PYTORCHS_OWN[promise.name][1]
    is_called = promise.constructed or not inspect.isclass(promise.value)
    return f"{path}{signature(promise.value)}" if is_called else path


def _summary(promise: Promise) -> str:
    own = PYTORCHS_OWN.get(promise.name)
    home = own[0] if own else inspect.getmodule(promise.value)
    return _described(home, promise.name)


def _rows(promise: Promise) -> Iterator[str]:
    owner = promise.value
    if missing := promise.members - {*members(owner), *vars(owner)}:
        raise LookupError(f"docs/api.toml promises {sorted(missing)}, which {promise.name} lacks")
    for row in promise.rows:
        names = ", ".join(f"`{spelled(owner, name)}`" for name in row)
        yield f"- {names}: {_described(owner, row[0])}"


def _described(owner: Any, name: str) -> str:
    if not (text := descriptions(owner).get(name)):
        raise LookupError(f"{owner.__name__}.{name} needs a docstring, or a `#:` comment above it")
    return text
