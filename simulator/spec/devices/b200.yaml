# NVIDIA B200 SXM, 180 GB.
# "Fitted" is by benchmarks/fit.py, chiefly to the Megatron runs that the SimuMax authors
# published. "Kernels" is their timing of single kernels (configs/system/b200_bf16_ceperm.json).
name: b200

# The datasheet's figures, in a DGX B200.
memory_gib: 180
gpus_per_node: 8
bf16_tflops: 2250
fp16_tflops: 2250
fp8_tflops: 4500
fp32_tflops: 75               # PyTorch leaves TF32 off for matmuls.
memory_gb_s: 8000
intra_node_gb_s: 900          # NVLink, each way.
inter_node_gbit_s: 400        # One NDR InfiniBand port per GPU.

matmul_efficiency: 0.488      # Kernels: their default. The best single matmul seen reaches 0.78.
matmul_half_outputs: 1.2e+6   # Kernels: a result of 4096 × 576 reaches 0.32.
attention_efficiency: 0.402   # Fitted. Kernels: 0.35 on sequences of 4096.
portable_attention_efficiency: 0.17  # Assumed: a little above the H100's rate.
attention_half_keys: 284      # Fitted, with the H100's.
memory_efficiency: 0.312      # Fitted. Kernels: from 0.28 for the loss to 0.67.
softmax_efficiency: 0.3       # Assumed: below the other element-wise ops, as on the A100.
launch_us: 60                 # Assumed: a few eager PyTorch calls per op.
collective_launch_us: 432     # Fitted.
job_overhead_us: 570          # Fitted.
intra_node_efficiency: 0.9    # The A100's.
intra_node_latency_us: 24.6   # Fitted.
inter_node_efficiency: 0.85   # The A100's. The SimuMax runs are all inside one node.
inter_node_latency_us: 30
overlap_slowdown: 0.15        # The A100's.

reserve_share: 0.05           # CUDA's context, NCCL's buffers and fragmentation.

# The entries that name a framework are fit.py's errors on models left out, rounded up. The rest
# is assumed.
typical_error: 0.25
errors:
  - {framework: megatron, dense: 0.03, experts: 0.06}
  - {framework: nemo, dense: 0.24, experts: 0.35}
  - {experts: 0.35}
