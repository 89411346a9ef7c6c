"""Cases that other libraries got wrong, through every entry point to which each applies."""

import contextlib
import tracemalloc
from functools import partial
from types import SimpleNamespace

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import torch
import torchsde
import xarray as xr

import graphon_mv as gmv

from reference import turan

SCHEMES = "bridge", "mirror", "projection"
MATRIX = np.array([[0, 1, 1], [1, 0, 0], [1, 0, 1]])


def particles(scheme, problem, times, dt=0.1, rng=0, particles=64):
    settings = {"particles": particles, "replicas": 4, "dt": dt, "rng": rng}
    return gmv.simulate_limit(problem, times, scheme=scheme, **settings)


def finite(scheme, problem, times, dt=0.1, rng=0, n=3):
    return gmv.pnsgd(problem, times, n=n, step=dt, scheme=scheme, rng=rng)


PARTICLES = {f"limit-{s}": partial(particles, s) for s in (*SCHEMES, "torchsde")}
FINITE = {f"pnsgd-{s}": partial(finite, s) for s in SCHEMES}
RANDOM = PARTICLES | FINITE
TIMED = RANDOM | {
    "fokker_planck": partial(gmv.solve_fokker_planck, tolerance=1e-4),
    "flow": gmv.gradient_flow,
}
ENGINES = TIMED | {"stationary": lambda problem, times: gmv.stationary(problem)}


def each(table):
    return pytest.mark.parametrize("engine", table.values(), ids=table)


def kernels(result):
    return result["gamma" if "gamma" in result else "weights"].to_numpy()


def drifting(drift, start, sigma, box=(-1, 1)):
    return gmv.Problem(-drift * gmv.edge(), start, sigma=sigma, box=box)


def by_torchsde(problem, steps=5, dt=0.1, particles=64):
    """X at every step, of shape (time, cells, particles)."""
    sde = gmv.as_sde(problem, particles=particles, rng=0)
    bm = torchsde.BrownianInterval(0, steps * dt, sde.y0.shape, sde.y0.dtype, entropy=0, dt=dt)
    ts = dt * torch.arange(steps + 1, dtype=torch.float64)
    return sde.values(torchsde.sdeint(sde, sde.y0, ts, bm=bm, method="euler", dt=dt)).numpy()


def by_sdeint(scheme, problem, steps=5, dt=0.1, n=3, rng=0):
    sde = SimpleNamespace(
        noise_type="diagonal",
        sde_type="ito",
        f=lambda t, y: -problem.objective.derivative(y.view(-1, 1, 1)).view_as(y),
        g=lambda t, y: torch.full_like(y, problem.sigma),
    )
    y0 = np.full((n, n), problem.initial.graphon.mean())
    settings = {"box": problem.box, "scheme": scheme, "dt": dt, "rng": rng}
    return gmv.sdeint(sde, y0, dt * np.arange(steps + 1), **settings).numpy()


def by_optimizer(scheme, problem, steps=5, dt=0.1, n=3, rng=0):
    w = torch.tensor(gmv.sample_matrix(problem.initial, n, labels="grid"), requires_grad=True)
    settings = {"sigma": problem.sigma, "box": problem.box, "scheme": scheme, "rng": rng}
    optimizer, path = gmv.optim.PNSGD([w], dt, **settings), []
    for _ in range(steps):
        optimizer.zero_grad()
        problem.objective(w).backward()
        optimizer.step()
        path.append(w.detach().clone())
    return torch.stack(path).numpy()


SEEDED_LOOPS = {
    f"{loop.__name__}-{s}": partial(loop, s) for loop in (by_sdeint, by_optimizer) for s in SCHEMES
}
LOOPS = SEEDED_LOOPS | {"as_sde": by_torchsde}
ON_A_WALL = [drifting(5, 1, sigma=1), drifting(-5, -1, sigma=1)]
ENTROPY = gmv.Problem(gmv.entropy() - gmv.edge(), 0.01, sigma=0.5, box=(0.01, 0.99))


