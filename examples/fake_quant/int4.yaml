plugins:
  fake_quant:
    export: true
    rules:
      # GPT-2 stores a matrix as (inputs, outputs), so axis 1 gives each output its own scale.
      - {select: "param:*.c_*.weight", bits: 4, axis: 1}
