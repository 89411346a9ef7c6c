def test_diabetes_network(main):
    # The verdicts take a minute, so `stress.network_verdicts` checks them.
    studies = main(widths=(8, 4, 8), rows=40, time=1, clones=(2, 16), replicas=2).values()
    limit, flow = (study.gap.sel(quantity="predictions").mean("replica") for study in studies)
    assert limit[1] < min(limit[0], flow[1]) / 2


def test_digits_network(main):
    limit, trained, agreement = main(labels=16, clones=(1, 4), time=4.8)
    assert min(limit, trained, agreement) > 0.85
