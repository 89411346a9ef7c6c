def test_triangle_clt(main):
    last = main(n=16, replicas=256).isel(time=-1)
    assert abs(last.ratio - 1) < 4.5 * last.ratio_stderr


def test_recover_parameters(main, script):
    estimate, errors = main(n=64)
    assert (abs(estimate - script["TRUTH"]) < 4.5 * errors).all()
    assert (errors < 0.02 * script["TRUTH"]).all()
