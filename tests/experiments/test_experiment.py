"""Whole experiments: their runs, summaries, failures and resumption."""

import csv
import json
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from experiments.helpers import (
    SMALL_SETTINGS,
    invoke_experiment_command,
    read_json,
    record_calls,
    run_scenario,
    write_scenario,
)

import qrl_fed
from qrl_fed import InputError
from qrl_fed.data.export import write_csv
from qrl_fed.data.synthetic import generate_synthetic_fleet
from qrl_fed.experiments.stored_summary import read_summary
from qrl_fed.runtime import simulation
from qrl_fed.tasks.trajectory import data_cache

TWO_ARM_SCENARIO = """
seeds = [5, 1]
vary_split = true
mann_whitney = true
[arms]
exact = { shots = 0 }
"=1+1 [b]" = { shots = 300 }
"""
EXIT_AFTER_FIRST_RUN_SCRIPT = """
import os, pathlib, sys
from qrl_fed.experiments.plan import build_plan
from qrl_fed.experiments.runner import run_experiment
run_experiment(build_plan(sys.argv[1], workers=1), pathlib.Path(sys.argv[2]), on_run=lambda _: os._exit(9))
"""


class ReferenceExperiment(NamedTuple):
    output_directory: Path
    summary: dict
    stdout: str


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """Run `TWO_ARM_SCENARIO` once, without interruption."""
    directory = tmp_path_factory.mktemp("reference")
    output_directory = directory / "out"
    scenario = write_scenario(directory, TWO_ARM_SCENARIO)
    invocation = invoke_experiment_command(scenario, "--out", output_directory, "--workers", 2)
    assert invocation.exit_code == 0
    return ReferenceExperiment(output_directory, read_json(output_directory / "experiment.json"), invocation.stdout)


def get_deterministic_fields(summary):
    def remove_variable_fields(record):
        return {key: value for key, value in record.items() if key not in ("seconds", "env", "scenario", "workers")}

    return json.loads(json.dumps(summary), object_hook=remove_variable_fields)


@pytest.mark.parametrize(("arm_index", "run_index"), [(0, 0), (1, 1)])
def test_run_is_bit_identical_to_simulate(reference, arm_index, run_index):
    arm = reference.summary["arms"][arm_index]
    run = arm["runs"][run_index]
    run_directory = reference.output_directory / run["folder"]
    stored_result = read_json(run_directory / "result.json")
    expected = qrl_fed.simulate(**SMALL_SETTINGS, **arm["settings"], seed=run["seed"], split_seed=run["seed"])
    assert all(stored_result[key] == expected[key] for key in ("parameters", "rounds", "baselines"))
    assert (run_directory / "policy.msgpack").is_file()


def test_summary_matches_the_stored_runs(reference):
    first_arm, arm = reference.summary["arms"]
    results = [read_json(reference.output_directory / run["folder"] / "result.json") for run in arm["runs"]]
    costs = np.array([[record["cost"] for record in result["rounds"]] for result in results])
    best_rounds = 1 + costs[:, 1:].argmin(axis=1)
    step_counts = []
    blind_costs = []
    for result, best_round in zip(results, best_rounds, strict=True):
        step_counts.append(sum(record["steps"] for record in result["rounds"][1 : best_round + 1]))
        blind_costs.append(min(result["baselines"][name]["cost"] for name in ("never", "always", "random", "uniform")))
    last_mean = costs[:, -1].mean()

    assert arm["last"]["cost"] == pytest.approx({"mean": last_mean, "std": costs[:, -1].std(ddof=1)})
    assert arm["best"]["cost"]["mean"] == pytest.approx(costs[:, 1:].min(axis=1).mean())
    assert [point["cost"]["mean"] for point in arm["curve"]] == pytest.approx(costs.mean(axis=0))
    assert arm["episodes_to_best"]["mean"] == 2 * best_rounds.mean()
    assert arm["actions_to_best"]["mean"] == np.mean(step_counts)
    unpaired_tests = arm["versus"]["last"]
    assert unpaired_tests["blind"]["difference"] == pytest.approx(last_mean - np.mean(blind_costs))
    assert unpaired_tests["first"]["difference"] == pytest.approx(last_mean - first_arm["last"]["cost"]["mean"])
    assert first_arm["versus"]["last"]["first"] is None


def test_outputs_show_the_blind_baselines_and_escape_arm_names(reference):
    output_directory, summary, stdout = reference
    uniform_cost = summary["tasks"][0]["baselines"]["uniform"]["cost"]
    assert re.search(rf"uniform cuts +{uniform_cost['mean']:.3f} ± {uniform_cost['std']:.3f}", stdout)
    for expected in ("=1+1 [b]", "against “exact”", "against the best blind rule", "The best round", "Too few seeds"):
        assert expected in stdout
    assert "The best round is chosen by" in stdout
    assert "=1+1 [b]" in (output_directory / "report.html").read_text("utf-8")
    rows = list(csv.DictReader((output_directory / "runs.csv").read_text("utf-8-sig").splitlines()))
    assert [row["arm"] for row in rows] == ["exact", "exact", "'=1+1 [b]", "'=1+1 [b]"]
    assert float(rows[3]["last_cost"]) == summary["arms"][1]["runs"][1]["last"]["cost"]


