"""The columns of the views, in order. docs/query.md describes them."""

FLOATS = ("min", "max", "mean", "std", "l2")
COUNTS = (
    "num_zero",
    "num_nan",
    "num_inf",
    "fp16_overflow",
    "fp16_flush",
    "fp8_overflow",
    "fp8_flush",
)

WHERE = {"step": "BIGINT", "rank": "INTEGER", "attempt": "INTEGER"}
HEAD = {
    "event": "VARCHAR",
    **WHERE,
    "timestamp": "TIMESTAMP",
    "level": "VARCHAR",
    "plugin": "VARCHAR",
    "message": "VARCHAR",
    "run_id": "VARCHAR",
    "schema_version": "INTEGER",
}
STEP = {"loss": "DOUBLE", "duration_s": "DOUBLE", "skipped": "BOOLEAN", "data_wait_s": "DOUBLE"}
STEP |= {"lr": "DOUBLE", "grad_norm": "DOUBLE"}
STATS = {
    "position": "BIGINT",
    "name": "VARCHAR",
    "kind": "VARCHAR",
    "call": "BIGINT",
    "training": "BOOLEAN",
    "loss_scale": "DOUBLE",
    "dtype": "VARCHAR",
    "shape": "BIGINT[]",
    "numel": "BIGINT",
    **dict.fromkeys(FLOATS, "DOUBLE"),
    **dict.fromkeys(COUNTS, "BIGINT"),
    "fingerprint": "VARCHAR",
    "histogram_start": "INTEGER",
    "histogram": "BIGINT[]",
}
FINDING = {
    **dict.fromkeys(
        ("phase", "op", "kind", "module", "source", "library_source", "forward_op"), "VARCHAR"
    ),
    **dict.fromkeys(("tensor", "dtype"), "VARCHAR"),
    "shape": "BIGINT[]",
    "counts": "STRUCT(nan BIGINT, posinf BIGINT, neginf BIGINT)",
    "indices": "BIGINT[][]",
    "values": "DOUBLE[]",
    "path": "STRUCT(op VARCHAR, phase VARCHAR, module VARCHAR, source VARCHAR)[]",
    "cause": "VARCHAR",
    "damage": "VARCHAR[]",
    "batch": "INTEGER",
    "samples": "VARCHAR[]",
    "contents": "VARCHAR[]",
    "whole_batch": "BOOLEAN",
    "note": "VARCHAR",
    "action": "VARCHAR",
    "occurrences": "BIGINT",
    "bundle": "VARCHAR",
    "named_by": "VARCHAR",
    "dataset_indices": "BIGINT[]",
    "dataset": "VARCHAR",
    "spans": 'STRUCT("row" INT, dataset_index BIGINT, start INT, stop INT, text VARCHAR)[]',
}
PROBLEM = {
    **dict.fromkeys(("kind", "advice"), "VARCHAR"),
    "evidence": "JSON",
    "samples": "VARCHAR[]",
    "named_by": "VARCHAR",
    "parameters": "VARCHAR[]",
    **dict.fromkeys(("module", "source", "action"), "VARCHAR"),
}
QUANT = {
    "name": "VARCHAR",
    "rule": "INTEGER",
    "format": "VARCHAR",
    "bits": "INTEGER",
    **dict.fromkeys(("calls", "elements", "nonfinite"), "BIGINT"),
    **dict.fromkeys(
        ("scale", "scale_min", "snr_db", "clipped_fraction", "flushed_fraction"), "DOUBLE"
    ),
}
BALANCE = {
    "strategy": "VARCHAR",
    "training": "BOOLEAN",
    "position": "INTEGER",
    **dict.fromkeys(("ranks", "borrowed"), "INTEGER[]"),
    **dict.fromkeys(("sizes_before", "sizes_after"), "BIGINT[]"),
    **dict.fromkeys(("costs_before", "costs_after", "weights"), "DOUBLE[]"),
    **dict.fromkeys(("samples_moved", "bytes_moved"), "BIGINT"),
}
SAMPLE = {
    "training": "BOOLEAN",
    "batch": "BIGINT",
    "row": "BIGINT",
    "call": "INTEGER",
    "id": "VARCHAR",
    "content": "VARCHAR",
}
SAMPLE_LOSS = {
    "id": "VARCHAR",
    **dict.fromkeys(("dataset_index", "row"), "BIGINT"),
    "loss": "DOUBLE",
    "count": "BIGINT",
    "batch": "INTEGER",
    **dict.fromkeys(("start", "stop"), "BIGINT"),
}
PARAM = {
    "name": "VARCHAR",
    "dtype": "VARCHAR",
    "shape": "BIGINT[]",
    "start": "BIGINT",
    "values": "DOUBLE[]",
}
