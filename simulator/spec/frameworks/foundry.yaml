# MosaicML's LLM Foundry: Composer, with autocast and the first FSDP.
name: foundry

fused: [loss, norms]
fp32_shards: true
