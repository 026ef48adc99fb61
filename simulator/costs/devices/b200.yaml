name: b200
memory_gib: 180
bf16_tflops: 2250
fp16_tflops: 2250
fp32_tflops: 75
memory_gb_s: 8000
intra_node_gb_s: 900
inter_node_gbit_s: 400