@each(ENGINES)
@pytest.mark.parametrize("problem", [*ON_A_WALL, ENTROPY], ids=["hi", "lo", "entropy"])
def test_a_start_on_a_wall_stays_in_the_box(engine, problem):
    values = kernels(engine(problem, [0, 0.1, 0.5]))
    assert problem.box[0] <= values.min() <= values.max() <= problem.box[1]


@each(LOOPS)
@pytest.mark.parametrize("problem", [*ON_A_WALL, ENTROPY], ids=["hi", "lo", "entropy"])
def test_a_start_on_a_wall_stays_in_the_box_in_torch(engine, problem):
    values = engine(problem)
    assert problem.box[0] <= values.min() <= values.max() <= problem.box[1]


@each({k: v for k, v in ENGINES.items() if k not in (*FINITE, "flow", "limit-projection")})
def test_noise_that_crosses_the_box_leaves_the_uniform_law(engine):
    problem = drifting(0, 0, sigma=10)
    sized = {"dt": 1, "particles": 1024} if engine in PARTICLES.values() else {}
    result = engine(problem, 1, **sized)
    assert result.gamma.item() == pytest.approx(0, abs=4.5 / np.sqrt(3 * 4096))
    assert result.variance.item() == pytest.approx(1 / 3, abs=4.5 * 0.3 / 64)


@pytest.mark.parametrize("scheme", ["bridge", "mirror"])
def test_a_matrix_step_that_crosses_the_box_leaves_the_uniform_law(scheme):
    problem, upper = drifting(0, 0, sigma=10), np.triu_indices(64)
    for values in (
        kernels(finite(scheme, problem, 1, dt=1, n=64))[-1][upper],
        by_optimizer(scheme, problem, steps=1, dt=1, n=64)[-1][upper],
        by_sdeint(scheme, problem, steps=1, dt=1, n=64)[-1][upper],
        by_torchsde(problem, steps=1, dt=1, particles=2080)[-1],
    ):
        assert np.abs(values).max() <= 1
        assert values.var() == pytest.approx(1 / 3, abs=4.5 * 0.3 / np.sqrt(2080))


@each({k: v for k, v in TIMED.items() if k != "fokker_planck"})
def test_without_noise_the_wall_takes_up_the_drift(engine):
    result = engine(drifting(1, 0, sigma=0), 3)
    np.testing.assert_allclose(kernels(result), 1, atol=1e-6)
    if "local_time_hi" in result:
        assert result.local_time_hi.item() == pytest.approx(2, abs=1e-6)


@each(LOOPS)
def test_without_noise_the_wall_holds_in_torch(engine):
    np.testing.assert_allclose(engine(drifting(1, 0, sigma=0), steps=30)[-1], 1, atol=1e-6)


@each(RANDOM)
@pytest.mark.parametrize("dt", [0.1, np.float32(0.01), torch.tensor(0.01)])
def test_no_sliver_step(engine, dt):
    result = engine(drifting(1, 0, sigma=0, box=(-5, 5)), 1, dt=dt)
    steps = result.attrs["steps"] if "gamma" in result else result.iteration.item()
    assert steps == round(1 / float(dt))
    np.testing.assert_allclose(kernels(result), 1, atol=1e-9)


@each(TIMED)
def test_every_form_of_times_gives_the_same(engine):
    problem = turan(0.3)
    plain = engine(problem, [0, 0.1, 0.2, 0.3])
    for times in (
        torch.linspace(0, 0.3, 4),
        pd.Series([0, 0.1, 0.2, 0.3]),
        tuple(torch.linspace(0, 0.3, 4, requires_grad=True)),
    ):
        assert engine(problem, times).identical(plain)
    assert gmv.compare(engine(problem, 0.1 * 3), plain).sizes["time"] == 1
    for times in [0.2, 0.1], [0.1, 0.1], [-0.1, 0.1]:
        with pytest.raises(ValueError, match="times must"):
            engine(problem, times)


