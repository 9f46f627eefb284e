import runpy
from types import SimpleNamespace

import pytest

from support import ROOT


@pytest.fixture(scope="session")
def generator():
    return SimpleNamespace(**runpy.run_path(str(ROOT / "scripts/generate_docs.py")))
