plugins:
  dead_units:
    select: ["module:*relu*"]
    window: 100
    on_error: disable
