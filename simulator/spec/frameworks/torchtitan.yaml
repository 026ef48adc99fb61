# torchtitan: plain PyTorch modules under FSDP2.
name: torchtitan

fused: []
selective: alternate_matmuls
fp32_shards: true
