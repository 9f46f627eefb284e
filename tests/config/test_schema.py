import jsonschema
import pytest
import yaml

from helpers.packages import install
from helpers.support import ROOT
from opwatch.config.schema import config_schema


@pytest.fixture
def validator(site):
    install(site, "broken_package", "1 / 0", broken="Plugin")
    schema = config_schema()
    jsonschema.Draft202012Validator.check_schema(schema)
    return jsonschema.Draft202012Validator(schema)


def test_the_schema_agrees_with_the_reader(validator, load, refusal):
    for text in [
        "{device: , plugins: , ragged: }",
        "{device: {selected_gpus: '0,1'}, ragged: {a: {offsets: b}}, sample_id: id}",
        "plugins: {probe: , bare: {}, mine: {use: probe, rules: [{match: a}]}}",
        "plugins: {bare: {use: probe, interval: 1}}",
        "plugins: {bare: {on_error: disable}, mine: {use: 'probe_package:Probe', interval: 1}}",
    ]:
        validator.validate(yaml.safe_load(text))
        validator.validate(load(text).resolved())
    for text in [
        "devise: {}",
        "device: {memory_fraction: 2}",
        "plugins: {porbe: }",
        "plugins: {probe: {mode: never}}",
        "plugins: {probe: {rules: [{match: a, bitz: 1}]}}",
        "plugins: {mine: {use: bare, interval: 1}}",
        "plugins: {a/b: {use: bare}}",
        "plugins: {bare: {on_error: ignore}}",
        "plugins: {mine: {use: 'probe_package:Bare', on_error: ignore}}",
    ]:
        assert not validator.is_valid(yaml.safe_load(text)), refusal(text)


def test_the_shipped_configs_fit_the_schema(validator):
    for path in ROOT.glob("configs/*.yaml"):
        validator.validate(yaml.safe_load(path.read_bytes()))
