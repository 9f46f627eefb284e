import threading
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from opwatch.storage import ParquetParts, Quota, Spool


def test_a_spool_flushes_by_itself_and_keeps_order():
    done, flushed = [], threading.Event()
    spool = Spool(flushed.set, 0.01, max_bytes=10)
    for number in range(100):
        spool.put(lambda number=number: done.append(number), size=4)
    assert flushed.wait(30)
    spool.close()
    assert done == list(range(100))


@pytest.mark.parametrize(("seconds", "size"), [(60, 11), (0.001, 0)], ids=["bytes", "age"])
def test_a_full_spool_refuses_or_waits(seconds, size):
    gate, done = threading.Event(), []
    spool = Spool(lambda: None, seconds, max_bytes=10)
    assert spool.put(gate.wait, size, wait=False)
    time.sleep(0.01)
    assert not spool.put(lambda: done.append("refused"), 0, wait=False)
    threading.Timer(0.05, gate.set).start()
    assert spool.put(lambda: done.append("waited"), 0)
    assert gate.is_set()
    spool.close()
    assert done == ["waited"]


def test_an_error_frees_whoever_waits():
    done = []
    spool = Spool(lambda: None, 60, max_bytes=1)
    spool.put(lambda: time.sleep(0.05) or 1 / 0, 1)
    spool.put(lambda: done.append(1), 1)
    spool.close()
    assert isinstance(spool.error, ZeroDivisionError)
    assert not done


def test_columns_come_go_and_change_type():
    parts = ParquetParts(Path("out"), "x")
    for columns in ({"a": [[]]}, {"a": [[1]], "b": [2]}, None, {"b": [3]}, {"b": ["text"]}, None):
        parts.add(pa.table(columns)) if columns else parts.flush()
    assert [pq.read_table(path).to_pylist() for path in sorted(Path("out").iterdir())] == [
        [{"a": [], "b": None}, {"a": [1], "b": 2}],
        [{"a": None, "b": 3}],
        [{"b": "text"}],
    ]


def test_the_rows_that_fit_a_quota_are_written():
    parts, values = ParquetParts(Path("out"), "x", Quota(20_000)), np.random.rand(10_000)
    with pytest.raises(Quota.Spent):
        parts.add(pa.table({"a": values}))
    (path,) = Path("out").iterdir()
    assert 10_000 < path.stat().st_size <= 20_000
    kept = pq.read_table(path)["a"].to_numpy()
    assert np.array_equal(kept, values[: len(kept)])
