import json
import sys
import sysconfig
import venv
import zipfile

import numpy as np
import pytest

from tests.processes import ROOT, run_process

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    directory = tmp_path_factory.mktemp("dist")
    run_process(directory, sys.executable, "-m", "build", "--outdir", directory, ROOT)  # via the sdist
    return next(directory.glob("*.whl"))


@pytest.fixture(scope="module")
def scripts_directory(wheel, tmp_path_factory):
    """Return the scripts directory of a new environment that shares only the dependencies with this one."""
    environment = tmp_path_factory.mktemp("environment")
    venv.create(environment, with_pip=True, symlinks=True)
    run_process(
        environment, environment / "bin" / "python", "-m", "pip", "install", "--no-deps", "--no-index", wheel
    )
    # Python reads no further .pth file in a directory listed here, so the editable install is not visible.
    (next(environment.glob("lib/*/site-packages")) / "dependencies.pth").write_text(
        sysconfig.get_path("purelib")
    )
    return environment / "bin"


def test_wheel_holds_exactly_both_packages(wheel):
    sources = {
        path.relative_to(ROOT).as_posix()
        for package in ["ctrnn", "discrete"]
        for path in (ROOT / package).rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == sources


def test_every_public_name_loads_from_the_installation(scripts_directory, tmp_path):
    program = "from ctrnn import *; from discrete import *; import discrete; print(discrete.__file__)"
    assert run_process(tmp_path, scripts_directory / "python", "-c", program).startswith(
        str(scripts_directory.parent)
    )


def test_ctrnn_stores_recalls_and_writes_a_page(scripts_directory, tmp_path):
    (tmp_path / "patterns.csv").write_text("1,1,1,1,0,0,0,0\n1,0,1,0,1,0,1,0\n")
    (tmp_path / "cues.csv").write_text("1,1,1,1,0,0,0,1\n")
    run_process(
        tmp_path,
        scripts_directory / "ctrnn",
        "store",
        "patterns.csv",
        "-o",
        "memory.npz",
        "--report",
        "audit.html",
    )
    recalled = run_process(tmp_path, scripts_directory / "ctrnn", "recall", "memory.npz", "cues.csv")
    assert recalled.splitlines()[-1] == "1,1,1,1,0,0,0,0,STABLE"
    assert "<img" in (tmp_path / "audit.html").read_text(encoding="utf-8")


def test_lddn_fits_simulates_and_exports(scripts_directory, tmp_path):
    u = np.random.default_rng(0).standard_normal(300)
    y = np.convolve(u, 0.5 ** np.arange(60))[:300]
    np.savetxt(tmp_path / "log.csv", np.column_stack([u, y]), delimiter=",", header="u,y", comments="")
    options = ["--input", "u", "--output", "y", "--hidden", 0, "-o", "model.npz", "--json"]
    assert json.loads(run_process(tmp_path, scripts_directory / "lddn", "fit", "log.csv", *options))
    run_process(tmp_path, scripts_directory / "lddn", "simulate", "model.npz", "log.csv", "-o", "run.csv")
    np.testing.assert_allclose(
        np.genfromtxt(tmp_path / "run.csv", delimiter=",", names=True)["y"], y, atol=0.01
    )
    run_process(tmp_path, scripts_directory / "lddn", "export", "model.npz", "-o", "model.py")
    run_process(tmp_path, scripts_directory / "python", "model.py")
