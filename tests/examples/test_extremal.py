import pytest


def test_razborov(main):
    assert main(densities=(0.6, 0.77)) == pytest.approx([0.141500988, 0.419028630], abs=1e-9)


def test_bipodal(main):
    (optimum,), (rough, fine) = main(points=[(0.5, 0.1)], sigmas=(0.2, 0.1))
    assert sorted(optimum.gamma.values[0]) == pytest.approx([0.207598, 0.792402], abs=1e-6)
    assert fine < 1e-3
    assert rough / fine == pytest.approx(4, rel=0.1)  # The gap is of order σ².
