import networkx as nx
import numpy as np
import pytest
import torch
from stress.optima import CORE, fewest_cliques, h

import graphon_mv as gmv
from graphon_mv.errors import InfeasibleError
from graphon_mv.objectives.features import IDENTITY

E, T, H = gmv.edge(), gmv.triangle(), gmv.entropy()


def quickly(objective, subject_to=(), **options):
    return gmv.minimize(objective, subject_to=subject_to, **({"starts": 8, "rng": 0} | options))


@pytest.fixture(scope="module")
def scallop():
    return quickly(T, [(E, 0.7)])


@pytest.mark.parametrize("name", CORE)
def test_known_optima(name):
    objective, constraints, least = CORE[name]
    found = quickly(objective, constraints, starts=16)
    assert found.objective.item() == pytest.approx(least, abs=1e-9)
    assert objective(found.gamma).item() == pytest.approx(found.objective.item(), abs=1e-14)
    for density, target in constraints:
        assert density(found.gamma).item() == pytest.approx(target, abs=1e-12)
    assert max(found.kkt_residual, found.vertex_residual) < 1e-6
    assert 1 <= found.hits <= 16
    assert not found.still_improving


def test_the_simplest_optimum_is_reported_with_the_slope_of_the_minimum(scallop):
    assert np.array_equal(scallop.gamma, 1 - np.eye(4))
    assert scallop.width.values == pytest.approx([0.3145497] * 3 + [0.0563508], abs=1e-6)
    slope = (fewest_cliques(3, 0.7 + 1e-6)[2] - fewest_cliques(3, 0.7 - 1e-6)[2]) / 2e-6
    assert scallop.multiplier.sel(constraint="edge()").item() == pytest.approx(slope, abs=1e-6)


def test_a_result_is_saved_replayed_and_continued(scallop, tmp_path):
    gmv.save(scallop, tmp_path / "optimum.nc")
    loaded = gmv.load(tmp_path / "optimum.nc")
    assert loaded.identical(scallop)
    with torch.inference_mode():
        assert quickly(T, [(E, 0.7)], rng=scallop.attrs["seed"]).identical(scallop)
    flow = gmv.gradient_flow(gmv.Problem(T, loaded, sigma=0, box=(0, 1)), [0, 0.1])
    assert flow.objective[0].item() == pytest.approx(scallop.objective.item())


@pytest.mark.parametrize(
    "subject_to",
    [(E, 0.7), {E: np.float32(0.7)}, [[E, (0.7, None)]], [(E, np.array([0.7, np.inf]))]],
)
def test_forms_of_a_constraint(subject_to, scallop):
    found = quickly(T, subject_to, starts=2)
    assert found.objective.item() == pytest.approx(scallop.objective.item(), abs=1e-12)
    assert found.multiplier.values == pytest.approx(scallop.multiplier.values, abs=1e-6)


def test_units_change_nothing(scallop):
    found = quickly(1e-15 * T, [(1e6 * E, 7e7), (E, (None, 90))], box=(0, 100))
    assert 1e9 * found.objective.item() == pytest.approx(scallop.objective.item(), abs=1e-12)
    assert 1e17 * found.multiplier.values == pytest.approx([*scallop.multiplier.values, 0])


@pytest.mark.parametrize(
    ("objective", "subject_to", "least"),
    [
        (-E, [(gmv.clique(4), 0)], -2 / 3),
        (T / E, [], 0),
        (-gmv.cycle(5), [(T, 0)], -10 / 5**5),
        # A violation of 10⁻¹² would gain 10⁻³ in the first of these, and 10⁻⁹ in the second.
        (-E, [(gmv.cycle(4), 0)], 0),
        (-T, [(E, 0.5), (gmv.cycle(4), 1 / 16)], -1 / 8),
        # No start has the nine blocks that these constraints need.
        (gmv.star(2), [(E, 8 / 9), (T, (None, 0.6914))], 64 / 81),
    ],
)
def test_degenerate_constraints(objective, subject_to, least):
    assert quickly(objective, subject_to).objective.item() == pytest.approx(least, abs=1e-10)


