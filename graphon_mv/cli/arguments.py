"""The command line, read without importing torch. Its text is ASCII, for any terminal."""

import argparse
import difflib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from graphon_mv import __version__
from graphon_mv.cli.output import Status

_STATUSES = (
    "Exit status: 0 if PNSGD converges and both cross-checks agree, 1 if any fails, "
    "3 if unresolved, 2 for an error, 130 if interrupted."
)


class Source(NamedTuple):
    """A Python file, and the name of a `Problem` in it."""

    file: Path
    name: str


@dataclass(frozen=True)
class Step:
    """τ = ``scale``/n, or τ = ``scale`` at every n."""

    scale: float
    over_n: bool

    def __call__(self, n: int) -> float:
        return self.scale / n if self.over_n else self.scale

    def __str__(self) -> str:
        return f"{self.scale:g}{'/n' * self.over_n}"


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """The options, or one line on stderr and an exit."""
    parser = _Parser(prog="graphon-mv", description="The graphon McKean-Vlasov limit of noisy SGD.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    about = (
        "Solve a problem's limit, check it by particles, and test whether PNSGD converges to it."
    )
    verify = commands.add_parser("verify", help=about, description=about, epilog=_STATUSES)
    verify.add_argument(
        "problem",
        nargs="?",
        type=_source,
        metavar="FILE.py:NAME",
        help="a Problem in your file (default: triangle - edge from the ripple, sigma = 0.25)",
    )
    _add_shared(verify)
    _add_study(verify)

    about = "Draw the poster's two Turan figures from real runs."
    figures = commands.add_parser("figures", help=about, description=about)
    _add_shared(figures)
    figures.add_argument("--full", action="store_true", help="run all 2,500,000 noisy iterations")

    options = parser.parse_args(argv)
    if options.command == "verify" and len(options.sizes) < 2:
        verify.error("argument --sizes: a rate takes two or more, as in --sizes 32 64 128")
    if options.command == "verify" and not options.times[-1]:
        verify.error("argument --times: nothing has moved by time 0; add a later one")
    return options


def _add_shared(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", required=True, type=_folder, metavar="DIR", help="the folder for the results")
    add("--overwrite", action="store_true", help="replace earlier results, once the run is done")
    add("--seed", type=_number(int, 0), default=0, help="the random seed (default: 0)")
    add("--traceback", action="store_true", help="show an error's whole traceback")


def _add_study(parser: argparse.ArgumentParser) -> None:
    for flag, metavar, read, default, meaning in (
        ("--times", "T", _number(float, 0), [0.5, 1, 2], "when to compare"),
        ("--sizes", "N", _number(int, 1), [32, 64, 128, 256, 512], "the numbers of vertices"),
    ):
        parser.add_argument(
            flag,
            nargs="+",
            type=_with_commas(read),
            action=_Sorted,
            default=default,
            metavar=metavar,
            help=f"{meaning} (default: {' '.join(map(str, default))})",
        )
    parser.add_argument(
        "--replicas",
        type=_number(int, 1),
        default=4,
        metavar="R",
        help="runs at each size; a verdict on noisy runs takes 3 (default: 4)",
    )
    parser.add_argument(
        "--step",
        type=_step,
        metavar="C/n",
        help="PNSGD's step, as in 0.5/n, or 0.01 to hold it fixed "
        "(default: 1/n, rescaled for a short, stiff or slow problem)",
    )


class _Parser(argparse.ArgumentParser):
    """Its errors are one line, and a misspelt option is named before what follows from it."""

    def __init__(self, **settings: Any) -> None:
        self._flags: list[str] = []
        super().__init__(**settings, allow_abbrev=False)

    def add_argument(self, *names: Any, **settings: Any) -> argparse.Action:
        self._flags += names
        return super().add_argument(*names, **settings)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        for word in args if "--out" in self._flags else ():
            flag = word.partition("=")[0]
            if flag.startswith("--") and flag not in ("--", *self._flags):
                close = difflib.get_close_matches(flag, self._flags, n=1)
                hint = f"Did you mean {close[0]}?" if close else "See --help."
                self.error(f"there is no option {flag}. {hint}")
        return super().parse_known_args(args, namespace)

    def error(self, message: str) -> NoReturn:
        self.exit(Status.ERROR, f"{self.prog}: error: {message}\n")


class _Sorted(argparse.Action):
    def __call__(self, parser: Any, options: Any, groups: Any, flag: Any = None) -> None:
        setattr(options, self.dest, sorted({value for group in groups for value in group}))


def _number(kind: type, minimum: int) -> Callable[[str], Any]:
    def read(text: str) -> Any:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not minimum <= value < math.inf:
            noun = "a whole number" if kind is int else "a number"
            raise argparse.ArgumentTypeError(f"expected {noun} of at least {minimum}, got {text!r}")
        return value

    return read


def _with_commas(read: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    return lambda text: [read(word) for word in text.rstrip(",").split(",")]


def _step(text: str) -> Step:
    try:
        scale = float(text.removesuffix("/n"))
    except ValueError:
        scale = math.nan
    if not 0 < scale < math.inf:
        raise argparse.ArgumentTypeError(f"expected a step such as 0.5/n or 0.01, got {text!r}")
    return Step(scale, text.endswith("/n"))


def _folder(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("expected the name of a folder, got nothing")
    return Path(text).expanduser()


def _source(text: str) -> Source:
    file, colon, name = text.rpartition(":")
    if not (colon and name.isidentifier()):
        raise argparse.ArgumentTypeError(
            f"{text!r} does not name a Problem. Put its name after the file, as in "
            f"{file or name}:problem"
        )
    path = Path(file).expanduser()
    if not path.is_file():
        raise argparse.ArgumentTypeError(f"there is no file {file!r}")
    return Source(path, name)
