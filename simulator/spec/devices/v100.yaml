# NVIDIA V100 SXM, 32 GB. No measured run stands behind it: efficiencies that are not set here are
# the defaults, which are the A100's in round figures.
name: v100

# The datasheet's figures, in a DGX-1.
memory_gib: 32
gpus_per_node: 8
default_dtype: fp16           # Its tensor cores have no bf16.
fp16_tflops: 125
fp32_tflops: 15.7
memory_gb_s: 900
intra_node_gb_s: 150          # NVLink, each way.
inter_node_gbit_s: 50         # Four EDR InfiniBand ports for eight GPUs.

matmul_efficiency: 0.72       # Assumed: large matmuls sustain about 90 TFLOP/s.
matmul_half_outputs: 1.75e+6  # The A100's, scaled to 80 cores.
attention_efficiency: 0.25    # Assumed: FlashAttention-2 needs a newer GPU; older kernels stand in.

reserve_share: 0.08           # The runtime's part does not shrink with the memory.
typical_error: 0.15
errors:
  - {experts: 0.3}
