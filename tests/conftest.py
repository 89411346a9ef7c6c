import hashlib
import os
from pathlib import Path

from hypothesis import settings

ROOT = Path(__file__).parents[1]

# numba notices edits to a kernel's own file only, so the cache is keyed on all that kernels inline.
_sources = [ROOT / "graphon_mv/compiling.py", *sorted(ROOT.glob("graphon_mv/stepping/*.py"))]
_digest = hashlib.sha256(b"".join(path.read_bytes() for path in _sources)).hexdigest()[:16]
os.environ["NUMBA_CACHE_DIR"] = str(ROOT / ".numba_cache" / _digest)
os.environ["MPLBACKEND"] = "Agg"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")
