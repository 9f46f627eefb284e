# The score and label of one sample in ten, the same ones in every epoch, and a layer's weights.
# It fits examples/click_model.py.
sample_id: id
ragged:
  history: {lengths: history_lengths}
plugins:
  dump:
    mode: hash
    interval: 10
    fields:
      score: "module:."
      label: "batch:clicked"
      history: "batch:history"
    max_bytes: 1GB
  weights:
    use: dump
    params: ["head.*"]
    every_steps: 100
