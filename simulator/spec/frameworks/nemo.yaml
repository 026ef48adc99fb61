# Megatron-Core with Transformer Engine, as NVIDIA tunes it in NeMo and Megatron-Bridge.
name: nemo
base: megatron

gradient_scratch: false       # The matmul adds into the gradient.
overlaps_weight_gather: true  # --overlap-param-gather
overlaps_across_stages: true
