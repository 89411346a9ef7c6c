import os
from contextlib import nullcontext

import pytest
import torch
from hypothesis import settings

from accelerator import Accelerator

os.environ["MPLBACKEND"] = "Agg"
# Short jobs would never reach the compiled loops. `test_twins` holds their twins to them.
os.environ["GRAPHON_MV_COMPILE"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture
def set_threads():
    """Sets torch's thread count for one test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def accelerator(monkeypatch):
    """The device "cuda": a real GPU where there is one, and otherwise a pretend one."""
    with nullcontext() if torch.cuda.is_available() else Accelerator("cuda", monkeypatch):
        yield "cuda"


@pytest.fixture(params=["loops", "tensors", "cuda"])
def device(request, monkeypatch):
    """Each way of stepping: the compiled loops, and torch operations on the CPU or on a GPU."""
    if request.param == "cuda":
        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")
        return "cuda"
    if request.param == "tensors":
        monkeypatch.setattr("graphon_mv.stepping.devices.has_loops", lambda device: False)
    return "cpu"
