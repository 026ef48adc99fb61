# GPT-3 6.7B as Paddle's overlap pass sees it, priced with Paddle's own handwritten op costs.
#   pipeloom simulate examples/gpt3-6.7b-paddle.yaml
#   pipeloom overlap examples/gpt3-6.7b-paddle.yaml --policy best
model: gpt3-6.7b
device: paddle-gpt3
tp: 2
pp: 4
layer_split: even
seq_len: 1024
micro_batches: 32
flash_attention: false
schedule: Eager1F1B
