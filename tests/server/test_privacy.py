"""Client-level differential privacy: the accountant, the mechanism, and what a private run reveals."""

import numpy as np
import pytest
from scipy.optimize import brentq
from scipy.stats import binom, norm
from server.federation import build_small_config, make_stub_client, run_small_simulation, run_with_stub_clients

from qrl_fed.common.errors import InputError
from qrl_fed.qmodel.codec import wrap_angles
from qrl_fed.runtime.edge.availability import Availability
from qrl_fed.runtime.edge.clock import EdgeNetwork
from qrl_fed.runtime.edge.evaluation_cost import EvaluationCost
from qrl_fed.server.network import Network
from qrl_fed.server.privacy import GaussianMechanism, calibrate_mechanism


class DeployedNetwork(Network):
    is_deployed = True


def test_epsilon_without_sampling_is_a_tight_bound_on_the_exact_gaussian_epsilon():
    mechanism = calibrate_mechanism(build_small_config(privacy_epsilon=4, rounds=20), client_count=6)
    mu = np.sqrt(20) / mechanism.noise_multiplier

    def compute_exact_delta(epsilon):
        return norm.cdf(mu / 2 - epsilon / mu) - np.exp(epsilon) * norm.cdf(-mu / 2 - epsilon / mu)

    exact_epsilon = brentq(lambda epsilon: compute_exact_delta(epsilon) - 1e-5, 0, 50)
    assert 3.5 < exact_epsilon <= mechanism.epsilon <= 4


def test_epsilon_with_sampling_matches_the_poisson_subsampled_formula():
    config = build_small_config(privacy_epsilon=2, rounds=50, clients=1000, per_round=100)
    mechanism = calibrate_mechanism(config, client_count=1000)

    def compute_epsilon(order):
        """Expand the Rényi divergence binomially, and convert it to (ε, δ)."""
        k = np.arange(order + 1)
        moment = binom.pmf(k, order, 0.1) @ np.exp(k * (k - 1) / (2 * mechanism.noise_multiplier**2))
        return (50 * np.log(moment) - np.log(1e-5 * order)) / (order - 1) + np.log(1 - 1 / order)

    assert mechanism.epsilon == pytest.approx(min(map(compute_epsilon, range(2, 33))))
    assert 1.99 < mechanism.epsilon <= 2


def test_noisy_mean_has_the_stated_sensitivity_and_noise():
    mechanism = GaussianMechanism(rate=0.1, expected=4, clip=0.5, noise_multiplier=2.0, epsilon=1, delta=1e-5)
    live_indices = np.arange(1, 4001)
    deltas = np.random.default_rng(0).normal(size=(3, 4001)) * [[0.001], [0.001], [100]]
    noise_only, mean_of_two, mean_of_three = (
        mechanism.compute_noisy_mean(deltas[:client_count], live_indices, np.random.default_rng(1))
        for client_count in (0, 2, 3)
    )
    assert np.linalg.norm(mean_of_three - mean_of_two) == pytest.approx(0.5 / 4)
    assert (mean_of_two - noise_only)[live_indices] == pytest.approx(deltas[:2, live_indices].sum(axis=0) / 4)
    assert noise_only[live_indices].std() == pytest.approx(2.0 * 0.5 / 4, rel=0.05)
    assert mean_of_three[0] == 0


def test_delta_is_wrapped_before_it_is_clipped():
    reference_run = run_with_stub_clients(make_stub_client(lambda _: 0.01), privacy_epsilon=4)
    shifted_run = run_with_stub_clients(make_stub_client(lambda _: 0.01 + 2 * np.pi), privacy_epsilon=4)
    assert wrap_angles(shifted_run.parameters - reference_run.parameters) == pytest.approx(0, abs=1e-5)


def test_clients_are_sampled_independently_and_their_weights_are_ignored():
    def get_delta(request):
        return 0.001 * request.client

    settings = {"privacy_epsilon": 4, "clients": 40, "per_round": 10, "rounds": 30}
    unweighted_run = run_with_stub_clients(make_stub_client(get_delta), **settings)
    weighted_run = run_with_stub_clients(make_stub_client(get_delta, lambda client: 1.0 + client), **settings)
    sample_sizes = [record["sampled"] for record in unweighted_run.rounds[1:]]
    assert np.mean(sample_sizes) == pytest.approx(10, abs=1.5)
    assert np.var(sample_sizes) == pytest.approx(7.5, abs=4)
    assert np.array_equal(unweighted_run.parameters, weighted_run.parameters)


def test_deployment_uses_unseeded_noise_and_records_no_participants():
    first_run, second_run = (
        run_with_stub_clients(make_stub_client(lambda _: 0), DeployedNetwork(6), privacy_epsilon=4) for _ in range(2)
    )
    assert not np.array_equal(first_run.parameters, second_run.parameters)
    assert first_run.rounds[-1].keys() == first_run.rounds[0].keys()


def test_unresponsive_client_changes_neither_round_times_nor_other_participants():
    """Compare adjacent fleets. All clients but client 0 go offline after 290 s, so waiting for it would lose them."""
    settings = {"privacy_epsilon": 1, "clients": 40, "per_round": 30, "rounds": 6, "links": {"lte": 1}}

    def run_fleet(unresponsive_clients):
        availability = Availability([np.array([[0, 290.0 if client else 50_000]]) for client in range(40)])
        availability.get_remaining_online_seconds = lambda client, _: -1 if client in unresponsive_clients else 1e9
        network = EdgeNetwork(build_small_config(**settings), 40, [EvaluationCost(1)], lambda _: 1, 0, availability)
        return run_with_stub_clients(
            make_stub_client(lambda request: 0.1 if request.client else 0.0), network, **settings
        )

    full_run = run_fleet(unresponsive_clients=set())
    adjacent_run = run_fleet(unresponsive_clients={0})
    assert any(0 in record["clients"] for record in full_run.rounds[1:])
    for record, adjacent_record in zip(full_run.rounds[1:], adjacent_run.rounds[1:], strict=True):
        assert record["clock_seconds"] == adjacent_record["clock_seconds"] == 300 * record["round"]
        assert set(record["clients"]) - {0} == set(adjacent_record["clients"])
    assert np.array_equal(full_run.parameters, adjacent_run.parameters)  # client 0's delta is zero


def test_private_result_has_no_client_angles_or_metrics():
    result = run_small_simulation(privacy_epsilon=4)
    assert result["client_angles"] == []
    assert not any("loss" in record or "episode_return" in record for record in result["rounds"])
    assert {record[key] for record in result["rounds"][1:] for key in ("steps", "updates", "circuits", "shots")} == {0}
    assert 3.9 < result["privacy"]["epsilon"] <= 4


@pytest.mark.parametrize("epsilon", [1e-9, 1e-3, 1e9])
def test_extreme_epsilon_is_satisfied_or_rejected(epsilon):
    try:
        assert (
            calibrate_mechanism(build_small_config(privacy_epsilon=epsilon, per_round=3), client_count=6).epsilon
            <= epsilon
        )
    except InputError as error:
        assert "privacy_epsilon" in str(error)
