import os
import subprocess
import sys
from pathlib import Path

import pytest
import xarray as xr

from graphon_mv.cli.output import Outcome

HEADER = "import graphon_mv as gmv\n"
PROBLEM = "gmv.Problem(gmv.edge(), 0.5, sigma=1, box=(0, 1))"
WORK = "graphon_mv.cli.verify.verify", "graphon_mv.cli.figures.figures"


def refusal(outcome):
    status, out, err = outcome
    assert (status, out, err.count("\n")) == (2, "", 1)
    return err


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.fixture
def no_work(monkeypatch):
    for name in WORK:
        monkeypatch.setattr(name, lambda options: pytest.fail("the work began"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "required: command"),
        ("verfy --out o", "invalid choice: 'verfy'"),
        ("verify", "required: --out"),
        ("verify --ouy o", "no option --ouy. Did you mean --out?"),
        ("verify --out o --replica=3", "Did you mean --replicas?"),
        ("figures --out o --ful", "Did you mean --full?"),
        ("verify absent.py:p --out o", "no file 'absent.py'"),
        ("verify mine.py --out o", "as in mine.py:problem"),
        ("verify mine.py: --out o", "as in mine.py:problem"),
        ("verify --out o --sizes 32 32", "two or more"),
        ("verify --out o --sizes 8 1.5", "whole number"),
        ("verify --out o --times 0", "add a later one"),
        ("verify --out o --times nan", "at least 0"),
        ("verify --out o --step 1/m", "such as 0.5/n"),
        ("figures --out o --seed -1", "at least 0"),
    ],
)
def test_a_bad_argument_is_one_line(command, no_work, line, message):
    assert message in refusal(command(line))
    assert not contents(".")


@pytest.mark.parametrize(
    ("line", "status"), [("verify --help", 0), ("figures --ful", 2), ("figures --out .", 2)]
)
def test_help_and_refusals_need_no_torch_and_no_utf8(line, status, tmp_path):
    (tmp_path / "figures.txt").touch()
    script = (
        "import atexit, sys; from graphon_mv.cli.main import main\n"
        "atexit.register(lambda: print({'torch', 'matplotlib'} & set(sys.modules)))\n"
        "sys.exit(main())"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, *line.split()],
        cwd=tmp_path,
        env=os.environ | {"PYTHONIOENCODING": "ascii"},
        capture_output=True,
    )
    assert done.returncode == status
    assert done.stdout.strip().endswith(b"set()")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (f"{HEADER}other = {PROBLEM}", "mine.py does not define p. Its Problems are: other."),
        (f"{HEADER}def p(): return {PROBLEM}", "p in mine.py is of type function, not a Problem"),
        ("\np = (", "mine.py, line 2: SyntaxError"),
        ("\n\nimport absent_module", "mine.py, line 3: ModuleNotFoundError"),
        ("import broken_neighbour", "broken_neighbour.py, line 2: ZeroDivisionError"),
        ("raise RuntimeError('two\\nlines')", "mine.py, line 1: RuntimeError: two lines"),
        ("import sys\nsys.exit(0)", "called exit(0)"),
        (HEADER + "p = " + PROBLEM.replace("0.5", "2"), "line 2: ValueError: initial is 2"),
        (
            f"{HEADER}def late(t, gamma):\n    return 0.1 if t == 0 else undefined\n"
            "p = gmv.Problem(gmv.edge(), 0.5, sigma=late, box=(0, 1))",
            "mine.py, line 3: NameError",
        ),
    ],
)
def test_a_fault_in_the_file_is_one_line(command, source, message):
    Path("mine.py").write_text(source)
    Path("broken_neighbour.py").write_text("\n1 / 0")
    assert message in refusal(command("verify mine.py:p --out new/folder"))
    assert not Path("new").exists()


def test_a_size_past_the_limit_is_refused(command):
    assert "--sizes 1000000" in refusal(command("verify --out o --sizes 8 1000000"))


def test_the_traceback_is_there_on_request(command):
    Path("mine.py").write_text("1 / 0")
    with pytest.raises(ZeroDivisionError):
        command("verify mine.py:p --out o --traceback")


@pytest.mark.parametrize("name", ["verify", "figures"])
def test_a_bad_folder_is_refused_before_any_work(command, no_work, name):
    Path("file").write_text("mine")
    for out in "file", "file/below":
        assert "cannot be written to" in refusal(command(f"{name} --out {out}"))
    Path(f"{name}.txt").write_text("earlier")
    assert "pass --overwrite" in refusal(command(f"{name} --out ."))
    assert contents(".") == {"file": b"mine", f"{name}.txt": b"earlier"}
    Path(f"o/{name}.txt").mkdir(parents=True)
    assert "has a folder named" in refusal(command(f"{name} --out o --overwrite"))


def test_a_read_only_folder_is_refused_before_any_work(command, no_work):
    Path("locked").mkdir(mode=0o500)
    if os.access("locked", os.W_OK):
        pytest.skip("this user may write anywhere")
    assert "cannot be written to" in refusal(command("figures --out locked/new"))


@pytest.mark.parametrize("when", ["working", "writing"])
@pytest.mark.parametrize(("fault", "status"), [(KeyboardInterrupt, 130), (OSError, 2)])
def test_earlier_results_outlive_a_failure(command, monkeypatch, when, fault, status):
    class Unwritable:
        def savefig(self, *arguments, **options):
            raise fault

    def work(options):
        if when == "working":
            raise fault
        results = dict.fromkeys(["study", "limit", "run", "particles", "check"], xr.Dataset())
        return Outcome("", results, {"verify": Unwritable()})

    monkeypatch.setattr(WORK[0], work)
    Path("study.nc").write_text("earlier")
    outcome = command("verify --out . --overwrite")
    assert (outcome[0], outcome[2].count("\n")) == (status, 1)
    assert contents(".") == {"study.nc": b"earlier"}
