import json

import pytest

from helpers.commands import cli  # noqa: F401
from helpers.gloo_ranks import run_ranks
from helpers.recorded_runs import DUMP, HOSTILE, STATS, samples, train


@pytest.fixture
def ask(cli):  # noqa: F811
    """The rows of a query, as tuples."""

    def ask(run_dir, sql):
        status, out, err = cli("query", run_dir, sql, "--json")
        assert status == 0, err
        return [tuple(row.values()) for row in json.loads(out)]

    return ask


def _fail_on_rank_one(rank, world, run_dir):
    data = samples(48)
    if rank == 1:
        data[33] |= {"x": data[33]["x"] - 100, "id": f"={HOSTILE}", "text": HOSTILE}
    for index in range(24, 28):
        data[index]["x"] = data[index]["x"].abs() * 3000
    plugins = {
        "nan_check": {},
        "tensor_stats": STATS | {"histogram": True},
        "dump": DUMP | {"params": ["head.*"]},
        "fake_quant": {
            "every_steps": 1,
            "rules": [{"select": "param:head.weight", "bits": 3}, {"select": "param:*weight"}],
        },
        "balance": {},
    }
    train(run_dir, plugins, data[: 48 - 4 * rank], name=HOSTILE, lr=0.01)


@pytest.fixture(scope="session")
def failed_run(tmp_path_factory):
    """Two ranks with every plugin. The loss spikes at step 6, and rank 1 makes a NaN at step 8."""
    folder = tmp_path_factory.mktemp("failed")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        run_ranks(2, _fail_on_rank_one, str(folder / "run"))
    return folder / "run"
