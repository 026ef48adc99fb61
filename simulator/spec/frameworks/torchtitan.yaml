# torchtitan: plain PyTorch modules under FSDP2.
name: torchtitan

runtime: torch
fused: []
selective: alternate_matmuls
fp32_shards: true
assumes_dropout: false
fp8_keeps_weights: false
fp8_weight_bytes: 0
dispatch: per_expert
attention_kernel: portable
recompute_stops_early: true

# Fitted by benchmarks/fit.py. Most of the runs were on H100s capped at 500 W, which these figures
# cannot tell from slower software: the two at full power took a sixth less than predicted.
matmul_speed: 0.808
attention_speed: 0.796
elementwise_speed: 1.02
fp8_speed: 0.851
fp8_cast_bytes: 6.24          # torchao finds each tensor's largest value first, in its own pass.
ring_speed: 0.668
pipelined_share: 0.477
