# Even out the tokens of padded text across ranks, and weight each rank's loss by its valid tokens.
# The loop multiplies its mean loss by monitor.plugin("balance").loss_weight.
plugins:
  balance:
    strategy: cost
    mask: attention_mask
    padded: true        # a sample costs as much as the longest in its batch
    weight_by: tokens
    labels: labels
    label_shift: 1      # a causal model predicts every token but the first
    pad: {input_ids: 0, attention_mask: 0, labels: -100}
    accumulation: 1
    timeout: 600
