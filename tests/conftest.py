import gc
import importlib.util

import pytest
import torch

from helpers.hook_sequences import hooks_fire_as_recorded  # noqa: F401

HAS_GPU = torch.cuda.is_available() and importlib.util.find_spec("cupy") is not None


def pytest_collection_modifyitems(items):
    if not HAS_GPU:
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device and CuPy"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device("cuda", 0) if request.param == "cuda" else torch.device("cpu")


@pytest.fixture(autouse=True, scope="module")
def earlier_objects_frozen():
    """Else each collection, and each monitor's search for models, walks a million imports."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    """A monitor without a `run_dir` writes under the working directory."""
    monkeypatch.chdir(tmp_path)
