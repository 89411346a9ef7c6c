import pytest

import graphon_mv as gmv

from reference import turan


def test_phase_diagram(main):
    crossing, fold = main()
    assert fold == pytest.approx(0.32466727, abs=1e-8)
    problems = [turan(start, crossing) for start in (gmv.complete_multipartite(2), 0.5)]
    blocks, constant = (gmv.free_energy(each, gmv.stationary(each)).item() for each in problems)
    assert blocks == pytest.approx(constant, abs=1e-6)