def test_resume_after_a_crash_executes_only_the_missing_runs(reference, tmp_path, monkeypatch):
    scenario = write_scenario(tmp_path, TWO_ARM_SCENARIO)
    output_directory = tmp_path / "out"
    process = subprocess.run([sys.executable, "-c", EXIT_AFTER_FIRST_RUN_SCRIPT, scenario, output_directory])
    assert process.returncode == 9
    with pytest.raises(InputError, match="add --resume"):
        run_scenario(scenario, output_directory)
    simulation_calls = record_calls(monkeypatch, simulation, "run_simulation")
    summary = run_scenario(scenario, output_directory, resume=True, workers=1)
    assert get_deterministic_fields(summary) == get_deterministic_fields(reference.summary)
    assert len(simulation_calls) == 3


def test_failed_run_is_reported_excluded_and_retried_on_resume(reference, tmp_path, monkeypatch):
    scenario = write_scenario(tmp_path, TWO_ARM_SCENARIO)
    output_directory = tmp_path / "out"
    run_simulation = simulation.run_simulation

    def fail_one_run(config, *args, **kwargs):
        if config.shots == 0 and config.seed == 1:
            raise MemoryError("allocation\nfailed")
        return run_simulation(config, *args, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(simulation, "run_simulation", fail_one_run)
        invocation = invoke_experiment_command(scenario, "--out", output_directory)
    assert invocation.exit_code == 1
    assert "exact, seed 1: MemoryError: allocation failed" in invocation.stdout
    assert "exact (1 of 2 seeds)" in invocation.stdout
    summary = run_scenario(scenario, output_directory, resume=True)
    assert get_deterministic_fields(summary) == get_deterministic_fields(reference.summary)


def test_error_is_reported_when_every_run_fails(tmp_path, monkeypatch):
    monkeypatch.setattr(simulation, "run_simulation", lambda *_, **__: 1 / 0)
    invocation = invoke_experiment_command(write_scenario(tmp_path, ""), "--out", tmp_path / "out")
    assert invocation.exit_code == 1
    assert "trial, seed 0: ZeroDivisionError" in invocation.stdout
    assert read_summary(tmp_path / "out")["failed"] == 1


def test_resume_accepts_more_seeds_and_rejects_other_changes(tmp_path):
    output_directory = tmp_path / "out"
    data_file = tmp_path / "logs.csv"
    write_csv(generate_synthetic_fleet(5), data_file)
    scenario = write_scenario(tmp_path, 'data = "logs.csv"\nrounds = 0')
    run_scenario(scenario, output_directory)
    summary = run_scenario(scenario, output_directory, resume=True, seeds=[0, 1])
    assert len(summary["arms"][0]["runs"]) == 2
    assert read_summary(output_directory) == summary
    expected_bytes = (output_directory / "experiment.json").read_bytes()

    def assert_resume_fails(expected_message, **overrides):
        with pytest.raises(InputError, match=expected_message):
            run_scenario(scenario, output_directory, resume=True, **{"seeds": [0, 1]} | overrides)

    assert_resume_fails("has batch = 32, not 16", batch=16)
    assert_resume_fails("seed-1 is not a run of this scenario", seeds=[0])
    write_csv(generate_synthetic_fleet(6), data_file)
    assert_resume_fails("made with other data")
    (output_directory / "arms/1-trial/seed-0/result.json").write_text("{")
    assert_resume_fails("is damaged: remove it")
    assert (output_directory / "experiment.json").read_bytes() == expected_bytes
    with pytest.raises(InputError, match="holds no experiment"):
        run_scenario(scenario, tmp_path, resume=True)


def test_runs_share_prepared_data_only_if_its_settings_match(tmp_path, monkeypatch):
    load_calls = record_calls(monkeypatch, data_cache, "load_source")
    prepare_calls = record_calls(monkeypatch, data_cache, "prepare_data")
    scenario = write_scenario(tmp_path, "rounds = 0\nseeds = [0, 1]\n[grid]\nclients = [1, 2]\nprice = [0.01, 0.1]")
    summary = run_scenario(scenario, tmp_path / "out", workers=2)
    assert (len(load_calls), len(prepare_calls), summary["failed"]) == (1, 2, 0)
    assert [(arm["name"], arm["task"]) for arm in summary["arms"]] == [
        ("clients=1, price=0.01", 0),
        ("clients=1, price=0.1", 1),
        ("clients=2, price=0.01", 0),
        ("clients=2, price=0.1", 1),
    ]
    # The cache key is passed instead of the config, so the data cannot depend on a setting that the key omits.
    cache_key = prepare_calls[0][0]
    assert not hasattr(cache_key, "seed")


def test_edge_scenario_prints_and_stores_its_totals(tmp_path):
    output_directory = tmp_path / "out"
    scenario = write_scenario(tmp_path, "links = { lte = 1 }\ndropout = 0.5")
    invocation = invoke_experiment_command(scenario, "--out", output_directory)
    [run] = read_summary(output_directory)["arms"][0]["runs"]
    trained_rounds = read_json(output_directory / run["folder"] / "result.json")["rounds"][1:]
    request_count = SMALL_SETTINGS["clients"] * SMALL_SETTINGS["rounds"]
    assert run["bytes"] == sum(record["bytes"] for record in trained_rounds) > 0
    assert run["late"] == request_count - sum(len(record["clients"]) for record in trained_rounds)
    assert f"{run['bytes']:,}" in invocation.output
