"""Installs plugin packages for a test, as pip would lay them out."""

import sys
import textwrap
from pathlib import Path

import pytest

#: For `pip install` of a local package, with the setuptools that PyTorch brings.
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation", "--disable-pip-version-check"]
PROBE = '''
import enum
from typing import Any, Literal

import pydantic

import opwatch


class Format(enum.Enum):
    TEXT = "text"
    PARQUET = "parquet"


class Rule(pydantic.BaseModel):
    match: str
    bits: int = pydantic.Field(8, ge=2, le=16)


class Probe:
    """Has one option of each kind."""

    class Config(pydantic.BaseModel):
        mode: Literal["off", "every_op", "replay"] = pydantic.Field(
            "every_op", description="When to look."
        )
        ranks: Literal["all"] | list[int] = "all"
        format: Format = Format.TEXT
        interval: int = 100
        rate: float = 0.9
        strict: bool = False
        label: str = ""
        params: list[str] = []
        rules: list[Rule] = []
        fields: dict[str, str | Rule] = {}
        anything: Any = None
        by_id: bool = False

        @pydantic.model_validator(mode="after")
        def _has_ids(self, info):
            if self.by_id and info.context["run"].sample_id is None:
                raise ValueError("by_id needs sample_id")
            return self

    def __init__(self, config, context):
        self.config, self.context = config, context

    @opwatch.hookimpl
    def on_batch(self, batch):
        self.context.log.info("batch_seen", size=batch.size)


class Bare:
    def __init__(self, config, context):
        pass
'''


def install(site, package, source, **classes):
    """`classes` maps entry-point names to the names of classes in `source`."""
    info = site / f"{package}-1.2.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.2\n")
    entries = "".join(f"{name} = {package}:{cls}\n" for name, cls in classes.items())
    (info / "entry_points.txt").write_text(f"[opwatch]\n{entries}")
    (site / f"{package}.py").write_text(textwrap.dedent(source))
    sys.modules.pop(package, None)


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A folder on the path, with the plugins `probe` and `bare` installed in it."""
    folder = tmp_path / "site"
    install(folder, "probe_package", PROBE, probe="Probe", bare="Bare")
    monkeypatch.syspath_prepend(folder)
    return folder


@pytest.fixture
def own_imports(tmp_path, monkeypatch):
    """Undoes what `opwatch run` takes over, and the imports from the test's folder."""
    monkeypatch.setattr(sys, "argv", ["launcher"])
    monkeypatch.setattr(sys, "path", ["launcher", *filter(None, sys.path)])
    for name in ("__main__", "__mp_main__"):
        monkeypatch.setitem(sys.modules, name, sys.modules["__main__"])
    before = set(sys.modules)
    yield
    for name in sys.modules.keys() - before:
        if Path(vars(sys.modules[name]).get("__file__") or "/").is_relative_to(tmp_path):
            del sys.modules[name]
