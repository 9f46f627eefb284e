run_dir: run
sample_id: id
plugins:
  balance: {}
  nan_check: {mode: replay, action: skip}
  fake_quant: {rules: [{select: "param:*.weight"}], every_steps: 1, export: true}
  dump: {fields: {score: "module:2"}, params: ["2.*"]}
  tensor_stats: {format: parquet}
  dead_units: {select: ["module:1"]}
