# NVIDIA H200 SXM: an H100 with more and faster memory.
name: h200
base: h100

memory_gib: 141
memory_gb_s: 4800
reserve_share: 0.05
