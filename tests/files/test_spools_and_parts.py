import math
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from opwatch import OpwatchError
from opwatch.files import parquet_parts
from opwatch.files.parquet_parts import ParquetParts
from opwatch.files.spool import Quota, Spool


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


def test_a_flush_waits_for_the_jobs_but_not_after_an_error_or_the_end():
    done = []
    spool = Spool(lambda: done.append("flush"), 1000, max_bytes=10)
    spool.put(lambda: time.sleep(0.05) or done.append("job"), 1)
    spool.flush()
    assert done == ["job", "flush"]
    spool.put(lambda: time.sleep(0.05) or 1 / 0, 1)
    spool.flush()
    assert isinstance(spool.error, ZeroDivisionError)
    closed = Spool(lambda: done.append("late"), 1000, max_bytes=10)
    closed.close()
    closed.flush()
    assert done == ["job", "flush"]


def test_a_spool_without_a_thread_leaves_nobody_waiting():
    spool = Spool(lambda: None, 60, max_bytes=10)
    spool.put(sys.exit, 1)
    spool.close()
    assert isinstance(spool.error, SystemExit)
    with pytest.raises(OpwatchError, match="the spool is closed"):
        spool.put(lambda: None, 1)


def test_a_spool_may_flush_only_on_request(tmp_path):
    parts = ParquetParts(str(tmp_path), "rows")
    spool = Spool(parts.flush, math.inf, max_bytes=10)
    spool.put(lambda: parts.add(pa.table({"step": [0]})), 1)
    time.sleep(0.05)  # for the thread to start waiting
    spool.flush()
    assert pq.read_table(tmp_path).to_pydict() == {"step": [0]}
    spool.close()
    assert spool.error is None


def test_an_error_frees_whoever_waits():
    done = []
    spool = Spool(lambda: None, 60, max_bytes=1)
    spool.put(lambda: time.sleep(0.05) or 1 / 0, 1)
    spool.put(lambda: done.append(1), 1)
    spool.close()
    assert isinstance(spool.error, ZeroDivisionError)
    assert not done


@pytest.mark.parametrize("groups", [1, 2, 64])
def test_columns_come_go_and_change_type_in_a_folder_that_stays_one_table(groups, monkeypatch):
    monkeypatch.setattr(parquet_parts, "SMALL_GROUPS", groups)
    quota = Quota(10**6)
    parts = ParquetParts(Path("out"), "x", quota)
    for columns in ({"a": [[]]}, {"a": [[0.5]], "b": [2]}, {"b": ["text"]}, {"b": [3]}):
        parts.add(pa.table(columns))
        parts.flush()
    expected = [([], None, None), ([0.5], 2, None), (None, None, "text"), (None, 3, None)]
    assert pytest.importorskip("duckdb").sql("FROM 'out/*.parquet'").fetchall() == expected
    assert list(pd.read_parquet("out")) == ["a", "b", "b#2"]
    sizes = [path.stat().st_size for path in Path("out").iterdir()]
    assert (len(sizes), sum(sizes)) == (-(-4 // groups), 10**6 - quota.left)


def test_a_small_file_grows_without_moving_its_rows():
    parts, path = ParquetParts(Path("out"), "x"), Path("out/x-000000.parquet")
    footers, written = [], []
    for _ in range(5):
        for _ in range(3):
            values = np.random.rand(500).tolist()
            written.append({"id": str(len(written)), "v": values})
            parts.add(pa.Table.from_pylist(written[-1:]))
        parts.flush()
        footers.append(pq.read_metadata(path))
    for footer in footers:  # of a reader that opened the file just before it was replaced
        found = pq.ParquetFile(path, metadata=footer).read().to_pylist()
        assert found == written[: footer.num_rows]
    assert found == written


def test_a_widened_float_takes_no_more_room_than_before():
    parts, values = ParquetParts(Path("out"), "x"), np.random.rand(10, 10_000).astype(np.float32)
    parts.add(pa.table({"v": [values.tolist()]}))
    parts.flush()
    assert Path("out/x-000000.parquet").stat().st_size < values.nbytes


def test_the_rows_that_fit_a_quota_are_written():
    parts, values = ParquetParts(Path("out"), "x", Quota(20_000)), np.random.rand(10_000)
    with pytest.raises(Quota.Spent):
        parts.add(pa.table({"a": values}))
    (path,) = Path("out").iterdir()
    assert 10_000 < path.stat().st_size <= 20_000
    kept = pq.read_table(path)["a"].to_numpy()
    assert np.array_equal(kept, values[: len(kept)])
