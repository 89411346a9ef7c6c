"""The problems that the commands run: the poster's, and a user's from a file."""

import runpy
import sys

from graphon_mv.cli.arguments import Source
from graphon_mv.graphons.families import ripple
from graphon_mv.objectives.motifs.named import edge, triangle
from graphon_mv.problem import Problem


def turan(sigma: float) -> Problem:
    """Minimise the triangle density minus the edge density on [0, 1], from the ripple."""
    return Problem(triangle() - edge(), ripple, sigma=sigma, box=(0, 1))


def load_problem(source: Source) -> Problem:
    """Run a file as a module that can import its neighbours, and take a `Problem` from it."""
    sys.path.insert(0, str(source.file.resolve().parent))
    arguments, sys.argv = sys.argv, [str(source.file)]  # Our options are not the file's.
    try:
        names = runpy.run_path(str(source.file))
    except SystemExit as error:
        raise ValueError(
            f"the file called exit({error.code!r}) as it was read. Put its script part under "
            '`if __name__ == "__main__":`.'
        ) from error
    finally:
        sys.argv = arguments
    if isinstance(names.get(source.name), Problem):
        return names[source.name]
    problems = [name for name, value in names.items() if isinstance(value, Problem)]
    remedy = (
        f"Its Problems are: {', '.join(problems)}."
        if problems
        else f"At its top level, write {source.name} = gmv.Problem(...)."
    )
    if source.name not in names:
        raise ValueError(f"{source.file} does not define {source.name}. {remedy}")
    kind = type(names[source.name]).__name__
    raise TypeError(f"{source.name} in {source.file} is of type {kind}, not a Problem. {remedy}")
