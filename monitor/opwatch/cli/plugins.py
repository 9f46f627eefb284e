"""`opwatch plugins`."""

from __future__ import annotations

import inspect
import json
from collections.abc import Iterator
from typing import TYPE_CHECKING

from opwatch.errors import ConfigError
from opwatch.text import printable

if TYPE_CHECKING:
    from pydantic import BaseModel
    from pydantic.fields import FieldInfo


def plugins() -> None:
    """List the installed plugins, with their packages and options."""
    from opwatch.hosting.registry import Registry

    registry = Registry()
    blocks = []
    for name, claims in sorted(registry.installed.items()):
        packages = ", ".join(f"{claim.package} {claim.version}" for claim in claims)
        try:
            lines = list(_describe(registry.load(name)))
        except ConfigError as error:
            lines = f"broken: {error}".splitlines()
        blocks.append("\n  ".join([f"{name} ({packages})", *lines]))
    print(printable("\n\n".join(blocks) or "No plugins are installed."))


def _describe(plugin_class: type) -> Iterator[str]:
    from opwatch.hosting.registry import options_model

    if plugin_class.__doc__:
        yield " ".join(inspect.cleandoc(plugin_class.__doc__).split("\n\n")[0].split())
    model = options_model(plugin_class)
    if model is None or not model.model_fields:
        yield "(no options)"
        return
    yield from _options([model])


def _options(models: list[type[BaseModel]]) -> Iterator[str]:
    """Those of the last of `models`, each of which is nested in the one before."""
    from opwatch.config.expected import Expected

    for name, field in models[-1].model_fields.items():
        note = _note(field)
        option = f"{'  ' * (len(models) - 1)}{field.alias or name}: {_default(field)}"
        yield f"{option:<28}  # {note}" if note else option
        expected = Expected(field.annotation)
        inner = expected.model or expected.child(0).model or expected.child("").model
        if inner is not None and inner not in models:
            yield from _options([*models, inner])


def _default(field: FieldInfo) -> str:
    from pydantic import ByteSize

    from opwatch.encoding import plain

    if field.is_required():
        return "(required)"
    if field.default_factory_takes_validated_data:
        return "(follows the other options)"
    try:
        default = field.get_default(call_default_factory=True)
    except Exception as error:  # it may need the machine that trains
        return f"(its default fails with {type(error).__name__}: {error})"
    is_size = isinstance(default, ByteSize)
    return json.dumps(int(default) if is_size else plain(default), ensure_ascii=False)


def _note(field: FieldInfo) -> str:
    from opwatch.config.expected import Expected

    choices = " | ".join(Expected(field.annotation).choices)
    return ". ".join(filter(None, [choices, " ".join((field.description or "").split())]))
