import dataclasses

import networkx as nx
import numpy as np
import pytest
import torch

import graphon_mv as gmv

GOOD = {"objective": gmv.edge(), "initial": 0.5, "sigma": 1, "box": (-1, 1)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"initial": [[0, 1.1], [1.1, 0]]},
            r"initial is 1.1 at \(x, y\) = \(0.25, 0.75\), outside",
        ),
        ({"initial": [[0, 1], [0.5, 0]]}, r"initial is not symmetric: \[0, 1\]"),
        ({"initial": [[0, np.nan], [np.nan, 0]]}, r"initial\[0, 1\] is nan"),
        ({"initial": np.zeros((2, 3))}, "initial must be a square matrix"),
        ({"initial": lambda x, y: x}, "initial is not symmetric"),
        ({"initial": gmv.Bernoulli(0.5), "box": (0.1, 0.9)}, "outside box"),
        ({"initial": nx.karate_club_graph()}, "is 7 .* weight=None"),
        ({"sigma": -1}, "sigma must be at least 0"),
        ({"sigma": "1"}, "sigma must hold real numbers"),
        ({"sigma": lambda t: 1}, r"sigma\(t, gamma\)"),
        ({"sigma": lambda t, gamma: -1}, "sigma gave -1"),
        ({"sigma": lambda t, gamma: gamma.mean(0), "initial": gmv.ripple}, "sigma gave shape"),
        ({"box": (1, 0)}, "box must be"),
        ({"box": (0, np.inf)}, "box must be"),
        ({"objective": lambda w: w.mean()}, r"functional\(\)"),
        ({"objective": gmv.entropy(), "box": (0, 1)}, r"box=\(0.01, 0.99\)"),
    ],
)
def test_bad_input_names_the_argument(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        gmv.Problem(**GOOD | change)


def test_a_problem_is_immutable_and_can_be_varied():
    start = np.full((2, 2), 0.5)
    problem = gmv.Problem(**GOOD | {"initial": start})
    start[:] = 7
    with pytest.raises(dataclasses.FrozenInstanceError):
        problem.sigma = 2
    assert repr(dataclasses.replace(problem, sigma=2)) == (
        "Problem(edge(), initial=StepGraphon([[0.5, 0.5], [0.5, 0.5]]), sigma=2.0, box=(-1.0, 1.0))"
    )


def test_a_float32_start_on_the_wall_is_on_the_wall():
    problem = gmv.Problem(gmv.edge(), torch.full((2, 2), 0.99), sigma=0, box=(0.01, 0.99))
    assert gmv.pnsgd(problem, 0, step=1).weights.max() == 0.99
