"""What the wheel holds. scripts/check_packaging.py also installs it, which takes minutes."""

import zipfile

import pytest

from helpers.support import ROOT


def test_the_wheel_holds_both_packages_whole_and_nothing_else(tmp_path):
    builder = pytest.importorskip("hatchling.builders.wheel").WheelBuilder
    (wheel,) = builder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    sources = {
        path.relative_to(ROOT / root).as_posix()
        for root in ("monitor", "plugins")
        for path in (ROOT / root).rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    assert names == sources
    assert {name.partition("/")[0] for name in names} == {"opwatch", "opwatch_plugins"}
    assert names >= {
        "opwatch/py.typed",
        "opwatch/scan/nonfinite.cu",
        "opwatch/analysis/report/page_files/page.html",
        "opwatch_plugins/py.typed",
    }
