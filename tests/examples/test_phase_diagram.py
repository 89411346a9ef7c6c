import pytest


def test_phase_diagram(main):
    assert main(points=2, precision=2e-3) == pytest.approx((0.3025, 0.325), abs=2.5e-3)
