# MosaicML's LLM Foundry: Composer, with autocast and the first FSDP.
name: foundry
title: LLM Foundry

fused: [loss, norms]
fp32_shards: true
assumes_dropout: false
fp8_keeps_weights: false      # FSDP gathers 16-bit weights for every micro-batch.
fp8_weight_bytes: 0
dispatch: per_expert
attention_kernel: portable
recompute_stops_early: true

# Fitted by benchmarks/fit.py.
matmul_speed: 0.903
attention_speed: 0.535
elementwise_speed: 0.85
