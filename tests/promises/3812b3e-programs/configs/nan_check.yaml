# Stop at the first NaN or infinity that does damage, and name the op that made it.
#   opwatch run -c configs/nan_check.yaml examples/finetune_gpt2.py
plugins:
  nan_check:
    mode: every_op
    action: raise  # or warn, to log the finding and go on
