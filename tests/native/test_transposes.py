import pytest
import torch

from graphon_mv.native import transposes


@pytest.mark.parametrize("shape", [(203, 203), (3, 2, 77, 77), (5000, 3, 3), (4, 4)])
@pytest.mark.parametrize("layout", [torch.clone, lambda g: g.mT, lambda g: g[:1].expand_as(g)])
def test_the_loop_and_its_twin_add_the_transpose(shape, layout):
    g = torch.rand(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    g = layout(g)
    expected, stack = (g + g.mT) * 0.3, g.reshape(-1, *shape[-2:]).numpy()
    assert torch.equal(transposes.add_transpose(g, 0.3), expected)
    out = torch.empty(stack.shape, dtype=g.dtype)
    transposes._add_all(stack, out.numpy(), 0.3)
    assert torch.equal(out.view(shape), expected)
