# Cheap enough for every run: a bad step is run again to explain it, and then skipped.
#   opwatch run -c configs/always_on.yaml examples/compiled_gpt2.py
sample_id: id
plugins:
  nan_check:
    mode: replay
    action: skip  # or raise, to stop before the update
