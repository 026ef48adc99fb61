# An expert model on 32 H100s. The 8 GPUs of a node share each layer's 128 experts:
#   pipeloom compare examples/qwen3-30b-a3b.yaml
model: qwen3-30b-a3b
device: h100
pp: 4
dp: 8
ep: 8
ep_overlap: true
seq_len: 4096
micro_batch_size: 2
global_batch_size: 256
zero: 1
tokens: 1T
gpu_hour_price: 2.5