@each({k: v for k, v in TIMED.items() if k not in (*FINITE, "flow")})
def test_the_limit_steps_onto_a_saved_time(engine):
    sized = {"particles": 4096} if engine in PARTICLES.values() else {}
    result = engine(drifting(0, 0, sigma=1, box=(-2, 2)), [0.05, 0.1], **sized)
    np.testing.assert_allclose(result.variance.squeeze(), [0.05, 0.1], rtol=4.5 * np.sqrt(2) / 128)


def global_state():
    legacy = np.random.get_state()  # noqa: NPY002
    generators = torch.get_rng_state().tolist(), legacy[1].tolist(), legacy[2]
    return generators, torch.get_default_dtype(), torch.get_num_threads(), torch.is_grad_enabled()


@each(
    {k: lambda p, rng, run=v: kernels(run(p, 0.2, rng=rng)) for k, v in RANDOM.items()}
    | SEEDED_LOOPS
)
def test_seeds(engine):
    before, run = global_state(), partial(engine, turan(0.5))
    assert np.array_equal(run(rng=1), run(rng=1))
    assert not np.array_equal(run(rng=1), run(rng=1 + 2**32))
    assert global_state() == before
    with pytest.raises(TypeError, match="rng must be"):
        run(rng=torch.Generator())


def forms_of_the_matrix():
    frozen = MATRIX.astype(float)
    frozen.flags.writeable = False
    named = pd.DataFrame(MATRIX, list("abc"), list("abc"))
    tracked = torch.tensor(MATRIX, dtype=torch.float32, requires_grad=True)
    return MATRIX, MATRIX > 0, frozen.T, tracked, named[list("cab")], nx.from_numpy_array(MATRIX)


@each({k: ENGINES[k] for k in ("limit-bridge", "pnsgd-projection", "fokker_planck", "flow")})
def test_every_form_of_a_matrix_is_the_same_start(engine):
    plain = engine(turan(MATRIX.astype(float), sigma=0.5), 0.2)
    for form in forms_of_the_matrix():
        assert engine(turan(form, sigma=0.5), 0.2).equals(plain)


def test_every_form_of_a_matrix_has_the_same_distances():
    for form in forms_of_the_matrix():
        assert gmv.cut_norm(form).upper == pytest.approx(5 / 9)
        assert gmv.cut_distance(form, 0).upper == pytest.approx(5 / 9)
        assert gmv.delta2(form, MATRIX[::-1, ::-1]).upper == 0
        assert gmv.compare(form, MATRIX, align=False).l2 == 0
    assert MATRIX.sum() == 5


@pytest.mark.parametrize(
    "entry",
    [
        turan,
        gmv.triangle(),
        gmv.triangle().derivative,
        partial(gmv.cut_distance, 0.5),
        partial(gmv.delta2, 0.5),
        partial(gmv.compare, 0.5),
        partial(gmv.sample_matrix, n=4),
    ],
)
def test_bad_matrices_are_named(entry):
    for matrix, fault in (
        ([[0, 1], [0.5, 0]], r"not symmetric: \[0, 1\] is 1"),
        ([[0, 1], [1, np.nan]], r"\[1, 1\] is nan"),
        (np.zeros((2, 3)), r"square.*\(2, 3\)"),
        (nx.DiGraph([(0, 1)]), "directed"),
    ):
        with pytest.raises(ValueError, match=fault):
            entry(matrix)
    entry([[0, 0.3], [0.3 + 1e-8, 0]])


@each(ENGINES)
def test_a_saved_result_replays_compares_and_starts_a_run(engine, tmp_path):
    problem = turan(MATRIX, sigma=0.5)
    for rng in (None, 2**100) if engine in RANDOM.values() else (0,):
        seeded = {"rng": rng} if engine in RANDOM.values() else {}
        result = engine(problem, [0.1, 0.2], **seeded)
        gmv.save(result, tmp_path / "result.nc")
        loaded = gmv.load(tmp_path / "result.nc")
        assert loaded.identical(result)
        if seeded:
            assert engine(problem, [0.1, 0.2], rng=loaded.attrs["seed"]).identical(result)
    last = kernels(result).reshape(-1, 3, 3)[-1]
    np.testing.assert_allclose(kernels(gmv.gradient_flow(turan(loaded), 0))[0], last, atol=2e-3)
    halves = gmv.StepGraphon([[1, 0], [0, 1]])
    gap = last.repeat(2, 0).repeat(2, 1) - halves.values.repeat(3, 0).repeat(3, 1)
    assert np.ravel(gmv.compare(loaded, halves).l2)[-1] == pytest.approx(np.sqrt((gap**2).mean()))


