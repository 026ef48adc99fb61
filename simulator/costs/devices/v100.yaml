name: v100
memory_gib: 32
fp16_tflops: 125
fp32_tflops: 15.7
memory_gb_s: 900
intra_node_gb_s: 150
inter_node_gbit_s: 100
default_dtype: fp16
