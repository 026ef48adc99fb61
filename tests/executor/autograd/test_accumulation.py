import pytest
import torch

from pipeloom.executor.autograd import accumulation


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_product_is_added_without_rounding_to_its_factors_type(dtype, device, monkeypatch):
    monkeypatch.setattr(accumulation, "_CHUNK_ELEMENTS", 300)
    torch.manual_seed(0)
    grad, inputs = (torch.randn(61, width, device=device).to(dtype) for width in (23, 19))
    total = torch.randn(23, 19, device=device)
    expected = total.double() + grad.t().double() @ inputs.double()
    accumulation.add_product(total, grad.t(), inputs)
    torch.testing.assert_close(total, expected.float(), rtol=0, atol=2e-5)