@contextlib.contextmanager
def float64_by_default():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@each({k: v for k, v in ENGINES.items() if not k.endswith(("mirror", "-projection"))})
def test_torchs_modes_change_nothing(engine):
    def run():
        scale = torch.tensor(0.5, requires_grad=True)
        degrees = gmv.functional(lambda w: scale * w.mean(0).square().mean())
        objective = gmv.triangle() + degrees + gmv.entrywise(torch.cos)
        return engine(gmv.Problem(objective, MATRIX[:2, :2], sigma=1, box=(0, 1)), 0.2)

    plain = run()
    for mode in torch.no_grad, torch.inference_mode, float64_by_default:
        with mode():
            assert run().equals(plain), mode


def test_a_functional_may_hold_data_made_in_inference_mode():
    with torch.inference_mode():
        data = torch.tensor(MATRIX, dtype=torch.float64)
        slope = gmv.functional(lambda w: (w * data).mean()).derivative(np.eye(3))
    np.testing.assert_allclose(slope, MATRIX)


def test_the_memory_of_a_finite_run_follows_its_saves():
    def peak(step):
        tracemalloc.start()
        gmv.pnsgd(drifting(1, 0, sigma=1), [0, 0.5, 1], n=3, step=step, rng=0)
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    peak(0.5)
    assert peak(2e-5) < peak(0.5) + 100_000  # A float for each step would add 400,000.


def test_a_finite_run_records_what_it_observed():
    run = gmv.pnsgd(turan(), 0, n=3, step=1, observe={"t": gmv.cycle(4), "top": torch.max})
    assert (run.attrs["observe"], run.attrs["keep_weights"]) == ("t=cycle(4), top=max", 1)


def test_the_optimizer_may_step_in_and_out_of_inference_mode():
    def last(first_mode):
        w = torch.full((3, 3), 0.5, requires_grad=True)
        optimizer = gmv.optim.PNSGD([w], sigma=0.2, box=(0, 1), lr=1, rng=0)
        gmv.triangle()(w).backward()
        for mode, lr in (first_mode, 0.1), (torch.no_grad, 0.05):
            optimizer.param_groups[0]["lr"] = lr
            with mode():
                optimizer.step()
        return w

    assert torch.equal(last(torch.inference_mode), last(torch.no_grad))


@each({k: ENGINES[k] for k in ("limit-bridge", "fokker_planck", "flow", "stationary")})
def test_a_squeezed_result_is_a_start_but_has_no_size(engine):
    result = engine(turan(0.5), 0.2).squeeze()
    assert gmv.gradient_flow(turan(result), 0).gamma.item() == pytest.approx(result.gamma.item())
    with pytest.raises(TypeError, match="n is required"):
        gmv.pnsgd(turan(engine(turan(MATRIX, sigma=0.5), 0.2)), 1, step=0.1)


@pytest.mark.parametrize("replicas", [None, 2])
@pytest.mark.parametrize("labels", ["grid", "random", [0.1, 0.15, 0.2, 0.9]])
def test_going_on_with_the_same_settings_keeps_the_vertices(labels, replicas):
    settings = {"n": 4, "step": 0.1, "replicas": replicas, "rng": 0}
    whole = gmv.pnsgd(turan(sigma=0), [0.1, 0.2, 0.5], labels=labels, **settings)
    first = turan(whole.isel(time=[1, 0]), sigma=0)
    for again in labels, "grid":
        rest = gmv.pnsgd(first, 0.3, labels=again, **settings)
        np.testing.assert_array_equal(rest.weights.isel(time=-1), whole.weights.isel(time=-1))
        np.testing.assert_array_equal(rest.label, whole.label)
    with pytest.raises(ValueError, match="labels differ"):
        gmv.pnsgd(first, 0.3, labels=[0.1, 0.2, 0.3, 0.4], **settings)


