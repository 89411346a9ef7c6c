import runpy
from pathlib import Path

import matplotlib.pyplot as plt
import pytest


@pytest.fixture
def script(request):
    """The names of the example that the test is named after."""
    name = request.node.name.removeprefix("test_")
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"))


@pytest.fixture
def main(request, script, tmp_path, monkeypatch, capsys):
    """Its main function."""
    name = request.node.name.removeprefix("test_")
    monkeypatch.chdir(tmp_path)

    def run(**sizes):
        answer = script["main"](**sizes)
        assert capsys.readouterr().out.strip()
        (figure,) = (tmp_path / "out").iterdir()
        assert figure.name == f"{name}.png"
        assert len(plt.get_fignums()) == 1
        return answer

    plt.close("all")
    yield run
    plt.close("all")
