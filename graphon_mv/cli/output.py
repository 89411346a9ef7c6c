"""What a command hands back, and the folder that receives it."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple

#: Lettering for figures as wide as a page, with fonts that publishers accept in a PDF.
PAPER: Any = {"font.size": 8, "axes.titlesize": 8.5, "pdf.fonttype": 42}
_DPI = {".png": 200, ".pdf": 400}


class Status(IntEnum):
    """The exit status."""

    PASSED = 0
    FAILED = 1
    ERROR = 2
    UNRESOLVED = 3
    INTERRUPTED = 130


class Outcome(NamedTuple):
    """A report, and Datasets and Figures by the stems of their files."""

    report: str
    results: Mapping[str, Any]
    figures: Mapping[str, Any]
    status: Status = Status.PASSED


class Output:
    """A folder, checked before the work and untouched until every new file is whole."""

    def __init__(self, folder: Path, names: Sequence[str], *, overwrite: bool) -> None:
        self._folder, self._names = folder, names
        try:
            taken = [name for name in names if os.path.lexists(folder / name)]
            nearest = next(p for p in (folder, *folder.absolute().parents) if os.path.lexists(p))
            tempfile.TemporaryFile(dir=nearest).close()
        except OSError as error:
            raise ValueError(
                f"--out {folder} cannot be written to: {error.strerror}. Choose another folder."
            ) from error
        for name in taken:
            if (folder / name).is_dir():
                raise ValueError(f"--out {folder} has a folder named {name}. Move it away.")
        if taken and not overwrite:
            raise ValueError(
                f"--out {folder} already has results ({taken[0]}). Choose another folder, or "
                "pass --overwrite."
            )

    def write(self, outcome: Outcome) -> None:
        """Write each file as a draft, and only then move them all into place."""
        from matplotlib import rc_context

        from graphon_mv.results.files import save

        self._folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self._folder, prefix=".saving-") as drafts:
            for name in self._names:
                draft = Path(drafts, name)
                if draft.suffix == ".nc":
                    save(outcome.results[draft.stem], draft)
                elif draft.suffix == ".txt":
                    draft.write_text(outcome.report + "\n", encoding="utf-8")
                else:
                    with rc_context(PAPER):
                        outcome.figures[draft.stem].savefig(draft, dpi=_DPI[draft.suffix])
            for name in self._names:
                Path(drafts, name).replace(self._folder / name)