def test_going_on_with_the_same_seed_draws_new_noise():
    """Three legs with the same noise would have variance 9, and not 3."""
    run = 0
    for _ in range(3):
        run = gmv.pnsgd(drifting(0, run, sigma=1, box=(-50, 50)), 1, n=64, step=0.5, rng=0)
    entries = kernels(run)[0][np.triu_indices(64)]
    assert entries.var() == pytest.approx(3, rel=4.5 * np.sqrt(2 / entries.size))


def test_names_and_widths_on_a_matrix_are_read():
    table = pd.DataFrame([[0.9, 0.1], [0.1, 0.9]], index=[0, 1], columns=["1", "0"])
    np.testing.assert_array_equal(gmv.StepGraphon(table).values, [[0.1, 0.9], [0.9, 0.1]])
    with pytest.raises(ValueError, match="another order than its rows"):
        gmv.triangle()(xr.DataArray(table))
    kernel = gmv.gradient_flow(turan(gmv.StepGraphon(MATRIX, [0.2, 0.3, 0.5])), 0).gamma[0]
    for read in gmv.StepGraphon, gmv.block_model:
        np.testing.assert_allclose(read(kernel).widths, [0.2, 0.3, 0.5])


def test_every_form_of_an_edge_list_is_the_same_motif():
    edges = torch.tensor([[0, 1], [1, 2], [2, 0]])
    table = pd.DataFrame(edges.numpy(), columns=["to", "by"])
    for form in edges, list(edges), zip(*edges.T, strict=True), table:
        assert gmv.hom_density(form)(MATRIX) == pytest.approx(gmv.triangle()(MATRIX))


def test_a_folder_that_does_not_exist_yet_is_not_taken_for_a_file(tmp_path):
    with pytest.raises(ValueError, match="is a folder"):
        gmv.save(gmv.gradient_flow(turan(0.5), 0), f"{tmp_path}/new/")


SMALL = partial(gmv.pnsgd, turan(), 0.1, n=3, step=0.1)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: gmv.Problem(gmv.triangle, 0, sigma=0, box=(0, 1)), "parentheses"),
        (lambda: SMALL(observe={"t": gmv.triangle}), r"observe\['t'\].*parentheses"),
        (lambda: SMALL(observe={"t": np.mean}), r"observe\['t'\].*W.numpy"),
        (lambda: SMALL(gradient=lambda w: w.astype(float)), "gradient.*W.numpy"),
        (lambda: SMALL(gradient=lambda w: None), "gradient's result must hold real numbers"),
        (lambda: SMALL(noise="normal"), r"got 'normal'\.$"),
        (lambda: torch.ones(2, requires_grad=True) * gmv.edge(), "coefficient.*one number"),
        (lambda: SMALL(dt=0.1), "'dt'"),
        (lambda: turan(sigma=gmv.ripple), "sigma.*got the graphon"),
        (lambda: turan(sigma=gmv.block_model(MATRIX)), "sigma.*got the graphon"),
        (lambda: turan(sigma=MATRIX), "sigma.*got the graphon"),
        (lambda: turan(sigma=lambda t, gamma: gamma.astype(float)), "sigma.*torch tensors"),
        (lambda: turan(lambda x, y: MATRIX[x, y]), "initial must be a function of 2 NumPy"),
        (lambda: turan(lambda x, y: torch.exp(-x, y)), "initial must be a function of 2 NumPy"),
        (lambda: turan("limit.nc"), r"initial.*load\(path\)"),
        (lambda: gmv.compare("limit.nc", 0.5), r"a must.*load\(path\)"),
    ],
)
def test_a_mistake_gets_one_clear_line(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message) as caught:
        mistake()
    assert "\n" not in str(caught.value)
