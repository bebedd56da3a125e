"""Files of format 3 still load. Release 0.4.0 wrote tests/runs/format-3/; never regenerate it.

Each expected.json holds what that release computed. The runs in interrupted/ were stopped after round 2 of 4.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import qrl_fed
from qrl_fed.report.html import render_page

FIXTURES = Path(__file__).parents[1] / "runs/format-3"
PARAMETER_TOLERANCE = 1e-3  # another processor rounds the last bits differently

pytestmark = pytest.mark.parametrize("name", ["default", "cartpole", "frozenlake"])


def read_expected(run_directory):
    return json.loads((run_directory / "expected.json").read_bytes())


def test_policy_gives_its_stored_q_values_and_page(name):
    run_directory = FIXTURES / "finished" / name
    expected = read_expected(run_directory)
    q_values = qrl_fed.load_policy(run_directory).q_values(expected["states"])
    assert q_values == pytest.approx(np.array(expected["q_values"]), abs=1e-5)
    assert "qrl-fed</title>" in render_page([run_directory])


def test_interrupted_run_ends_with_the_parameters_of_an_uninterrupted_run(name, tmp_path):
    run_directory = shutil.copytree(FIXTURES / "interrupted" / name, tmp_path / "run")
    result = qrl_fed.simulate(out=run_directory, resume=True, progress=False)
    assert result["parameters"] == pytest.approx(read_expected(run_directory)["parameters"], abs=PARAMETER_TOLERANCE)
