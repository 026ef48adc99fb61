# Megatron-LM with its usual flags. A device's constants are stated for it. To make your own
# framework, write a file with `base:` and the keys that differ.
name: megatron
title: Megatron

runtime: megatron
schedules: [1F1B, Interleaved1F1B]

# Fitted by benchmarks/fit.py.
fp8_speed: 0.915
pipelined_share: 0.815
all_to_all_speed: 0.572
expert_host_us: 4840