def test_the_entropy_on_a_wall_has_an_infinite_multiplier():
    found = quickly(H, [(E, 0.3), (T, 0)])
    assert found.objective.item() == pytest.approx(h(0.6) / 2, abs=1e-12)
    assert found.multiplier.values == pytest.approx([np.log(0.6 / 0.4), -np.inf])


def test_too_few_blocks_show_in_the_result():
    found = quickly(T, [(E, 0.7)], blocks=3)
    assert found.sizes["x"] == 3
    assert found.still_improving
    assert found.objective > 0.2871
    # A vertex that is joined to both parts of a bipartite graph adds edges, and no K₄.
    stuck = quickly(-E, [(gmv.clique(4), 0)], blocks=2)
    assert stuck.vertex_residual > 0.1


def test_an_iterated_blow_up_is_still_improving():
    with pytest.warns(gmv.AccuracyWarning, match="still improving"):
        found = quickly(-gmv.induced_density(nx.cycle_graph(5)), starts=4)
    assert found.still_improving
    assert 24 / 625 + 1e-5 < -found.objective < 1 / 26


def test_the_half_graph_needs_ever_more_blocks():
    # Threshold graphs have none of these three, and the half graph attains the bound -1/6.
    graphs = nx.path_graph(4), nx.cycle_graph(4), [(0, 1), (2, 3)]
    found = quickly(gmv.star(2) - E, [(sum(map(gmv.induced_density, graphs)), 0)], blocks=8)
    assert found.still_improving
    assert found.violation == 0
    assert np.isnan(found.multiplier).all()
    assert -1 / 6 < found.objective < -0.165


def test_constraints_that_cannot_be_met():
    with pytest.raises(InfeasibleError, match=r"edge\(\) = 0.6 and .* least violation") as refusal:
        quickly(E, [(E, 0.6), (T, 0.1)], starts=4)
    e = np.linspace(0.55, 0.6, 5001)
    distance = np.hypot(e - 0.6, gmv.plot.triangle_bounds(e)[0] - 0.1).min()
    assert refusal.value.violation == pytest.approx(distance, abs=1e-7)


class Cherries(gmv.Objective):
    def evaluate(self, kernels):
        return kernels.integrate(kernels.integrate(kernels.moments[IDENTITY]).mT ** 2)

    def add_partials(self, kernels, weight, partials):
        degrees = kernels.integrate(kernels.moments[IDENTITY])
        partials.add(IDENTITY, weight, degrees + degrees.mT)


def test_a_users_own_objectives():
    assert quickly(-Cherries(), [(E, 0.64)], starts=4).objective.item() == pytest.approx(-0.512)
    triangles = gmv.functional(lambda w: (w @ w * w).mean() / len(w))
    with torch.no_grad():
        found = quickly(triangles - E, blocks=4)
    assert found.objective.item() == pytest.approx(-0.5)
    assert found.width.values.tolist() == [0.25] * 4
    with pytest.raises(ValueError, match="Pass blocks="):
        quickly(triangles)


@pytest.mark.parametrize(
    ("objective", "options", "message"),
    [
        (gmv.triangle, {}, "parentheses"),
        (T, {"subject_to": E}, "must list pairs"),
        (T, {"subject_to": [E, T]}, "must be one number|real numbers"),
        (T, {"subject_to": [(0.5, E)]}, r"subject_to\[0\] must be a pair"),
        (T, {"subject_to": [(E, (0.1, 0.2, 0.3))]}, "must be a pair"),
        (T, {"subject_to": [(E, (0.7, 0.6))]}, "Exchange"),
        (T, {"subject_to": [(E, np.nan)]}, "finite"),
        (T, {"blocks": 0}, "blocks must"),
        (T, {"starts": 0.5}, "starts must"),
        (H, {"box": (-1, 1)}, "holds -1"),
        ((E - 2) ** 0.5, {}, "not finite"),
        (T / E, {"subject_to": [(E, 0)], "starts": 2}, "not finite at any"),
        (-1 / E, {"starts": 4}, "no minimum"),
    ],
)
def test_mistakes(objective, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        quickly(objective, **options)
