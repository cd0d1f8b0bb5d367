"""The permutation that trained experts take, against autograd on plain indexing."""

import pytest
import torch

from torch_fp8.nn.permutation import Permutation
from torch_fp8.routes import Routes


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("tokens", "top_k"), [(37, 3), (1, 1), (0, 2)])
def test_values_and_gradients_equal_those_of_indexing(real_device, dtype, tokens, top_k):
    def integers(*shape):
        return torch.randint(-2, 3, shape, device=real_device).float()

    routes = Routes.of(torch.randint(-1, 6, (tokens, top_k), device=real_device), 5)
    x, upstream = integers(tokens, 8).to(dtype).requires_grad_(), integers(tokens, 8).to(dtype)
    weights = integers(tokens, top_k).where(routes.is_local, torch.nan).requires_grad_()
    experts = integers(tokens * top_k, 8).to(dtype) * routes.is_local.flatten()[routes.slots, None]

    def results(each):
        y = each.combine(each.gather(x) * experts, weights).to(dtype)
        return y, *torch.autograd.grad(y, (x, weights), upstream)

    torch.testing.assert_close(results(Permutation(routes)), results(routes), rtol=0, atol=0)


@pytest.mark.parametrize(("of_grad", "of_rows"), [(2.0**-20, 2.0**-7), (1024.0, 128.0)])
def test_the_routers_gradient_may_lie_outside_fp16(of_grad, of_rows):
    permutation = Permutation(Routes.of(torch.zeros(1, 1, dtype=torch.int64), 1))
    weights = torch.ones(1, 1, requires_grad=True)
    y = permutation.combine(torch.full((1, 8), of_rows, dtype=torch.float16), weights)
    y.backward(torch.full_like(y, of_grad))
    assert weights.grad.item() == 8 * of_grad * of_rows
