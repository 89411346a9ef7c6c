import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import datasets

import graphon_mv as gmv
from graphon_mv.nn import mlp, train

RNG = np.random.default_rng(0)
X = RNG.integers(-9, 9, (40, 7)).astype(float)
Y = X[:, 0] * 3 + X[:, 1] ** 2 + 1000


def fitted(network, time=0.5, widths=8, **options):
    return train(network, time, widths=widths, step=0.05, rng=0, **options)


def split(inputs, targets):
    order = np.random.default_rng(0).permutation(len(targets))
    parts = np.split(order, [len(order) * 3 // 4])
    return [np.asarray(each)[part] for part in parts for each in (inputs, targets)]


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_the_defaults_regress_raw_data_as_well_as_least_squares(depth):
    x, y, new_x, new_y = split(*datasets.load_diabetes(return_X_y=True, scaled=False))
    network = mlp(x, y, depth=depth)
    error = np.mean((network.predict(fitted(network, 4, 32), new_x) - new_y) ** 2)
    line = np.linalg.lstsq(np.c_[x, x[:, 0] ** 0], y)[0]
    assert error < 1.1 * np.mean((np.c_[new_x, new_x[:, 0] ** 0] @ line - new_y) ** 2)


@pytest.mark.parametrize(
    "options", [{}, {"box": (0, 4), "sigma": 0.5}, {"activation": torch.relu, "decay": 0.01}]
)
def test_it_learns_what_no_line_can(options):
    x, y, new_x, new_y = split(*datasets.make_circles(300, noise=0.1, factor=0.4, random_state=0))
    network = mlp(x * [1e-6, 1e6] + 5, np.array(["out", "in"])[y], **options)
    found = network.predict(fitted(network, 10, 32), new_x * [1e-6, 1e6] + 5)
    assert np.mean((found == "in") == new_y) > 0.95


def test_the_defaults_read_digits(tmp_path):
    digits = datasets.load_digits()
    x, y, new_x, new_y = split(digits.images, digits.target)
    network = mlp(x, y)
    accuracy = {"accuracy": lambda p: np.mean(network.predict(p, new_x) == new_y)}
    run = fitted(network, [0, 10], 64, batch=64, dtype=torch.float32, observe=accuracy)
    assert run.loss[0] == pytest.approx(np.log(10))
    assert run.accuracy[1] > 0.94
    gmv.save(run, tmp_path / "run.nc")
    for same in mlp(x, y), pickle.loads(pickle.dumps(network)):
        chances = same.probabilities(gmv.load(tmp_path / "run.nc"), new_x)
        assert np.mean(same.classes[chances.argmax(1)] == new_y) == run.accuracy[1]
    np.testing.assert_allclose(network.probabilities(run, new_x[0], time=0), np.full((1, 10), 0.1))


def test_every_form_of_the_data_gives_the_same_network():
    plain = mlp(X, Y)
    run = fitted(plain)
    expected, table = plain.predict(run, X), pd.DataFrame(X, columns=list("abcdefg"))
    for inputs, targets in [
        (X.tolist(), Y.tolist()),
        (X.astype(np.int8), Y.astype(int)),
        (torch.tensor(X, dtype=torch.float32, requires_grad=True), torch.tensor(Y).float()),
        (table.convert_dtypes(), pd.Series(Y)),
        (table, pd.DataFrame({"y": Y})),
        (X * 2.0 ** np.arange(7) + 1024, Y),
    ]:
        network = mlp(inputs, targets)
        found = network.predict(fitted(network), inputs)
        assert found.shape == np.shape(targets)
        np.testing.assert_allclose(found.ravel(), expected, rtol=1e-12)
    network = mlp(table, Y)
    for rows in table[list("gfedcba")].assign(extra="text")[:1], table.iloc[0, ::-1], X[0]:
        np.testing.assert_allclose(network.predict(run, rows), expected[:1], rtol=1e-12)


@pytest.mark.parametrize(
    "names", [[False, True], [3, 7], ["no", "yes"], pd.Series([0.5, 1.5], dtype="category")]
)
def test_classes_of_any_kind_come_back_as_they_were(names):
    table = pd.DataFrame({"colour": np.array(["red", "blue"])[(X[:, 0] > 0) * 1], "same": 0.1})
    targets = pd.Series(names)[(X[:, 0] > 0) * 1]
    network = mlp(table, targets)
    assert network.task == "classification"
    assert network.predict(fitted(network, 2), table.assign(same=9)).tolist() == targets.tolist()


def test_several_targets_and_one_input():
    x = np.linspace(0, 1, 30)
    targets = np.c_[1e3 * x, -1e-3 * x, x**0]
    network = mlp(x, targets)
    np.testing.assert_allclose(
        network.predict(fitted(network, 10, 16), [0.3, 0.7]),
        [[300, -3e-4, 1], [700, -7e-4, 1]],
        rtol=0.1,
    )


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"inputs": X[1:]}, ValueError, "39 rows, but targets has 40"),
        ({"inputs": []}, ValueError, "a row for each example"),
        ({"inputs": X.astype(str)}, TypeError, "inputs must hold real numbers"),
        ({"inputs": pd.DataFrame({"a": [1, None] * 20})}, ValueError, r"\['a'\] is nan in row 1"),
        ({"inputs": pd.DataFrame({"a": ["u", None] * 20})}, ValueError, "not among its training"),
        ({"targets": Y * np.inf}, ValueError, "targets is inf"),
        ({"targets": ["a", None] * 20}, ValueError, "none missing"),
        ({"targets": np.arange(40)}, ValueError, "classes or counts"),
        ({"targets": ["a"] * 40}, ValueError, "only the class"),
        ({"targets": np.eye(40), "task": "classification"}, ValueError, "argmax"),
        ({"task": "regresion"}, ValueError, "Did you mean"),
        ({"depth": 0}, ValueError, "depth must be"),
        ({"activation": "relu"}, TypeError, "such as torch.tanh"),
        ({"activation": torch.nn.ReLU}, TypeError, "such as torch.tanh"),
        ({"sigma": -1}, ValueError, "sigma must be at least 0"),
    ],
)
def test_refusals(change, error, message):
    with pytest.raises(error, match=message):
        mlp(**{"inputs": X, "targets": Y} | change)


def test_predictions_are_refused_for_other_columns_or_another_network():
    network = mlp(pd.DataFrame(X), Y)
    run = fitted(network)
    with pytest.raises(ValueError, match="3 numbers a row, but the network reads 7"):
        network.predict(run, X[:, :3])
    with pytest.raises(ValueError, match=r"lacks the columns \[6\]"):
        network.predict(run, pd.DataFrame(X[:, :6]))
    with pytest.raises(ValueError, match="not of this mlp"):
        mlp(X, 2 * Y).predict(run, X)
    with pytest.raises(ValueError, match="no probabilities"):
        network.probabilities(run, X)
