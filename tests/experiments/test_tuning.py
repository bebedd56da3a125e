"""Hyperparameter search with `--tune`."""

from dataclasses import replace
from itertools import count

import numpy as np
import pytest
from experiments.helpers import SMALL_SETTINGS, invoke_experiment_command, read_json, record_calls, write_scenario

import qrl_fed
from qrl_fed import InputError
from qrl_fed.config import build_config
from qrl_fed.data.split import split_logs
from qrl_fed.data.synthetic import generate_synthetic_fleet
from qrl_fed.experiments.tuning import MAX_FACTORS, scale_setting, suggest_factors
from qrl_fed.runtime import simulation
from qrl_fed.tasks.trajectory import data_cache

SCENARIO = {
    "arms": {"circuit": {}, "network": {"model": "linear", "step_size": 0.5}},
    "seeds": [0, 1],
    **SMALL_SETTINGS,
}


def run_tuned_experiment(output_directory, trial_count=3, **overrides):
    return qrl_fed.experiment(SCENARIO, output_directory, tune=trial_count, progress=False, **overrides)


def read_trials_by_arm(output_directory):
    return [read_json(file)["trials"] for file in sorted(output_directory.glob("arms/*/search-*.json"))]


def normalise_factors(trials):
    """Map each factor from its logarithmic range to [-1, 1]."""
    return [np.log(factor) / np.log(MAX_FACTORS[key]) for trial in trials for key, factor in trial["factors"].items()]


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """Return the output directory and the results of an uninterrupted tuned experiment."""
    output_directory = tmp_path_factory.mktemp("reference")
    return output_directory, run_tuned_experiment(output_directory)


def test_search_accepts_stored_factors_outside_the_current_range():
    trials = [{"factors": {"learning_rate": factor}, "cost": 1 / factor} for factor in np.geomspace(0.1, 10, 8)]
    assert 1 < suggest_factors(["learning_rate"], trials)["learning_rate"] <= 3


def test_arms_get_the_same_factors_and_run_with_their_best_trial(reference):
    output_directory, experiment = reference
    circuit_trials, network_trials = read_trials_by_arm(output_directory)
    assert normalise_factors(circuit_trials) == pytest.approx(normalise_factors(network_trials))
    assert len({trial["cost"] for trial in network_trials}) > 1
    assert len(network_trials) == 3
    assert network_trials[0]["settings"]["step_size"] == 0.5
    for trials, run in ((circuit_trials, experiment.runs[0]), (network_trials, experiment.runs[3])):
        best_settings = min(trials, key=lambda trial: trial["cost"])["settings"]
        assert {key: run[key] for key in best_settings} == best_settings
    expected = qrl_fed.simulate(**SMALL_SETTINGS, model="linear", seed=1, **best_settings)
    assert run["last_cost"] == expected["rounds"][-1]["cost"]


def test_search_does_not_depend_on_the_validation_data(reference, tmp_path, monkeypatch):
    reference_directory, reference_experiment = reference
    logs = generate_synthetic_fleet(SMALL_SETTINGS["taxis"])
    validation_ids = split_logs(logs, build_config(**SMALL_SETTINGS)).validation.ids
    longitudes = logs.points.lon.copy()
    for taxi_index in map(logs.ids.index, validation_ids):
        rows = slice(*logs.offsets[taxi_index : taxi_index + 2])
        longitudes[rows] = longitudes[rows][::-1]
    modified_logs = replace(logs, points=logs.points._replace(lon=longitudes))
    monkeypatch.setattr(data_cache, "load_source", lambda *_: modified_logs)
    experiment = run_tuned_experiment(tmp_path)
    assert read_trials_by_arm(tmp_path) == read_trials_by_arm(reference_directory)
    assert experiment.runs[0]["last_cost"] != reference_experiment.runs[0]["last_cost"]


def test_each_split_is_searched_separately_and_grid_settings_are_not_tuned(tmp_path, monkeypatch):
    simulation_calls = record_calls(monkeypatch, simulation, "run_simulation")
    scenario = write_scenario(tmp_path, "seeds = [3, 4]\nvary_split = true\n[grid]\ndiscount = [0.5]")
    invocation = invoke_experiment_command(scenario, "--tune", 2, "--out", tmp_path / "out")
    configs = [config for config, *_ in simulation_calls]
    trial_configs = configs[:4]
    assert [config.split_seed for config in trial_configs] == [3, 3, 4, 4]
    assert not any(config.seed in (3, 4) for config in trial_configs)
    assert [config.discount for config in configs] == [0.5] * 6
    assert "A search of 2 trials for each arm on each split" in invocation.stdout
    assert "--tune 2" in (tmp_path / "out/report.html").read_text("utf-8")


def test_resumed_search_matches_an_uninterrupted_one(reference, tmp_path, monkeypatch):
    reference_directory, reference_experiment = reference
    run_simulation = simulation.run_simulation
    call_indices = count()

    def interrupt_fourth_trial(*args, **kwargs):
        if next(call_indices) >= 3:
            raise KeyboardInterrupt
        return run_simulation(*args, **kwargs)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(simulation, "run_simulation", interrupt_fourth_trial)
        run_tuned_experiment(tmp_path, workers=1)
    for trial_count in (4, 0):
        with pytest.raises(InputError, match="begun with --tune 3"):
            run_tuned_experiment(tmp_path, trial_count, resume=True)
    simulation_calls = record_calls(monkeypatch, simulation, "run_simulation")
    assert run_tuned_experiment(tmp_path, resume=True).rounds == reference_experiment.rounds
    assert len(simulation_calls) == 3 + 4  # the remaining trials, then the runs
    assert read_trials_by_arm(tmp_path) == read_trials_by_arm(reference_directory)
    assert len(run_tuned_experiment(tmp_path, resume=True, seeds=[0, 1, 2]).runs) == 6
    assert len(simulation_calls) == 7 + 2  # only the new seed's runs are added


def test_search_finds_a_known_minimum_despite_failed_trials():
    trials = []
    for _ in range(30):
        factors = suggest_factors(["init_range"], trials)
        cost = None if factors["init_range"] < 0.3 else np.log(factors["init_range"] / 3) ** 2
        trials.append({"factors": factors, "cost": cost})
    assert min(trial["cost"] for trial in trials if trial["cost"] is not None) < 0.01


def test_scaled_setting_stays_within_its_limits():
    assert [scale_setting("discount", 0.9, factor) for factor in (0.25, 1, 4)] == [0.975, 0.9, 0.6]
    assert scale_setting("discount", 0.5, 4) == 0
    assert [scale_setting("init_range", np.pi, factor) for factor in (1, 10)] == [np.pi, 10]
