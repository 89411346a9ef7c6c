import numpy as np
import pandas as pd
import pytest
import torch
from nn.reference_networks import DEEP_LOSS, deep

from graphon_mv.nn import Edges, Network, Neurons, Shared
from graphon_mv.nn.labels import draw_labels

NOISE = {"sigma": 0.5, "box": (-1, 1)}


def network(init, **options):
    return Network(init, lambda p: sum(x.mean() for x in p.values()), label_dims=(2, 1), **options)


def test_each_wide_axis_finds_its_layer():
    def init(u, v):
        return {
            "up": Edges(0 * (v + u[:, 0]), features={"size": torch.abs}, **NOISE),
            "loop": Edges(torch.zeros(len(u), len(u), 5), **NOISE),  # 5 is a probe's width too.
            "first": Neurons(u),
            "frozen": v.T.numpy(),
            "c": Shared([0] * 7),
        }

    assert network(init).axes == {
        "up": (1, 0), "size": (1, 0), "loop": (0, 0, None), "first": (0, None),
        "frozen": (None, 1), "c": (None,),
    }  # fmt: skip
    assert network(init).sizes((10**6, 3))["loop"] == 5 * 10**12


def test_clones_leave_the_loss_as_it_is():
    net = deep()
    cloned = net.start((4, 3, 2), "grid", 0).cloned((3, 4, 6))
    assert cloned.widths == (12, 12, 12)
    assert net.value(cloned.tensors()) == pytest.approx(DEEP_LOSS[0], abs=1e-6)


@pytest.mark.parametrize(
    ("init", "message"),
    [
        (lambda u, v: {"a": Neurons(torch.randn(len(v)))}, "by chance"),
        (lambda u, v: {"a": Neurons(v / len(v) ** 0.5)}, "1/√n"),
        (lambda u, v: {"a": Neurons(v, rate=len(v))}, "changes with the widths"),
        (lambda u, v: {"a": Neurons(v.T)}, "transpose it"),
        (lambda u, v: {"a": Edges(0, **NOISE)}, "expand it"),
        (lambda u, v: {"a": Neurons(v.repeat(4, 1))}, "their own axis"),
        (lambda u, v: {"a": Neurons((v - 2).log())}, "not finite"),
        (lambda u, v: {"a": Edges(0.8 + 0 * (v + v.T), spread=0.5, **NOISE)}, r"\+ spread is 1\.3"),
        (lambda u, v: {"a": Edges(v * v.T, features={"a": 2}, **NOISE)}, "used twice"),
        (lambda u, v: {"a": v}, "only plain tensors"),
        (lambda u: {"a": Neurons(u)}, "one tensor of labels for each layer"),
    ],
)
def test_a_start_without_a_limit_is_refused(init, message):
    with pytest.raises(ValueError, match=message):
        network(init)


def test_data_is_read_as_people_hold_it():
    def init(u, v):
        return {"a": Neurons(v)}

    table = pd.DataFrame({"x": np.float32([0.5, 1]), "n": [1, 2]})
    x, y, z = network(init, data=(table, table["n"], torch.ones(2))).data
    assert (x.dtype, y.dtype, z.dtype) == (torch.float64, torch.int64, torch.float64)
    assert x.tolist() == [[0.5, 1], [1, 2]]
    with pytest.raises(ValueError, match="equally many rows"):
        network(init, data=(table, [1, 2, 3]))
    with pytest.raises(ValueError, match="NaN"):
        network(init, data=(table, [1, np.nan]))


@pytest.mark.parametrize("kind", ["sobol", "random"])
def test_labels_are_nested_and_differ_between_layers(kind):
    few, many = (draw_labels(kind, [n, n], [3, 3], 7) for n in (5, 1024))
    assert torch.equal(few[1], many[1][:5])
    assert not torch.equal(*few)
    assert (many[0].mean(0) - 0.5).abs().max() < (1e-3 if kind == "sobol" else 0.04)


def test_a_grid_has_midpoints_in_any_dimension():
    (labels,) = draw_labels("grid", [4], [2], 0)
    assert labels.tolist() == [[0.25, 0.25], [0.25, 0.75], [0.75, 0.25], [0.75, 0.75]]
    with pytest.raises(ValueError, match="power"):
        draw_labels("grid", [5], [2], 0)
