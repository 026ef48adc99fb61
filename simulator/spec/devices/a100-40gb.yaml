# NVIDIA A100 SXM, 40 GB: the same chip with slower memory.
name: a100-40gb
base: a100-80gb

memory_gib: 40
memory_gb_s: 1555
reserve_share: 0.08           # The runtime's part does not shrink with the memory.
