plugins:
  nan_check: {mode: every_op, action: raise}
