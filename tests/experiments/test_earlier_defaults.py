"""Resuming an experiment that an earlier release began never mixes that release's defaults with today's."""

import shutil
from pathlib import Path

import pytest
from experiments.helpers import read_json, run_scenario

from qrl_fed import InputError

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "runs"
PARAMETER_TOLERANCE = 1e-3  # another processor rounds the last bits differently
EXPECTED_ERROR = r"defaults of an earlier release.*another --out \(in the arm"


def copy_experiment(format_version, tmp_path):
    """Copy a stored experiment to `tmp_path`, and return its scenario."""
    fixture = FIXTURE_DIRECTORY / f"format-{format_version}"
    shutil.copytree(fixture / "experiment/arms", tmp_path / "arms")
    return read_json(fixture / "experiment.json")


def test_missing_run_on_an_environment_trains_the_stored_circuit(tmp_path):
    scenario = copy_experiment(3, tmp_path)
    result_file = tmp_path / "arms/1-a/seed-1/result.json"
    expected = read_json(result_file)["parameters"]
    shutil.rmtree(result_file.parent)
    summary = run_scenario(scenario, tmp_path, resume=True)
    assert read_json(result_file)["parameters"] == pytest.approx(expected, abs=PARAMETER_TOLERANCE)
    assert len(summary["tasks"]) == 1


def test_new_arm_on_an_environment_is_refused(tmp_path):
    scenario = copy_experiment(3, tmp_path)
    scenario["arms"]["b"] = {"clients": 2}
    with pytest.raises(InputError, match=EXPECTED_ERROR):
        run_scenario(scenario, tmp_path, resume=True)


def test_unstarted_taxi_arm_takes_the_stored_defaults(tmp_path):
    scenario = copy_experiment(2, tmp_path)
    result_file = tmp_path / "arms/1-a/seed-1/result.json"
    stored = read_json(result_file)
    shutil.rmtree(tmp_path / "arms/1-a")
    summary = run_scenario(scenario, tmp_path, resume=True)
    config = read_json(result_file)["config"]
    changed_keys = {key for key, value in stored["config"].items() if config[key] != value}
    assert changed_keys <= {"learning_rate", "discount", "init_range", "workers"}  # the search runs again
    assert (config["lookahead"], config["grid_km"]) == (None, 0)
    assert len(summary["tasks"]) == 1
