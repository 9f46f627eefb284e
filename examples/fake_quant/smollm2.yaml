plugins:
  fake_quant:
    rules:
      - {select: "param:*_proj.weight", bits: 4, group_size: 64, symmetric: false}
