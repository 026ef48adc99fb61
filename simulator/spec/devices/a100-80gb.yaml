# NVIDIA A100 SXM, 80 GB. To make your own device, copy this file, or write one with
# `base: a100-80gb` and only the keys that differ.
# "Fitted" is by benchmarks/fit.py, to published Megatron and LLM Foundry runs on this GPU.
name: a100-80gb

# The datasheet's figures, in a DGX A100.
memory_gib: 80
gpus_per_node: 8
bf16_tflops: 312
fp16_tflops: 312
fp32_tflops: 19.5             # PyTorch leaves TF32 off for matmuls.
memory_gb_s: 2039
intra_node_gb_s: 300          # NVLink, each way.
inter_node_gbit_s: 200        # One HDR InfiniBand port per GPU.

matmul_efficiency: 0.812      # Fitted. The best single matmul seen reaches 0.87.
matmul_half_outputs: 2.02e+6  # Fitted. Half a wave of 128 × 256 tiles on 108 cores is 1.8e6.
attention_efficiency: 0.58    # Assumed: FlashAttention-2 at 180 TFLOP/s.
memory_efficiency: 0.8        # Assumed: a little below a plain copy.
softmax_efficiency: 0.543     # Fitted.
launch_us: 60                 # Assumed: a few eager PyTorch calls per op.
collective_launch_us: 432     # Fitted. It belongs to the host, as the next does, so GPUs share it.
job_overhead_us: 570          # Fitted.
intra_node_efficiency: 0.9    # Fitted, at its upper bound. It is reached only by large tensors.
intra_node_latency_us: 24.6   # Fitted. It also sets how large that is.
inter_node_efficiency: 0.85   # Assumed: the line rate less protocol and contention.
inter_node_latency_us: 30     # Assumed: a kernel's start and one switch, per level of a tree.
overlap_slowdown: 0.15        # Assumed: NCCL's kernel takes about 14 of the 108 cores.

reserve_share: 0.06           # CUDA's context, NCCL's buffers and fragmentation: about 5 GiB.

# The entries that name a framework are fit.py's errors on models left out, rounded up. The rest
# is assumed.
typical_error: 0.1
errors:
  - {framework: megatron, dense: 0.04}
  - {framework: foundry, dense: 0.07}
  - {experts: 0.25}
