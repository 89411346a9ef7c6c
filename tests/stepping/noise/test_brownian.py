from itertools import pairwise

import numpy as np
import pytest
import torch
import torchsde

import graphon_mv as gmv
from graphon_mv.stepping.noise.brownian import Increments

from reference import turan

FREE = gmv.Problem(-gmv.edge(), 0.0, sigma=0.5, box=(-50, 50))


def interval(size, t0=0.0, t1=1.0, **options):
    return torchsde.BrownianInterval(t0, t1, size, torch.float64, entropy=0, **options)


def mirrored(b):
    return (b.triu() + b.triu(1).mT).numpy()


def depth(bm):
    deepest, nodes = 0, [(bm, 0)]
    while nodes:
        node, level = nodes.pop()
        deepest = max(deepest, level)
        if node._midway is not None:
            nodes += [(node._left_child, level + 1), (node._right_child, level + 1)]
    return deepest


@pytest.mark.parametrize("scheme", ["projection", "bridge", "mirror"])
@pytest.mark.parametrize("replicas", [None, 1, 3])
def test_every_step_size_follows_the_upper_triangle_of_one_path(scheme, replicas):
    bm = interval((4, 4) if replicas is None else (replicas, 4, 4))
    for step in 0.1, 0.01, 0.06 / 7:
        run = gmv.pnsgd(FREE, 0.6, n=4, step=step, bm=bm, replicas=replicas, scheme=scheme)
        expected = 0.6 + 0.5 * mirrored(bm(0, 0.6))
        np.testing.assert_allclose(run.weights.isel(time=0), expected, atol=1e-11)


def test_clipping_on_a_path_is_the_posters_iteration():
    bm, w = interval((5, 5)), np.full((5, 5), 0.5)
    run = gmv.pnsgd(turan(0.5, sigma=1), 1, n=5, step=1 / 16, bm=bm)
    for k in range(16):
        w = (w - (3 * w @ w / 5 - 1) / 16 + mirrored(bm(k / 16, (k + 1) / 16))).clip(0, 1)
    np.testing.assert_allclose(run.weights[0], w, atol=1e-13)


@pytest.mark.parametrize(
    ("options", "steps"),
    [({}, 6000), ({"dt": 0.5}, 3000), ({"t1": 1e9}, 300), ({"cache_size": None}, 300)],
)
def test_a_missing_or_poor_hint_keeps_the_tree_shallow(options, steps):
    bm = interval((2,), **options)
    increments = Increments(bm, torch.zeros(2, dtype=torch.float64), 0, 1)
    pieces = torch.stack([increments.between(k / steps, (k + 1) / steps) for k in range(steps)])
    assert depth(bm) < 150
    torch.testing.assert_close(pieces.sum(0), bm(0, 1))
    assert abs(pieces.square().sum() / 2 - 1) < 4.5 / np.sqrt(steps)


def test_a_sliver_of_a_step_does_not_hang():
    bm = interval((2,))
    increments = Increments(bm, torch.zeros(2, dtype=torch.float64), 0, 1)
    ends = [*np.linspace(0, 0.5, 101), 0.5 + 1e-14, 1]
    total = sum(increments.between(a, b) for a, b in pairwise(ends))
    torch.testing.assert_close(total, bm(0, 1))


def test_a_twin_with_the_same_entropy_and_hint_has_the_same_path():
    ours, theirs = (interval((3,), dt=2**-9) for _ in range(2))
    increments = Increments(ours, torch.zeros(3, dtype=torch.float64), 0, 1)
    for k in range(512):
        step = k / 512, (k + 1) / 512
        assert torch.equal(increments.between(*step), theirs(*step))


@pytest.mark.parametrize("kind", ["path", "tree", "reversed", "float32", "levy"])
def test_other_brownian_objects(kind):
    zeros = torch.zeros(3, 3, dtype=torch.float64)
    bm = {
        "path": lambda: torchsde.BrownianPath(0.0, zeros),
        "tree": lambda: torchsde.BrownianTree(0.0, zeros, entropy=0),
        "reversed": lambda: torchsde.ReverseBrownian(interval((3, 3), -1.0, 0.0)),
        "float32": lambda: torchsde.BrownianInterval(0, torch.tensor(0.7), (3, 3), entropy=0),
        "levy": lambda: interval((3, 3), levy_area_approximation="space-time"),
    }[kind]()
    run = gmv.pnsgd(FREE, 0.7, n=3, step=0.05, bm=bm)
    whole = bm(0, torch.tensor(0.7) if kind == "float32" else 0.7)
    np.testing.assert_allclose(run.weights[0], 0.7 + 0.5 * mirrored(whole), atol=1e-6)


@pytest.mark.parametrize(
    ("bm", "replicas", "error", "message"),
    [
        (interval((3, 3)), None, ValueError, r"bm has shape \(3, 3\).*size=\(4, 4\)"),
        (interval((16,)), None, ValueError, "bm has shape"),
        (interval((4, 4)), 2, ValueError, r"independent path.*\(2, 4, 4\)"),
        (interval((2, 4, 4)), None, ValueError, "bm has shape"),
        (torch.zeros(4, 4), None, TypeError, "bm must be a Brownian object"),
        (lambda a, b: 0, None, TypeError, "bm must be a Brownian object"),
        (interval((4, 4), t1=1.99), None, ValueError, "bm covers the times from 0 to 1.99"),
        (interval((4, 4), 0.5, 2.0), None, ValueError, "bm covers the times from 0.5"),
        (torchsde.BrownianTree(0.0, torch.zeros(4, 4), entropy=0), None, ValueError, "covers"),
        (interval((4, 4), t1=2.0, tol=1e-2), None, ValueError, "tol=0.01.*too coarse"),
    ],
)
def test_refusals_come_before_the_work(bm, replicas, error, message):
    with pytest.raises(error, match=message):
        gmv.pnsgd(FREE, 2, n=4, step=1e-8, bm=bm, replicas=replicas)
