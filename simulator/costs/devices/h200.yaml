name: h200
memory_gib: 141
bf16_tflops: 989
fp16_tflops: 989
fp32_tflops: 67
memory_gb_s: 4800
intra_node_gb_s: 450
inter_node_gbit_s: 400
