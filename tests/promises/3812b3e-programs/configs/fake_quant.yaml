# Train with 8-bit weights and activations, and log what each tensor loses.
# These selectors match in any model. Narrow them to the layers that you will deploy quantized.
plugins:
  fake_quant:
    start_step: 0
    every_steps: 100 # between quant_stats events
    apply: true # false measures without changing training
    rules: # the first rule that matches a tensor wins
      - {select: "param:*weight", bits: 8, axis: 0}
      - {select: "input:*#0", bits: 8, observer: moving_average_abs_max}
