# Llama 3 70B on 64 H100s. Flags override these keys:
#   pipeloom compare examples/llama3-70b.yaml --pp 8 --dp 2
model: llama3-70b
device: h100
tp: 4
pp: 4
dp: 4
seq_len: 4096
global_batch_size: 64
zero: 1
sequence_parallel: true
