import json
import random
from pathlib import Path

import pytest
import yaml

from helpers.support import ROOT
from opwatch import ConfigError
from opwatch.config import load_config

FULL = """\
run_dir: runs/exp1  # café
sample_id: id
sample_content: text
ragged: {tokens: {offsets: token_offsets}, words: {lengths: [per_text, per_line]}}
device: {selected_gpus: "0,1", memory_fraction: 0.01}
plugins:
  probe:
    mode: replay
    fields: {score: "module:head", deep: {match: a}}
    params: ["head.*"]
  bare:
  second: {use: probe, interval: 5}
"""


def test_a_full_config(load):
    config = load(FULL)
    assert config.run_dir == Path("runs/exp1")
    assert (config.sample_id, config.sample_content) == ("id", "text")
    assert config.ragged["tokens"].offsets == ("token_offsets",)
    assert config.ragged["words"].lengths == ("per_text", "per_line")
    assert (config.device.selected_gpus, config.device.memory_fraction) == ((0, 1), 0.01)
    assert [(e.key, e.use, e.plugin_class.__name__) for e in config.plugins.values()] == [
        ("probe", "probe", "Probe"),
        ("bare", "bare", "Bare"),
        ("second", "probe", "Probe"),
    ]
    assert config.plugins["bare"].options is None
    assert [config.plugins[key].options.interval for key in ("probe", "second")] == [100, 5]


def test_a_dict_and_the_resolved_form_load_to_the_same(load):
    config = load(FULL)
    assert config.resolved()["plugins"]["probe"]["rate"] == 0.9
    assert load(yaml.safe_load(FULL)) == config
    assert load(json.dumps(config.resolved())) == config
    assert load_config(config) is config


@pytest.mark.parametrize(
    "saved",
    [
        FULL.encode("utf-8-sig"),
        FULL.replace("\n", "\r\n").encode("utf-8-sig"),
        FULL.replace("\n", "\r"),
        FULL.replace("\n", "  \n\n"),
        FULL.replace(": ", ":\t"),
        FULL.rstrip(),
        f"---\n{FULL}...\n",
        f"---\n{FULL}---\n",
    ],
    ids=range(8),
)
def test_however_it_is_saved(load, saved):
    assert load(saved) == load(FULL)


@pytest.mark.parametrize(
    ("option", "typed", "value"),
    [
        ("rate", "1e-4", 1e-4),
        ("rate", "1E+2", 100.0),
        ("rate", ".5", 0.5),
        ("rate", "-.inf", float("-inf")),
        ("interval", "10_000", 10_000),
        ("interval", "1e3", 1000),
        ("interval", "010", 10),
        ("interval", "0x10", 16),
        ("interval", '"7"', 7),
        ("ranks", "ALL", "all"),
        ("ranks", "[0, 1]", [0, 1]),
        ("mode", "Every_Op", "every_op"),
        ("mode", "off", "off"),
        ("mode", "OFF", "off"),
        ("format", "PARQUET", "parquet"),
        ("strict", "yes", True),
        ("strict", "Off", False),
        ("label", "no", "no"),
        ("label", "010", "010"),
        ("label", "1.10", "1.10"),
        ("label", "1:30", "1:30"),
        ("label", "2026-01-02", "2026-01-02"),
        ("label", "module:head#logits", "module:head#logits"),
        ("params", "[0, 0.10, on, op:aten.mm]", ["0", "0.10", "on", "op:aten.mm"]),
        ("fields", "{0: 1, no: b}", {"0": "1", "no": "b"}),
        ("fields", "", {}),
        ("anything", "[1e-4, no, '1', !!str 2, !!float 3, ~]", [1e-4, False, "1", "2", 3, None]),
    ],
)
def test_a_value_is_read_as_its_option_needs(load, option, typed, value):
    options = load(f"plugins:\n  probe:\n    {option}: {typed}\n").resolved()["plugins"]["probe"]
    assert options[option] == value
    assert type(options[option]) is type(value)


@pytest.mark.parametrize(
    ("typed", "ids"),
    [("0,1", (0, 1)), ("1, 0", (1, 0)), ("3", (3,)), ("[2, 0]", (2, 0)), ('""', ()), ("", ())],
)
def test_selected_gpus(load, typed, ids):
    assert load(f"device:\n  selected_gpus: {typed}").device.selected_gpus == ids


@pytest.mark.parametrize("text", ["", "# nothing\n", "{}", "plugins:\ndevice:\nragged:\nrun_dir:"])
def test_empty_sections_mean_the_defaults(load, text):
    assert load(text) == load({})


def test_names_that_look_like_numbers(load, monkeypatch):
    config = load("run_dir: 2024.10\nsample_id: 0\nragged: {1: {offsets: 2}}")
    assert (config.run_dir, config.sample_id) == (Path("2024.10"), "0")
    assert config.ragged["1"].offsets == ("2",)
    monkeypatch.setenv("HOME", "/home/someone")
    assert load("run_dir: ~/runs").run_dir == Path("/home/someone/runs")


def test_aliases_and_merge_keys(load):
    text = """
    plugins:
      probe: &shared {interval: 5, rate: 0.5}
      other: {use: probe, rate: 0.1, <<: [*shared, {interval: 6, label: x}]}
    """
    other = load(text).plugins["other"].options
    assert (other.interval, other.rate, other.label) == (5, 0.1, "x")


def test_overrides(load):
    config = load(
        FULL,
        "plugins.probe.rate=1e-4",
        "plugins.probe.params=[a, b]",
        "plugins.probe.label=*.a=b",
        "plugins.third.use=bare",
        "device.selected_gpus=2,3",
        "sample_content=",
        "run_dir=first",
        "run_dir=007",
    )
    probe = config.plugins["probe"].options
    assert (probe.rate, probe.params, probe.label) == (1e-4, ["a", "b"], "*.a=b")
    assert probe.mode == "replay"
    assert list(config.plugins) == ["probe", "bare", "second", "third"]
    assert (config.device.selected_gpus, config.sample_content) == ((2, 3), None)
    assert config.run_dir == Path("007")


def test_off_removes_a_plugin_and_nothing_else(load):
    config = load(FULL, "plugins.bare=off", "plugins.probe.label=off", "sample_id=off")
    assert list(config.plugins) == ["probe", "second"]
    assert (config.plugins["probe"].options.label, config.sample_id) == ("off", "off")
    assert "loop_check" not in load_config(None, ["plugins.loop_check=off"]).plugins


def test_an_override_changes_one_place_only(load):
    text = "ragged: {inputs.ids: &r {offsets: a}, b: *r}"
    ragged = load(text, "ragged.inputs.ids.offsets=c").ragged
    assert (ragged["inputs.ids"].offsets, ragged["b"].offsets) == (("c",), ("a",))


def test_damaged_files_load_or_raise_config_error(load):
    rng = random.Random(0)
    pieces = [*":-[]{},&*!|>'\"#?%@\t\n\\\0\x1b", "<<: ", "*a", "&a ", "!!int ", "---\n", "1e999"]
    refused = 0
    for _ in range(200):
        text = list(FULL)
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(text))
            text[at : at + rng.randint(0, 4)] = rng.choice(pieces)
        try:
            load("".join(text))
        except ConfigError as error:
            refused += 1
            assert "watch.yaml:" in str(error)
    assert 0 < refused < 200


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.yaml")), ids=lambda path: path.name)
def test_the_shipped_configs_load(path):
    config = load_config(path)
    assert config.plugins
    assert load_config(config.resolved()).resolved() == config.resolved()
