import networkx as nx
import numpy as np
import pytest
import torch

import graphon_mv as gmv
from graphon_mv.extremal.block_model import BlockModel
from graphon_mv.extremal.gradients import Evaluator

MODEL = BlockModel(
    np.array([[0.0, 0.9, 0.4], [0.9, 1.0, 0.25], [0.4, 0.25, 0.6]]), np.array([0.2, 0.3, 0.5])
)
OBJECTIVES = [
    gmv.clique(1) + gmv.star(3) - 2,
    gmv.hom_density([(0, 1), (0, 1), (1, 2), (3, 4)]) * gmv.clique(4) / gmv.edge() ** 0.5,
    (gmv.triangle() + gmv.edge()).complement().at_mean(),
    gmv.induced_density(nx.complete_multipartite_graph(1, 2, 3)),
    gmv.induced_density([(0, 1), (1, 2)], vertices=5),
    gmv.entrywise(torch.exp).complement() + gmv.entrywise(3) + 2 ** gmv.cycle(5),
]


@pytest.mark.parametrize("objective", OBJECTIVES, ids=str)
def test_polynomials_agree_with_autograd_and_with_differences_in_the_widths(objective):
    evaluator, x = Evaluator((0, 1)), MODEL.packed()
    found = evaluator(objective, x, 3)
    assert found == pytest.approx(evaluator.by_autograd(objective, x, 3), abs=1e-12)
    change = np.array([1, 2, -3]) * 1e-6
    up, down = (
        objective(gmv.StepGraphon(MODEL.values, MODEL.widths + s * change)) for s in (1, -1)
    )
    assert found[-4:-1] @ change == pytest.approx((up - down).item() / 2, abs=1e-14)
