"""Refitting the centres to the clients' data with fit_centres = 'fleet', from the settings to the stored run."""

import numpy as np
import pytest
from server.federation import (
    SMALL_SETTINGS,
    build_small_config,
    get_deterministic_fields,
    get_prepared_data,
    make_interrupt_callback,
    run_small_simulation,
)

import qrl_fed
from qrl_fed import InputError
from qrl_fed.client.client_app import ClientContext, make_client_app
from qrl_fed.config import build_config
from qrl_fed.data.frame import project_logs
from qrl_fed.data.load import load_logs
from qrl_fed.data.load_summary import describe_refit
from qrl_fed.runtime import simulation
from qrl_fed.runtime.grid import make_node_context
from qrl_fed.runtime.server_setup import ignore_event
from qrl_fed.server.analytics import FederatedAnalytics
from qrl_fed.server.network import FIRST_NODE_ID
from qrl_fed.storage.run_directory import open_run
from qrl_fed.tasks.trajectory.client import decode_trajectory_payload
from qrl_fed.tasks.trajectory.client_data import SimulatedClients
from qrl_fed.tasks.trajectory.preparation import split_fleet
from qrl_fed.tasks.trajectory.refit import FLEET_PASSES, compute_vertex_sums, refit_problem

REFIT_SETTINGS = {"fit_centres": "fleet", "rounds": 2}


def test_refitted_centres_match_unmasked_sums_over_all_client_taxis():
    evaluator, logs, _ = get_prepared_data()
    initial_problem = evaluator.problem
    objective = evaluator.objective
    trajectories, _, taxi_indices = project_logs(objective.quantise_logs(logs, 0.5), evaluator.frame)
    expected_problem = initial_problem
    previous_sums = compute_vertex_sums(objective, expected_problem, trajectories, taxi_indices)
    for _ in range(FLEET_PASSES):
        sums = compute_vertex_sums(objective, expected_problem, trajectories, taxi_indices)
        has_enough_taxis = previous_sums[3] >= 5
        expected_problem = refit_problem(expected_problem, sums * has_enough_taxis)
        previous_sums = sums
    result, policy = simulation.run_simulation(
        build_small_config(**REFIT_SETTINGS), None, ignore_event, get_prepared_data()
    )
    centres = decode_trajectory_payload(policy.task_payload).problem.centres
    np.testing.assert_allclose(centres.xy, expected_problem.centres.xy, atol=1e-4)
    assert evaluator.problem is initial_problem  # other runs share this PreparedData

    refit = result["refit"]
    server_baselines = evaluator.baselines
    assert (refit["asked"], refit["clients"], refit["passes"]) == (6, 6, FLEET_PASSES)
    assert refit["server"]["optimum"] == server_baselines["optimum"]
    assert refit["fleet"]["optimum"]["od"] == result["baselines"]["optimum"]["od"] < server_baselines["optimum"]["od"]
    last_round = result["rounds"][-1]
    expected_cost = last_round["cost"] * last_round["od"] / last_round["val_cr"] / server_baselines["never"]["od"]
    assert refit["fleet"]["policy"]["cost"] == pytest.approx(expected_cost)
    assert f"{refit['fleet']['optimum']['cost']:.3f} with the fleet's" in " ".join(describe_refit(refit))


def test_server_receives_no_position_for_a_vertex_with_few_taxis(monkeypatch):
    totals = []
    compute_secure_sum = FederatedAnalytics.compute_secure_sum

    def compute_and_record(*arguments):
        totals.append(compute_secure_sum(*arguments))
        return totals[-1]

    monkeypatch.setattr(FederatedAnalytics, "compute_secure_sum", compute_and_record)
    run_small_simulation(**REFIT_SETTINGS)
    position_sums, taxi_counts = np.split(np.reshape(totals, (len(totals), 4, -1)), [3], axis=1)
    assert (taxi_counts == 1).any()
    assert position_sums.any()
    assert not position_sums[0].any()
    assert not (position_sums[1:] * (taxi_counts[:-1] < 5)).any()


def test_unchanged_centres_are_not_reported_as_refitted():
    settings = SMALL_SETTINGS | REFIT_SETTINGS
    refit = qrl_fed.simulate(**settings, partition="taxi", client_taxis=5, centres=200, progress=False)["refit"]
    assert (refit["clients"], refit["passes"]) == (5, 0)
    assert "still the server's" in next(describe_refit(refit))


