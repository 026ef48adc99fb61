"""`parallelize` on `transformers` models and on a hand-written one, against unconverted copies."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from pipeloom.executor.parallel.tensor import parallelize, sharding_of, whole_of
from pipeloom.simulator import InputError
from tests.ranks import run_on_ranks


def causal_lm(model_type, **keys):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"num_hidden_layers": 2, "hidden_size": 16, "intermediate_size": 24, "vocab_size": 11}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 4}
    tokens = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    config = AutoConfig.for_model(model_type, **sizes | heads | tokens | keys)
    model = AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.4)
    return model


def assert_same_grads(converted, plain):
    for name, parameter in converted.named_parameters():
        expected = plain.get_parameter(name).grad
        if expected is None:
            assert parameter.grad is None
            continue
        grad = whole_of(parameter.grad, sharding_of(parameter), dist.group.WORLD)
        assert (grad - expected).abs().max() <= 1e-4 * expected.abs().max(), name


def own(whole):
    return whole.chunk(dist.get_world_size(), 1)[dist.get_rank()]


def check_decoder_layers():
    llama = causal_lm("llama", attention_bias=True, mlp_bias=True).model
    plain = nn.ModuleList([*llama.layers, llama.norm])
    mesh = init_device_mesh("cpu", (2,))
    converted = parallelize(copy.deepcopy(plain), mesh, sequence_parallel=True)
    assert converted[0].self_attn.k_proj.weight.shape == (4, 16)
    assert type(plain[0].self_attn.k_proj) is nn.Linear

    def run(modules, hidden):
        rotation = llama.rotary_emb(hidden, torch.arange(6).unsqueeze(0))
        for layer in modules[:-1]:
            hidden = layer(hidden, position_embeddings=rotation)
        return modules[-1](hidden)

    for _ in range(2):  # Gradients that accumulate are not summed over the peers twice.
        whole, weights = torch.randn(2, 6, 16, requires_grad=True), torch.randn(2, 6, 16)
        shard = own(whole).detach().requires_grad_()
        output, expected = run(converted, shard), run(plain, whole)
        output.backward(own(weights))
        expected.backward(weights)
        torch.testing.assert_close(output, own(expected))
        torch.testing.assert_close(shard.grad, own(whole.grad))
    assert_same_grads(converted, plain)


def test_llama_decoder_layers_on_sequence_shards_with_the_final_norm():
    run_on_ranks(2, check_decoder_layers)


def check_whole_model(model_type):
    for sequence_parallel in (False, True):
        plain, tokens = causal_lm(model_type), torch.randint(11, (2, 6))
        plain.model.layers[1].mlp.down_proj.requires_grad_(False)
        converted = copy.deepcopy(plain)
        parallelize(converted, dist.group.WORLD, sequence_parallel=sequence_parallel)
        losses = [model(tokens, labels=tokens).loss for model in (converted, plain)]
        torch.autograd.backward(losses)
        torch.testing.assert_close(*losses)
        assert_same_grads(converted, plain)


@pytest.mark.parametrize("model_type", ["llama", "qwen3", "phi3"])
def test_a_whole_model_keeps_its_interface(model_type):
    run_on_ranks(2, check_whole_model, model_type)


class FlatLayer(nn.Module):
    """Norms, attention and MLP side by side in one module, with fused projections."""

    def __init__(self):
        super().__init__()
        self.num_heads = 4
        self.first_norm, self.second_norm = nn.LayerNorm(8), nn.LayerNorm(8)
        self.qkv_proj, self.out_proj = nn.Linear(8, 24, bias=False), nn.Linear(8, 8)
        self.gate_up_fused_proj, self.down_proj = nn.Linear(8, 12), nn.Linear(6, 8)

    def forward(self, hidden):
        fused = self.qkv_proj(self.first_norm(hidden)).unflatten(-1, (3, self.num_heads, -1))
        mixed = nn.functional.scaled_dot_product_attention(*fused.permute(2, 0, 3, 1, 4))
        hidden = hidden + self.out_proj(mixed.transpose(1, 2).flatten(2))
        gate, up = self.gate_up_fused_proj(self.second_norm(hidden)).chunk(2, -1)
        return hidden + self.down_proj(gate.sigmoid() * up)


def check_flat_layer():
    plain, whole = FlatLayer(), torch.randn(2, 4, 8)
    converted = parallelize(copy.deepcopy(plain), dist.group.WORLD, sequence_parallel=True)
    converted(own(whole)).square().sum().backward()
    plain(whole).square().sum().backward()
    assert_same_grads(converted, plain)


def test_fused_projections_are_split_section_by_section():
    run_on_ranks(2, check_flat_layer)


def check_refusals():
    group = dist.group.WORLD
    unpaired = nn.ModuleDict({"up_proj": nn.Linear(2, 2), "back": nn.Linear(2, 2)})
    for message, model in {
        "tp 2 does not divide the 1 heads of .*k_proj": causal_lm("llama", num_key_value_heads=1),
        "normalises across its heads": causal_lm("olmo2"),
        "no linear layer named any of: qkv_proj": nn.Sequential(nn.Linear(2, 2)),
        "partner named down_proj": unpaired,
        "tensor-parallel already": parallelize(FlatLayer(), group),
    }.items():
        before = repr(model)
        with pytest.raises(InputError, match=message):
            parallelize(model, group)
        assert repr(model) == before


def test_a_model_that_cannot_be_split_is_refused_unchanged():
    run_on_ranks(2, check_refusals)
