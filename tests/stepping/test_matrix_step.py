from dataclasses import replace

import numpy as np
import pytest
import torch

from graphon_mv.objectives.buffered.parts import Slope
from graphon_mv.stepping.matrix_step import MatrixScheme, matrices_at, pnsgd_step
from graphon_mv.stepping.noise.laws import NOISE_LAWS
from graphon_mv.stepping.walls import WALL_RULES


@pytest.mark.parametrize("scheme", ["projection", "mirror"])
def test_the_compiled_loop_is_the_twin_of_the_plain_update(scheme):
    def loop(w, g, scale, box):
        stepping = MatrixScheme(WALL_RULES[scheme], NOISE_LAWS["gaussian"], box)
        matrices = matrices_at(w.clone(), stepping, np.random.default_rng(0))
        matrices.advance(Slope(g), scale, 0, 0.1)
        return matrices.w

    w, g, scale = (a + a.mT for a in torch.tensor(np.random.default_rng(1).random((3, 2, 70, 70))))
    z = loop(0 * w, 0 * g, torch.ones_like(scale), (-9, 9))
    plain = pnsgd_step(w, g, z, 0.1, scale, (0, 2), WALL_RULES[scheme])
    torch.testing.assert_close(loop(w, g, scale, (0, 2)), plain, atol=1e-13, rtol=0)
    if scheme == "projection":
        torch.testing.assert_close(plain, (w - 0.1 * g + scale * z).clamp(0, 2))


def test_the_twins_agree_beside_a_wall_where_the_noise_vanishes():
    stepping = MatrixScheme(WALL_RULES["mirror"], NOISE_LAWS["gaussian"], (-9, 9))
    w, g, scale = (a + a.mT for a in torch.tensor(np.random.default_rng(1).random((3, 2, 21, 21))))
    free = matrices_at(0 * w, stepping, np.random.default_rng(0))
    free.advance(Slope(0 * g), torch.ones_like(w), 0, 0.1)
    on_wall = scale * (w > 1)
    matrices = matrices_at(w.clone(), replace(stepping, box=(0, 2)), np.random.default_rng(0))
    matrices.advance(Slope(g), scale, 0, 0.1, on_wall)
    plain = pnsgd_step(w, g, free.w, 0.1, scale, (0, 2), stepping.rule, None, on_wall)
    torch.testing.assert_close(matrices.w, plain, atol=1e-13, rtol=0)
    assert (plain == 0).any()
    assert (plain < 2).all()
