"""Every entry point, on a small input and a large one, away from the tuned workload."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import networkx as nx
import numpy as np
import torch
from matplotlib.figure import Figure
from timing import once

import graphon_mv as gmv

Job = Callable[[], object]
#: A name, what its size counts, the job at a size, and a small and a large size.
Entry = tuple[str, str, Callable[[int], Job], tuple[int, int]]

TURAN = gmv.triangle() - gmv.edge()
PENALISED = gmv.entropy() + 50 * (gmv.edge() - 0.5) ** 2 + 50 * (gmv.triangle() - 0.1) ** 2
MOTIFS = gmv.cycle(4) + gmv.star(3) + gmv.cycle(5) - gmv.edge()
OWN = gmv.functional(lambda w: (w @ w * w).mean() / len(w) - w.mean())


def problem(objective: object, initial: object, sigma: object = 0.3) -> gmv.Problem:
    return gmv.Problem(objective, initial, sigma=sigma, box=(0.01, 0.99))


def inside(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return 0.1 + 0.8 * gmv.ripple(x, y)


@cache
def noise(n: int, seed: int = 0) -> np.ndarray:
    return gmv.sample_matrix(gmv.Quantile(lambda u, x, y: 2 * u - 1), n, rng=seed)


def unequal(size: int) -> gmv.StepGraphon:
    return gmv.block_model(0.5 + 0.4 * noise(size), sizes=np.arange(1, size + 1))


def limit_jobs() -> Iterator[Entry]:
    variants = {
        "triangle − edge": problem(TURAN, inside),
        "C₄ + S₃ + C₅ − edge": problem(MOTIFS, inside),
        "entropy − edge": problem(gmv.entropy() - gmv.edge(), inside),
        "entropy + stiff penalties": problem(PENALISED, inside),
        "a functional": problem(OWN, inside),
        "sigma(t, gamma)": problem(TURAN, inside, lambda t, gamma: gamma.mean() / (1 + t)),
    }
    for engine in gmv.simulate_limit, gmv.solve_fokker_planck:
        for name, model in variants.items():
            yield (
                f"`{engine.__name__}`, {name}",
                "resolution",
                lambda m, e=engine, p=model: partial(e, p, [0.5, 1], resolution=m),
                (3, 21 if "entropy" in name else 45),
            )
        yield (
            f"`{engine.__name__}`, unequal blocks",
            "blocks",
            lambda m, e=engine: partial(e, problem(TURAN, unequal(m)), [0.5, 1]),
            (3, 45),
        )
    plain = variants["triangle − edge"]
    starts = {
        "a smooth start": inside,
        "a jump along a curve": lambda x, y: 0.1 + 0.8 * (x + y < 1),
    }
    for name, start in starts.items():
        yield (
            f"`solve_limit`, {name}",
            "digits",
            lambda k, s=start: partial(gmv.solve_limit, problem(TURAN, s), 1, tolerance=10.0**-k),
            (3, 6 if start is inside else 4),
        )
    particles = partial(gmv.simulate_limit, plain, 1, dt=0.05)
    yield (
        "20 steps, one cell",
        "particles",
        lambda p: partial(particles, resolution=1, particles=p, replicas=4),
        (10**5, 10**6),
    )
    yield (
        "20 steps, 16 particles",
        "resolution",
        lambda m: partial(particles, resolution=m, particles=16),
        (160, 512),
    )
    yield (
        "`solve_fokker_planck`, tolerance 10⁻⁵",
        "resolution",
        lambda m: partial(gmv.solve_fokker_planck, plain, [0.5, 1], resolution=m, tolerance=1e-5),
        (160, 512),
    )
    yield (
        "`gradient_flow`",
        "resolution",
        lambda m: partial(gmv.gradient_flow, plain, [1, 4], resolution=m),
        (8, 128),
    )
    yield (
        "`stationary`",
        "resolution",
        lambda m: partial(gmv.stationary, plain, resolution=m),
        (8, 64),
    )
    for tool in gmv.free_energy, gmv.velocity:
        yield (
            f"`{tool.__name__}`",
            "resolution",
            lambda m, f=tool: partial(f, plain, gmv.solve_fokker_planck(plain, 1, resolution=m)),
            (8, 64),
        )


def finite_jobs() -> Iterator[Entry]:
    plain = problem(TURAN, inside)
    variants = {
        "float64": (plain, {}),
        "bridge": (plain, {"scheme": "bridge"}),
        "batch=4, C₄ + S₃ + C₅ − edge": (problem(MOTIFS, inside), {"batch": 4}),
        "entropy + stiff penalties": (problem(PENALISED, inside), {}),
        "a functional": (problem(OWN, inside), {}),
        "sigma(t, gamma)": (problem(TURAN, inside, lambda t, w: w.mean() / (1 + t)), {}),
    }
    for name, (model, options) in variants.items():
        yield (
            f"`pnsgd`, 100 steps, {name}",
            "n",
            lambda n, p=model, o=options: partial(gmv.pnsgd, p, 0.1, n=n, step=1e-3, **o),
            (37, 601),
        )
    yield "`pnsgd`, no steps", "n", lambda n: partial(gmv.pnsgd, plain, 0, n=n, step=1), (37, 2048)
    yield (
        "`pnsgd`, 100 steps, n = 16",
        "replicas",
        lambda r: partial(gmv.pnsgd, plain, 0.1, n=16, step=1e-3, replicas=r, keep_weights=False),
        (1000, 10_000),
    )
    yield "`optim.PNSGD`, 100 steps", "n", optimiser_steps, (37, 601)
    sde = SimpleNamespace(
        noise_type="diagonal", sde_type="ito", f=lambda t, y: -y, g=lambda t, y: torch.ones_like(y)
    )
    yield (
        "`sdeint`, 100 steps",
        "paths",
        lambda k: partial(gmv.sdeint, sde, torch.zeros(k, 1), [0, 1], box=(-1, 1), dt=0.01),
        (100, 10**6),
    )
    yield (
        "`convergence_study`",
        "largest n",
        lambda n: partial(gmv.convergence_study, plain, [0.5, 1], sizes=[n // 4, n // 2, n]),
        (64, 512),
    )
    yield "`step_study`", "n", lambda n: partial(gmv.step_study, plain, 1, n=n), (8, 64)
    yield (
        "`chaos_study`",
        "largest n",
        lambda n: partial(gmv.chaos_study, plain, 1, sizes=[n // 2, n]),
        (8, 64),
    )
    yield (
        "`coupling_study`",
        "largest n",
        lambda n: partial(gmv.coupling_study, plain, 1, sizes=[n // 2, n], steps=[1 / 16, 1 / 64]),
        (8, 64),
    )
    yield (
        "`resolution_study`",
        "finest",
        lambda m: partial(gmv.resolution_study, plain, 1, resolutions=[m // 4, m // 2, m]),
        (16, 128),
    )
    yield (
        "`sweep` of a trivial function",
        "points",
        lambda k: partial(gmv.sweep, lambda a: a, {"a": range(k)}),
        (10, 1000),
    )


def further_jobs() -> Iterator[Entry]:
    """General equations, the linearised equation, networks and extremal problems."""
    general = gmv.Problem(
        None,
        inside,
        drift=lambda t, x, gamma: x * (1 - x) * (1 - 3 * gamma @ gamma / len(gamma)),
        sigma=lambda t, x, gamma: 0.4 * (x * (1 - x)).sqrt(),
        box=(0, 1),
    )

    def on_cells(engine: Callable[..., object]) -> Callable[[int], Job]:
        return lambda m: partial(engine, general, 1, resolution=m)

    def gradient(m: int) -> Job:
        model = problem(TURAN, inside, torch.tensor(0.3, requires_grad=True))
        return lambda: gmv.differentiable_limit(model, 1, resolution=m).mean().backward()

    def variances(m: int) -> Job:
        return partial(
            gmv.fluctuations, problem(TURAN, unequal(m)), 1, observe={"t": gmv.triangle()}
        )

    def rates(m: int) -> Job:
        model = problem(TURAN, gmv.complete_multipartite(m).values * 0.9 + 0.05, 0.1)
        return partial(gmv.stability, model, gmv.stationary(model))

    def clique(k: int) -> Job:
        return partial(gmv.minimize, gmv.clique(k), subject_to=[(gmv.edge(), 0.82)], rng=0)

    x = np.random.default_rng(0).normal(size=(200, 5))
    net = gmv.nn.mlp(x, np.sin(x[:, 0] + x[:, 1]))
    for engine in gmv.solve_limit, gmv.simulate_limit:
        yield f"`{engine.__name__}`, any equation", "resolution", on_cells(engine), (7, 70)
    run = partial(gmv.pnsgd, general, 0.1, step=1e-3)
    yield "`pnsgd`, 100 steps, any equation", "n", lambda n: partial(run, n=n), (37, 601)
    yield "`differentiable_limit`, and back", "resolution", gradient, (7, 70)
    yield "`fluctuations`", "blocks", variances, (7, 70)
    yield "`stability`", "blocks", rates, (2, 5)
    yield "`minimize`, a clique", "vertices", clique, (3, 5)
    yield (
        "`nn.limit`",
        "labels",
        lambda n: partial(gmv.nn.limit, net, 2, widths=n, rng=0),
        (10, 100),
    )
    train = partial(gmv.nn.train, net, 2, step=0.02, batch=32, rng=0)
    yield "`nn.train`, 100 steps", "width", lambda n: partial(train, widths=n), (100, 1000)


def optimiser_steps(n: int) -> Job:
    w = torch.zeros(n, n, requires_grad=True)
    w.grad = torch.zeros(n, n)
    optimiser = gmv.optim.PNSGD([w], 1e-3, sigma=1, box=(-1, 1))
    return lambda: [optimiser.step() for _ in range(100)]


def toolkit_jobs(folder: Path) -> Iterator[Entry]:
    @cache
    def run(n: int) -> object:
        return gmv.pnsgd(problem(TURAN, inside), [0.1, 0.2], n=n, step=0.1, rng=0)

    def drawn(plot: Callable[..., object], data: object, panels: int) -> None:
        figure = Figure()
        plot(data, ax=figure.subplots(1, panels))
        figure.savefig(folder / "figure.png")

    yield "`cut_norm`", "n", lambda n: partial(gmv.cut_norm, noise(n)), (512, 4096)
    for distance in gmv.cut_distance, gmv.delta2:
        yield (
            f"`{distance.__name__}`, unrelated",
            "n",
            lambda n, d=distance: partial(d, noise(n), noise(n + 1, 1)),
            (30, 300),
        )
    yield (
        "`cut_distance`, shuffled",
        "n",
        lambda n: partial(gmv.cut_distance, noise(n), noise(n)[::-1, ::-1]),
        (100, 1000),
    )
    yield "`compare`, 2 times", "n", lambda n: partial(gmv.compare, run(n), gmv.ripple), (37, 1001)
    yield "DR of K₄", "n", lambda n: partial(gmv.clique(4).derivative, noise(n)), (51, 512)
    yield "`sample_graph`", "n", lambda n: partial(gmv.sample_graph, gmv.ripple, n), (200, 2000)
    yield (
        "`from_networkx`",
        "n",
        lambda n: partial(gmv.from_networkx, nx.gnp_random_graph(n, 0.2, 0)),
        (200, 2000),
    )
    for tool in gmv.vertex_order, gmv.to_sparse, partial(gmv.coarsen, resolution=7):
        name = getattr(tool, "func", tool).__name__
        yield f"`{name}`", "n", lambda n, f=tool: partial(f, noise(n)), (200, 2000)
    yield (
        "`save` and `load`",
        "n",
        lambda n: lambda: (gmv.save(run(n), folder / "a.nc"), gmv.load(folder / "a.nc")),
        (37, 2048),
    )
    for plot, panels in (gmv.plot.kernel, 1), (gmv.plot.strip, 2), (gmv.plot.edge_triangle, 1):
        yield (
            f"`plot.{plot.__name__}`, saved",
            "n",
            lambda n, f=plot, k=panels: partial(drawn, f, run(n), k),
            (37, 2048),
        )


def entry_points(quick: bool, only: str = "") -> Iterator[list[str]]:
    """A row for each job: its name, its sizes and its seconds."""
    with tempfile.TemporaryDirectory() as folder:
        entries = *limit_jobs(), *finite_jobs(), *further_jobs(), *toolkit_jobs(Path(folder))
        for name, unit, job, sizes in entries:
            if only in name:
                job(sizes[0])()  # Imports and compiles.
                sizes = sizes[: 2 - quick]
                times = [f"{once(job(size)):.2g}" for size in sizes]
                yield [name, f"{unit} {' / '.join(f'{s:,}' for s in sizes)}", " / ".join(times)]


def new_processes(quick: bool) -> Iterator[list[str]]:
    """Seconds from the start of a process to its end: with the loops compiled, then without."""
    start = "import graphon_mv as g; p = g.Problem(-g.edge(), 0, sigma=1, box=(-1, 1)); "
    command = Path(sys.executable).with_name("graphon-mv")
    with tempfile.TemporaryDirectory() as folder:
        jobs = {
            "`import graphon_mv`": [sys.executable, "-c", "import graphon_mv"],
            "`import torch`, for scale": [sys.executable, "-c", "import torch"],
            "A first `simulate_limit`": [sys.executable, "-c", start + "g.simulate_limit(p, 1)"],
            "A first `pnsgd`": [sys.executable, "-c", start + "g.pnsgd(p, 1, n=8, step=0.1)"],
        }
        for name in () if quick else ("verify", "figures"):
            jobs[f"`graphon-mv {name}`"] = [command, name, "--out", Path(folder, name)]
        for name, arguments in jobs.items():
            spent = once(partial(subprocess.run, arguments, check=True, capture_output=True))
            yield [name, "a new process", f"{spent:.2g}"]
    yield from nothing_compiled(quick)


_TWO_BLOCKS = (
    "p = gmv.Problem(gmv.triangle() - gmv.edge(), gmv.block_model([[0.7, 0.1], [0.1, 0.9]]), "
    "sigma=0.25, box=(0, 1)); "
)
FIRST_CALLS = {
    "`pnsgd`, n = 16, 100 steps": _TWO_BLOCKS + "gmv.pnsgd(p, 1, n=16, step=0.01, rng=0)",
    "`simulate_limit`, two blocks": _TWO_BLOCKS + "gmv.simulate_limit(p, 1, rng=0)",
    "`sdeint`, 100 paths, 100 steps": (
        "import torch, types; sde = types.SimpleNamespace(noise_type='diagonal', sde_type='ito', "
        "f=lambda t, y: -y, g=lambda t, y: torch.ones_like(y)); "
        "gmv.sdeint(sde, torch.zeros(100, 1), [0, 1], box=(-1, 1), dt=0.01, rng=0)"
    ),
    "`nn.train`, width 32, 40 steps": (
        "import numpy; x = numpy.random.default_rng(0).random((100, 5)); "
        "gmv.nn.train(gmv.nn.mlp(x, x.sum(1)), 2, widths=32, step=0.05, rng=0)"
    ),
}


def nothing_compiled(quick: bool) -> Iterator[list[str]]:
    """Seconds for a whole process with an empty cache: by default, compiling at once, and again."""
    readme = (Path(__file__).parents[1] / "README.md").read_text()
    example = {"The README's example": readme.split("```python")[1].split("```")[0]}
    for name, program in (FIRST_CALLS if quick else example | FIRST_CALLS).items():
        with tempfile.TemporaryDirectory() as folder:
            command, times = [sys.executable, "-c", f"import graphon_mv as gmv\n{program}"], []
            run = partial(subprocess.run, command, cwd=folder, check=True, capture_output=True)
            for cache_name, at_once in ("first", ""), ("second", "1"), ("second", ""):
                cache_folder = str(Path(folder, cache_name))
                variables = {"NUMBA_CACHE_DIR": cache_folder, "GRAPHON_MV_COMPILE": at_once}
                times.append(f"{once(partial(run, env=os.environ | variables)):.2g}")
        yield [name, "an empty cache / compiling at once / a full cache", " / ".join(times)]
