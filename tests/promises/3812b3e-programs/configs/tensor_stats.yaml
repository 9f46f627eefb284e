# How every layer drifts, with early warnings. It fits any model.
plugins:
  tensor_stats:
    select: ["module:*", "param:*", "param_grad:*"]
    every_steps: 10
    histogram: true
