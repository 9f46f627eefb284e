import sys

import pytest
import torch

import opwatch
from helpers.packages import PROBE, install
from opwatch.hosting.registry import check_hooks


def test_a_package_that_is_not_named_is_not_imported(site, load):
    install(site, "broken_package", "raise SystemExit(1)", broken="Plugin")
    install(site, "idle_package", PROBE, idle="Bare")
    install(site, "garbled_package", "")
    (site / "garbled_package-1.2.dist-info/entry_points.txt").write_bytes(b"[opwatch]\n\xff junk")
    assert list(load("plugins: {probe: }").plugins) == ["probe"]
    assert "idle_package" not in sys.modules


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("import absent_module", "ModuleNotFoundError: No module named 'absent_module'"),
        ("\n1 / 0", "broken_package.py:2)"),
        ("def broken(:", "SyntaxError"),
        ("raise SystemExit(4)", "SystemExit: 4"),
        ("", "has no attribute 'Plugin'"),
        ("Plugin = 1", "is not a class"),
    ],
)
def test_a_named_package_that_is_broken(site, refusal, source, words):
    install(site, "broken_package", source, broken="Plugin")
    message = refusal("plugins:\n  broken:")
    assert message.startswith("watch.yaml:2: plugins.broken: the plugin 'broken' of broken_package")
    assert words in message


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("pass", "needs `def __init__(self, config, context)`"),
        ("class Config: ...", "must be a subclass of pydantic.BaseModel"),
        ("def __init__(s, a, b): ...\n def on_op(s, op): ...", "mark it with @opwatch.hookimpl"),
    ],
)
def test_the_class_is_checked_when_the_config_loads(site, refusal, body, words):
    install(site, "odd_package", f"class Plugin:\n {body}", odd="Plugin")
    assert words in refusal("plugins: {odd: }")


def test_a_validator_that_crashes(site, refusal):
    install(site, "odd_package", PROBE.replace('["run"]', '["walk"]'), odd="Probe")
    assert "failed with KeyError: 'walk'" in refusal("plugins: {odd: {by_id: true}}")


def test_two_packages_claim_one_name(site, load, refusal):
    install(site, "rival_package", PROBE, probe="Probe")
    message = refusal("plugins: {probe: }")
    assert "probe_package 1.2" in message
    assert "rival_package 1.2" in message
    way_out = message.split("`")[1]
    assert load(f"plugins:\n probe:\n  {way_out}").plugins["probe"].options.interval == 100
    assert list(load("plugins: {bare: }").plugins) == ["bare"]


def test_one_package_on_the_path_twice(site, load, tmp_path, monkeypatch):
    install(tmp_path / "again", "probe_package", PROBE, probe="Probe")
    monkeypatch.syspath_prepend(tmp_path / "again")
    assert list(load("plugins: {probe: }").plugins) == ["probe"]


def test_every_faulty_hook_is_named():
    class Faulty:
        @opwatch.hookimpl
        def on_step_edn(self, step): ...
        @opwatch.hookimpl
        def on_op(self, ops): ...
        @opwatch.hookimpl
        def on_start(self, step): ...
        @opwatch.hookimpl
        def on_close(self, error=None): ...
        @opwatch.hookimpl
        def before_update(step): ...
        def on_batch(self, batch): ...
        def on_stepbegin(self, step): ...

    with pytest.raises(opwatch.ConfigError) as caught:
        check_hooks(Faulty)
    assert str(caught.value).replace("Faulty.", "").splitlines() == [
        "before_update lacks `self`",
        "on_batch would never be called; mark it with @opwatch.hookimpl",
        "on_close would not be given 'error'; make it positional, without a default",
        "on_op takes 'ops', which the hook does not pass; did you mean 'op'?",
        "on_start takes 'step', which the hook does not pass; it passes nothing",
        "on_step_edn is not a hook; did you mean 'on_step_end'?",
        "on_stepbegin would never be called; did you mean 'on_step_begin', with @opwatch.hookimpl?",
    ]


def test_helpers_and_fewer_arguments_are_fine():
    class Sound(torch.nn.Module):  # whose own state_dict is not meant as a hook
        @opwatch.hookimpl
        def on_step_end(self): ...
        @opwatch.hookimpl(specname="on_op")
        def count(self, op): ...
        @staticmethod
        @opwatch.hookimpl
        def on_batch(batch): ...
        def on_gradient(self, selected): ...

    assert check_hooks(Sound) is None


def test_before_write_needs_on_op():
    class Alone:
        @opwatch.hookimpl
        def before_write(self, op): ...

    with pytest.raises(opwatch.ConfigError, match="before_write would never be called without"):
        check_hooks(Alone)
