import gc
import weakref

import numpy as np
import pytest
import torch

import graphon_mv as gmv
from graphon_mv.graphons.starts import as_law
from graphon_mv.limit.probe.refusals import refuse_along_path, refuse_hidden_entrywise_terms


def triangles(w):
    return torch.trace(w @ w @ w) / len(w) ** 3


def squares(w):
    return ((w @ w / len(w)) ** 2).mean()


def cliques(w):
    return torch.einsum("ab,ac,ad,bc,bd,cd->", w, w, w, w, w, w) / len(w) ** 4


def labels(w):
    return (torch.arange(len(w), dtype=w.dtype) + 0.5) / len(w)


def regression(w, inputs):
    return ((w @ inputs / len(w) - torch.sin(3 * inputs)) ** 2).mean()


def smooth_regression(w):
    return regression(w, torch.cos(3 * labels(w)[:, None] * torch.arange(4)))


def rough_regression(w, seed=0, columns=5):
    """Independent data at each vertex, whose response to noise falls only like 1/n."""
    return regression(
        w, torch.randn(len(w), columns, generator=torch.Generator().manual_seed(seed))
    )


def blocky_regression(w):
    data = torch.randn(32, 3, generator=torch.Generator().manual_seed(0))
    return regression(w, data.repeat_interleave(len(w) // 32, dim=0))


def problem(objective=None, sigma=0.2, box=(0, 1), initial=None):
    objective = gmv.edge() if objective is None else objective
    return gmv.Problem(
        objective, sum(box) / 2 if initial is None else initial, sigma=sigma, box=box
    )


def probe(*arguments, **keywords):
    refuse_hidden_entrywise_terms(problem(*arguments, **keywords))


HONEST = {
    "edge": lambda w: w.mean(),
    "triangle": triangles,
    "square": squares,
    "centred square": lambda w: squares(w - w.mean()),
    "clique": cliques,
    "float32": lambda w: squares(w.float()) - triangles(w.float()),
    "penalty": lambda w: 50 * (w.mean() - 0.5) ** 2 + 50 * (triangles(w) - 0.1) ** 2,
    "hinge": lambda w: max(0, w.mean() - 0.6) ** 2,
    "degrees": lambda w: (w.mean(1) ** 4).mean(),
    "largest degree": lambda w: w.mean(1).max(),
    "eigenvalue": lambda w: torch.linalg.eigvalsh(w)[-1] / len(w),
    "our objectives": lambda w: gmv.cycle(5)(w).exp(),
    "weighted": lambda w: (w * (labels(w)[:, None] - labels(w)).abs()).mean(),
    "a community": lambda w: (w * (labels(w) < 0.3) * (labels(w)[:, None] < 0.3)).mean() ** 2,
    "linspace": lambda w: regression(w, torch.linspace(0, 1, len(w))),
    "smooth regression": smooth_regression,
    "rough regression": rough_regression,
    "blocky regression": blocky_regression,
}

HIDDEN = {
    "square": lambda w: (w**2).mean(),
    "quartic": lambda w: triangles(w) + 0.01 * (w**4).mean(),
    "under a large term": lambda w: 1000 * triangles(w) + 0.001 * (w**2).mean(),
    "float32": lambda w: triangles(w.float()) + 0.01 * (w.float() ** 4).mean(),
    "kink": lambda w: triangles(w) + 0.01 * (w - 0.37).abs().mean(),
    "hinge": lambda w: triangles(w) + ((w - 0.9).relu() ** 2).mean(),
    "wave": lambda w: triangles(w) + 1e-4 * torch.sin(20 * w).mean(),
    "double edge": lambda w: (w * w * (w @ w)).mean() / len(w),
    "variance": lambda w: w.var(correction=0),
    "when dense": lambda w: (w.mean() - 0.7).relu() * (w**2).mean(),
    "our entropy": lambda w: gmv.entropy()((w + 9) / 200),
    "ridge, smooth data": lambda w: smooth_regression(w) + 0.01 * (w**2).mean(),
    "ridge, rough data": lambda w: rough_regression(w) + 0.01 * (w**2).mean(),
    "ridge, one column": lambda w: rough_regression(w, columns=1) + 0.01 * (w**2).mean(),
    "ridge, wide data": lambda w: 5 * rough_regression(w, columns=200) + 0.01 * (w**2).mean(),
    "ridge, blocky data": lambda w: blocky_regression(w) + 0.01 * (w**2).mean(),
}

UNSCALED = {
    "sum": lambda w: w.sum(),
    "a little of the sum": lambda w: triangles(w) + 1e-6 * w.sum(),
    "only the value": lambda w: w.sum().log(),
    "vanishing": lambda w: triangles(w) / len(w),
    "trace": lambda w: w.trace() / len(w),
    "no diagonal": lambda w: w.triu(1).sum() / len(w) ** 2,
    "sample variance": lambda w: w.mean(1).var(),
    "regression, summed": lambda w: rough_regression(w) * len(w),
    "regression, vanishing": lambda w: smooth_regression(w) / len(w),
    "regression and a trace": lambda w: smooth_regression(w) + 0.01 * w.trace() / len(w),
}


@pytest.mark.parametrize("box", [(0, 1), (-1, 1), (100, 101)], ids=str)
@pytest.mark.parametrize("name", HONEST)
def test_functions_of_the_graphon_pass(name, box):
    lo = box[0] if name in ("our objectives", "rough regression") else 0
    probe(gmv.functional(lambda w: HONEST[name](w - lo)), box=box)


@pytest.mark.parametrize("name", HIDDEN)
def test_hidden_terms_are_refused(name):
    with pytest.raises(ValueError, match=r"single entries.*entrywise\(\) or to features="):
        probe(gmv.functional(HIDDEN[name]))


@pytest.mark.parametrize("name", UNSCALED)
def test_functions_of_the_number_of_cells_are_refused(name):
    with pytest.raises(ValueError, match="every cell is split"):
        probe(gmv.functional(UNSCALED[name]))


@pytest.mark.parametrize("box", [(-1000, 1000), (0, 1e-3), (100, 101)], ids=str)
def test_the_probe_follows_the_box(box):
    with pytest.raises(ValueError, match="single entries"):
        probe(gmv.functional(HIDDEN["square"]), box=box)


def test_each_term_is_probed_on_its_own():
    ridge = gmv.functional(HIDDEN["square"])
    with pytest.raises(ValueError, match="single entries"):
        probe((1e9 * gmv.functional(rough_regression) + 1e-9 * ridge) ** 2)
    probe(gmv.triangle() + ridge.at_mean())


def test_features_are_the_remedy_but_can_hide_terms_too():
    probe(gmv.functional(lambda w, w2: rough_regression(w) + 0.01 * w2.mean(), features=[1, 2]))
    probe(gmv.functional(triangles, features=[torch.exp]))
    with pytest.raises(ValueError, match="single entries"):
        probe(gmv.functional(lambda w, w2: (w * w2).mean(), features=[1, 2]))


@pytest.mark.parametrize(
    "sigma",
    [
        lambda t, gamma: 0.3 / (1 + t),
        lambda t, gamma: 1 - t / 2,
        lambda t, gamma: [0.3, 0.2][int(t)],
        lambda t, gamma: torch.sqrt(0.6 - gamma.mean()),
        lambda t, gamma: 0.1 + triangles(gamma.float()),
        lambda t, gamma: 0.1 + gamma.mean(0) * gamma.mean(0)[:, None],
        lambda t, gamma: 0.1 + gamma @ gamma / len(gamma),
        lambda t, gamma: labels(gamma) + labels(gamma)[:, None],
    ],
)
def test_noise_may_depend_on_time_and_averages(sigma):
    probe(sigma=sigma)


@pytest.mark.parametrize(
    ("sigma", "message"),
    [
        (lambda t, gamma: torch.sqrt(gamma * (1 - gamma)), "single entries.*averages"),
        (lambda t, gamma: 0.2 + 0.001 * gamma, "single entries"),
        (lambda t, gamma: 0.2 + 0.01 * (gamma**2).mean(), "single entries"),
        (lambda t, gamma: torch.where(gamma > 0.5, 0.2, 0.3), "single entries"),
        (lambda t, gamma: gamma.max(), "single entries"),
        (lambda t, gamma: 0.2 + t * gamma, "single entries"),
        (
            lambda t, gamma: gamma if t > 5 else 0.2,
            "sigma at t = [5-9].* depends on single entries",
        ),
        (lambda t, gamma: 0.01 * gamma.sum(), "every cell is split"),
        (lambda t, gamma: 0.2 + gamma.mean() * torch.eye(len(gamma)), "every cell is split"),
    ],
)
def test_noise_may_not_depend_on_entries(sigma, message):
    with pytest.raises(ValueError, match=message):
        probe(sigma=sigma)


def test_functions_that_cannot_be_probed():
    target = torch.ones(7, 7)
    with pytest.raises(ValueError, match=r"any size, but for shape \(32, 32\).*at_mean"):
        probe(gmv.functional(lambda w: (w * target).mean()), initial=target)
    with pytest.raises(ValueError, match="sigma must work for a gamma of any size"):
        probe(sigma=lambda t, gamma: target, initial=target)
    with pytest.raises(ValueError, match=r"not finite.*Narrow the box"):
        probe(gmv.functional(lambda w: (w.mean() - 0.99).sqrt()))
    generator = torch.Generator().manual_seed(0)
    with pytest.raises(ValueError, match=r"another result each time.*gradient="):
        probe(gmv.functional(lambda w: regression(w, torch.randn(len(w), generator=generator))))


def test_a_function_of_the_labels_needs_more_than_the_blocks_of_the_start():
    labelled, plain = (problem(gmv.functional(fn)) for fn in (smooth_regression, triangles))
    with pytest.raises(ValueError, match="Pass resolution="):
        refuse_hidden_entrywise_terms(labelled, labelled.cells())
    refuse_hidden_entrywise_terms(labelled, labelled.cells(8))
    refuse_hidden_entrywise_terms(plain, plain.cells())


def test_the_verdict_is_remembered_without_keeping_the_problem():
    calls = []
    probed = problem(gmv.functional(lambda w: calls.append(len(w)) or w.mean()))
    refuse_hidden_entrywise_terms(probed)
    count, reference = len(calls), weakref.ref(probed)
    refuse_hidden_entrywise_terms(probed.replace(sigma=0), probed.cells(8))
    assert 0 < count == len(calls)
    del probed
    gc.collect()
    assert reference() is None


def test_sigma_is_probed_over_the_horizon_and_no_further():
    def windowed():
        return problem(sigma=lambda t, g: 0.2 + g * ((t - 4.3).abs() < 0.01) + g @ g / len(g))

    refuse_hidden_entrywise_terms(early := windowed(), horizon=4)
    refuse_hidden_entrywise_terms(early)
    with pytest.raises(ValueError, match=r"sigma at t = 4\.(29|3).* single entries"):
        refuse_hidden_entrywise_terms(windowed(), horizon=10)


def probe_path(probed, *levels, observed=()):
    gamma = np.array(levels)[:, None]
    refuse_along_path(probed, probed.cells(), np.arange(1.0, 1 + len(gamma)), gamma, observed)


def test_a_term_that_is_hidden_only_near_the_path():
    term = gmv.functional(lambda w: (0.05 - (w.mean() - 0.33).abs()).relu() * (w**2).mean())
    probe_path(problem(term), 0.6, 0.9)
    for start, levels in (0.33, [0.9]), (0.5, [0.1]):
        with pytest.raises(ValueError, match="single entries"):
            probe_path(problem(term, initial=start), *levels)


@pytest.mark.parametrize("name", HONEST)
def test_functions_of_the_graphon_pass_at_constants_and_walls(name):
    term = gmv.functional(HONEST[name])
    probed = problem(term)
    for level in 0.0, 0.6, 1.0:
        probe_path(probed.replace(initial=as_law(level)), level)


def test_observed_terms_and_subclasses_are_probed():
    class Ridge(gmv.Objective):
        def evaluate(self, kernels):
            return kernels.mean(kernels.like**2)

        def add_partials(self, kernels, weight, partials):
            partials.add(self.features[0], weight, 2 * kernels.like)

    for term in Ridge(), gmv.functional(HIDDEN["square"]):
        with pytest.raises(ValueError, match="single entries"):
            refuse_hidden_entrywise_terms(problem(), observed=[gmv.edge() + term])
        probe(term.at_mean())


def test_the_engines_probe_along_their_path_and_accept_an_honest_subclass():
    class DegreeSquares(gmv.Objective):
        def evaluate(self, kernels):
            return kernels.integrate(kernels.integrate(kernels.like).mT ** 2)

        def add_partials(self, kernels, weight, partials):
            degrees = kernels.integrate(kernels.like)
            partials.add(self.features[0], weight, degrees + degrees.mT)

    start = gmv.StepGraphon([[0.2, 0.7], [0.7, 0.4]], [2**-0.5, 1 - 2**-0.5])
    ours, theirs = (
        gmv.gradient_flow(problem(term, initial=start), 0.1)
        for term in (gmv.star(2), DegreeSquares())
    )
    np.testing.assert_allclose(theirs.gamma, ours.gamma, atol=1e-6)
    gate = gmv.functional(lambda w: (0.05 - (w.mean() - 0.33).abs()).relu() ** 2 * (w**2).mean())
    with pytest.raises(ValueError, match="single entries"):
        gmv.gradient_flow(problem(gmv.edge() + gate, initial=0.43), 0.1, tolerance=1e-3)
