# NVIDIA H100 SXM, 80 GB. No constant is fitted to runs on it. "Midway" is between the A100's and
# the B200's. docs/cost-model.md compares the predictions with published throughputs.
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

matmul_efficiency: 0.62       # Assumed, with those throughputs in view.
matmul_half_outputs: 1.8e+6   # Midway.
attention_efficiency: 0.47    # Midway.
memory_efficiency: 0.56       # Midway.
softmax_efficiency: 0.4       # Midway.
launch_us: 60                 # The host's costs are those of every GPU.
collective_launch_us: 392
job_overhead_us: 577
intra_node_efficiency: 0.9    # The A100's.
intra_node_latency_us: 28     # Midway.
inter_node_efficiency: 0.85   # The A100's.
inter_node_latency_us: 30
overlap_slowdown: 0.15

reserve_share: 0.06           # CUDA's context, NCCL's buffers and fragmentation: about 5 GiB.
typical_error: 0.1
errors:
  - {experts: 0.25}
