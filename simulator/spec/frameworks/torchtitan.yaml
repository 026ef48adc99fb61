# torchtitan: plain PyTorch modules under FSDP2.
name: torchtitan

runtime: torch
fused: []
selective: alternate_matmuls
fp32_shards: true
assumes_dropout: false
fp8_cast_bytes: 8             # torchao finds each tensor's largest value first, in its own pass.
fp8_keeps_weights: false
fp8_weight_bytes: 0
dispatch: per_expert
attention_kernel: portable
ring_speed: 0.62
recompute_stops_early: true
