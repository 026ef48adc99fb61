# Megatron-Core with Transformer Engine, as NVIDIA tunes it in NeMo and Megatron-Bridge.
name: nemo
title: NeMo
base: megatron

gradient_scratch: false       # The matmul adds into the gradient.
overlaps_weight_gather: true  # --overlap-param-gather
overlaps_across_stages: true
master_remainders: true       # The optimizer's store_param_remainders.
reserve_factor: 0.6           # Fitted: a Nemotron-4 15B run that is priced at 77 GiB ran in 80.
assumes_dropout: false        # Its recipes turn dropout off.
fp8_weight_bytes: 0           # The two FP8 copies take the place of the 16-bit weights.

# Fitted by benchmarks/fit.py.
matmul_speed: 1.06
elementwise_speed: 1.22
expert_host_us: 4540
