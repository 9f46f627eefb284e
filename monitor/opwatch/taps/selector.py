"""Selectors: the one way to name tensors, in every plugin. Nothing here imports torch."""

from __future__ import annotations

from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any

from pydantic_core import core_schema

from opwatch.text import did_you_mean

KINDS = ("module", "input", "grad", "param", "param_grad", "buffer", "op", "batch", "loss")
_STRUCTURED = ("module", "input", "grad", "op")
ROOT = "."


@dataclass(frozen=True)
class Selector:
    """A parsed [selector](selectors.md). As the type of a plugin's option, it is read from text."""

    #: The parts of `kind:glob#pick`.
    kind: str
    glob: str = ""
    pick: str | None = None

    @classmethod
    def parse(cls, text: str | Selector) -> Selector:
        """Read one from text."""
        if isinstance(text, Selector):
            return text
        if not isinstance(text, str):
            raise ValueError('a selector is text, like "module:head"; quote it')
        head, marked, pick = (part.strip() for part in text.partition("#"))
        kind, colon, glob = (part.strip() for part in head.partition(":"))
        if kind not in KINDS:
            if not colon:
                raise ValueError(f'{text!r} needs a kind before it, like "module:{text}"')
            raise ValueError(f"{kind!r} is not a kind of selector{did_you_mean(kind, KINDS)}")
        if kind == "loss" and glob:
            raise ValueError("the selector `loss` takes nothing after it")
        if kind != "loss" and not glob:
            raise ValueError(f'{text!r} names nothing; "{kind}:*" is everything')
        if kind == "loss" and marked:
            if pick != "samples":
                raise ValueError("`#` picks only `loss#samples` from the loss")
        elif marked and (not pick or kind not in _STRUCTURED):
            raise ValueError(f"`#` picks from a {', '.join(_STRUCTURED)} value, like #0 or #logits")
        return cls(kind, glob, pick or None)

    def matches(self, path: str) -> bool:
        """Whether the glob covers a path or name. The root's path is "" or "."."""
        return _matches(path or ROOT, self.glob)

    def __str__(self) -> str:
        pick = "" if self.pick is None else f"#{self.pick}"
        return self.kind + pick if self.kind == "loss" else f"{self.kind}:{self.glob}{pick}"

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> core_schema.CoreSchema:
        return core_schema.no_info_plain_validator_function(
            cls.parse,
            json_schema_input_schema=core_schema.str_schema(),
            serialization=core_schema.to_string_ser_schema(when_used="always"),
        )


SAMPLE_LOSSES = Selector("loss", pick="samples")


@lru_cache(maxsize=1 << 17)
def _matches(path: str, glob: str) -> bool:
    return path == glob or fnmatchcase(path, glob)
