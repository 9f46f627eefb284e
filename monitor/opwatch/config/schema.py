"""The JSON Schema of configs, with the options of the installed plugins."""

from __future__ import annotations

from typing import Any

from pydantic import BaseModel, PydanticUserError

from opwatch.config.load import PLUGIN_KEY, NoOptions
from opwatch.config.models import Handling, Settings
from opwatch.errors import ConfigError
from opwatch.hosting.registry import Registry, options_model

Schema = dict[str, Any]


def config_schema() -> Schema:
    registry = Registry()
    definitions: Schema = {}
    schema = _model_schema(Settings, "", definitions)
    handling = Handling.model_json_schema()["properties"]
    names = sorted(registry.installed)
    for name in names:
        try:
            model = options_model(registry.load(name)) or NoOptions
            options = _model_schema(model, f"plugins.{name}.", definitions)
        except (ConfigError, PydanticUserError):  # broken, or with types that JSON cannot describe
            options = {"type": "object"}
        options.setdefault("properties", {}).update(handling, use={"const": name})
        definitions[f"plugins.{name}"] = options

    def instance(name: str) -> Schema:
        return {"$ref": f"#/$defs/plugins.{name}"}

    # Its options are unknown, since nothing is imported for the schema but installed plugins.
    a_class = {"properties": {"use": {"type": "string", "pattern": "^[^:]+:[^:]+$"}, **handling}}
    by_use = {"type": "object", "required": ["use"], "anyOf": [*map(instance, names), a_class]}
    plugins = {
        "description": "The plugins to load, in order, each with its options.",
        "type": ["object", "null"],
        "propertyNames": {"pattern": PLUGIN_KEY},
        "properties": {
            name: {"anyOf": [instance(name), {"type": "null"}, by_use]} for name in names
        },
        "additionalProperties": by_use,
    }
    for section in ("ragged", "device"):  # may be left empty
        schema["properties"][section] = {"anyOf": [schema["properties"][section], {"type": "null"}]}
    schema["properties"]["plugins"] = plugins
    return schema | {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "opwatch config",
        "description": "What opwatch watches in a training run.",
        "$defs": definitions,
    }


def _model_schema(model: type[BaseModel], prefix: str, definitions: Schema) -> Schema:
    """Moves nested models to `definitions`, under `prefix`: plugins may share a model's name."""
    schema = model.model_json_schema(ref_template=f"#/$defs/{prefix}{{model}}")
    nested = schema.pop("$defs", {})
    definitions.update({prefix + name: part for name, part in nested.items()})
    if model.model_config.get("extra") != "allow":
        for part in (schema, *nested.values()):
            if "properties" in part:
                part["additionalProperties"] = False
    return schema
