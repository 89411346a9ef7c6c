"""The entry point. Heavy imports wait until the arguments have been accepted."""

import sys
from argparse import Namespace
from collections.abc import Sequence

from graphon_mv.cli.arguments import parse
from graphon_mv.cli.failures import one_line
from graphon_mv.cli.output import Output, Status

_FILES = {
    "verify": "study.nc limit.nc run.nc particles.nc check.nc verify.png verify.pdf verify.txt",
    "figures": "descent.nc descent.png descent.pdf noisy_sgd.nc noisy_sgd.png noisy_sgd.pdf "
    "noisy_sgd_limit.nc figures.txt",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run ``graphon-mv``, and return its exit status."""
    options = parse(argv)
    try:
        return _run(options)
    except KeyboardInterrupt:
        print("graphon-mv: interrupted.", file=sys.stderr)
        return Status.INTERRUPTED
    except Exception as error:
        if options.traceback:
            raise
        source = getattr(options, "problem", None)
        print(f"graphon-mv: error: {one_line(error, source and source.file)}", file=sys.stderr)
        return Status.ERROR


def _run(options: Namespace) -> Status:
    output = Output(options.out, _FILES[options.command].split(), overwrite=options.overwrite)
    if options.command == "verify":
        from graphon_mv.cli.verify import verify

        outcome = verify(options)
    else:
        from graphon_mv.cli.figures import figures

        outcome = figures(options)
    output.write(outcome)
    # A terminal may lack a letter of the user's formula or path.
    encoding = sys.stdout.encoding or "utf-8"
    text = f"{outcome.report}\n\nResults are in {options.out}"
    print(text.encode(encoding, "backslashreplace").decode(encoding))
    return outcome.status
