# Findings, and every layer at every step, for `opwatch report` and `opwatch diff`.
run_dir: runs/unstable
sample_id: id
plugins:
  nan_check:
  tensor_stats:
    select: ["module:*", "param_grad:*weight"]
    histogram: true
    fingerprint: true
