name: a100-40gb
memory_gib: 40
bf16_tflops: 312
fp16_tflops: 312
fp32_tflops: 19.5
memory_gb_s: 1555
intra_node_gb_s: 300
inter_node_gbit_s: 200