@pytest.mark.parametrize("consenting_count", [4, 5])
def test_clients_without_consent_still_train_and_too_few_consents_are_reported(monkeypatch, consenting_count):
    def make_engine(open_task, get_store, map_function, model=None, compute_sums=None, learner=None):
        def open_client_context(context):
            has_consented = context.node_id - FIRST_NODE_ID < consenting_count
            shared_sums = compute_sums if has_consented else None
            return ClientContext(open_task, get_store(), model=model, compute_sums=shared_sums, is_simulated=True)

        app = make_client_app(open_client_context)
        return lambda messages: [app(message, make_node_context(message.metadata.dst_node_id)) for message in messages]

    monkeypatch.setattr(simulation, "make_thread_engine", make_engine)
    result = run_small_simulation(**REFIT_SETTINGS)
    refit = result["refit"]
    assert refit["clients"] == consenting_count
    assert (refit["passes"] > 0) == (consenting_count == 5)
    assert len(result["rounds"][-1]["clients"]) == 6
    if consenting_count < 5:
        assert get_deterministic_fields(result) == get_deterministic_fields(run_small_simulation(rounds=2))
        [line] = describe_refit(refit)
        assert "needs 5 clients, and only 4 of 6" in line
        assert "--share-centres" in line


@pytest.mark.parametrize("last_round", [0, 1])
def test_resumed_run_restores_the_centres_and_the_clock_without_new_sums(tmp_path, monkeypatch, last_round):
    settings = REFIT_SETTINGS | {"links": {"lte": 1}, "secure": True}
    expected_result = run_small_simulation(**settings)
    assert expected_result["rounds"][1]["bytes"] > 10 * expected_result["rounds"][2]["bytes"]
    with pytest.raises(KeyboardInterrupt), open_run(tmp_path) as run_directory:
        run_small_simulation(run_directory, make_interrupt_callback(last_round), **settings)
    monkeypatch.setattr(SimulatedClients, "compute_sums", None)
    with open_run(tmp_path, resume=True) as run_directory:
        resumed_result = run_small_simulation(run_directory, **settings)
    assert get_deterministic_fields(resumed_result) == get_deterministic_fields(expected_result)
    assert resumed_result["refit"] == expected_result["refit"]


@pytest.mark.parametrize("objective", ["tracking", "routes"])
def test_score_reproduces_a_run_with_refitted_centres_and_a_reference_district(tmp_path, objective):
    overrides = {"reference_district": True, "objective": objective, "taxis": 80, "progress": False}
    result = qrl_fed.simulate(out=tmp_path, **SMALL_SETTINGS | REFIT_SETTINGS | overrides)
    assert result["refit"]["fleet"]["optimum"]["od"] < result["refit"]["server"]["optimum"]["od"]
    assert qrl_fed.score(tmp_path).items() <= result["rounds"][-1].items()


def test_experiment_treats_fleet_and_server_centres_as_different_tasks():
    scenario = SMALL_SETTINGS | {"rounds": 1, "seeds": [0], "grid": {"fit_centres": ["fleet", "server"]}}
    fleet_arm, server_arm = qrl_fed.experiment(scenario, progress=False).summary["arms"]
    assert fleet_arm["task"] != server_arm["task"]
    assert server_arm["last"]["cost"]["mean"] == run_small_simulation(rounds=1)["rounds"][-1]["cost"]


def compute_position_spread(logs):
    """Return the standard deviation of the taxis' median positions, summed over longitude and latitude."""
    taxi_points = [logs.get_taxi_points(index) for index in range(len(logs.ids))]
    return np.std([[np.median(points.lon), np.median(points.lat)] for points in taxi_points], axis=0).sum()


def test_reference_district_selects_nearby_taxis_and_drops_none():
    logs = load_logs(build_config(taxis=200))
    default_split = split_fleet(logs, build_config(reference_district=False))
    district_split = split_fleet(logs, build_config(reference_district=True))
    assert district_split.validation.ids == default_split.validation.ids
    expected_ids = sorted(default_split.reference.ids + default_split.clients.ids)
    assert sorted(district_split.reference.ids + district_split.clients.ids) == expected_ids
    assert len(district_split.reference.ids) == len(default_split.reference.ids)
    assert compute_position_spread(district_split.reference) < 0.7 * compute_position_spread(default_split.reference)


@pytest.mark.parametrize(
    ("settings", "expected_error"),
    [
        ({"privacy_epsilon": 4}, "privacy_epsilon unset"),
        ({"clients": 4}, "5 clients, not 4"),
        ({"objective": "paper"}, "'tracking' or 'routes'"),
        ({"mode": "local"}, "federated"),
        ({"env": "CartPole-v1"}, "the task for GPS logs"),
    ],
)
def test_settings_incompatible_with_a_refit_are_rejected(settings, expected_error):
    with pytest.raises(InputError, match=f"fit_centres = 'fleet' needs .*{expected_error}"):
        build_config(fit_centres="fleet", **settings)
