# One core of a recent x86 server as one rank, with gloo between ranks. These are round figures,
# and cores differ severalfold: `pipeloom profile` measures yours.
name: cpu
memory_gib: 16
gpus_per_node: 256            # Ranks are processes on one machine.
default_dtype: fp32

fp32_tflops: 0.1              # Two 512-bit multiply-adds a cycle at 1.6 GHz, or 256-bit at 3.2.
bf16_tflops: 0.05             # Most cores convert 16-bit values to fp32 and back.
fp16_tflops: 0.05
memory_gb_s: 12               # What one core can draw.
intra_node_gb_s: 2            # TCP over the loopback interface.
inter_node_gbit_s: 10

matmul_efficiency: 0.8
matmul_half_outputs: 4000
attention_efficiency: 0.25    # It computes masked blocks too, and short sequences are mostly those.
memory_efficiency: 0.7
softmax_efficiency: 0.5
launch_us: 30                 # One eager PyTorch op with its autograd node.
collective_launch_us: 100
job_overhead_us: 250          # Half of a bare 1F1B loop's time per micro-batch.
intra_node_efficiency: 0.7
intra_node_latency_us: 100
inter_node_efficiency: 0.7
inter_node_latency_us: 150
overlap_slowdown: 4           # The collective runs on the same core, so it hides little.

typical_error: 0.3
