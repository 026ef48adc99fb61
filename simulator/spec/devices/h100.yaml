# NVIDIA H100 SXM, 80 GB. "Fitted" is by benchmarks/fit.py, to published runs of four frameworks.
name: h100

# The datasheet's figures, in a DGX H100.
memory_gib: 80
gpus_per_node: 8
bf16_tflops: 989
fp16_tflops: 989
fp8_tflops: 1979
fp32_tflops: 67               # PyTorch leaves TF32 off for matmuls.
memory_gb_s: 3350
intra_node_gb_s: 450          # NVLink, each way.
inter_node_gbit_s: 400        # One NDR InfiniBand port per GPU.

matmul_efficiency: 0.653      # Fitted. Under load, the power limit lowers the clock.
matmul_half_outputs: 2.16e+6  # Fitted. Half a wave of 128 × 256 tiles on 132 cores is 2.2e6.
attention_efficiency: 0.529   # Fitted: cuDNN's kernel.
portable_attention_efficiency: 0.339  # Fitted: FlashAttention-2.
attention_half_keys: 284      # Fitted, with the B200's.
memory_efficiency: 0.767      # Fitted.
softmax_efficiency: 0.4       # Assumed: between the A100's and the B200's.
launch_us: 60                 # The host's costs are those of every GPU.
collective_launch_us: 432
job_overhead_us: 570
intra_node_efficiency: 0.773  # Fitted.
intra_node_latency_us: 24.6   # Fitted, with the other GPUs'.
inter_node_efficiency: 0.85   # The A100's.
inter_node_latency_us: 30
overlap_slowdown: 0.15

reserve_share: 0.06           # CUDA's context, NCCL's buffers and fragmentation: about 5 GiB.

# The entries that name a framework are fit.py's errors on models left out, rounded up. The rest
# is assumed.
typical_error: 0.1
errors:
  - {framework: megatron, experts: 0.09}
  - {framework: nemo, dense: 0.04, experts: 0.13}
  - {framework: torchtitan, dense: 0.09}
  - {framework: foundry, dense: 0.05}
  - {experts: 0.25}
