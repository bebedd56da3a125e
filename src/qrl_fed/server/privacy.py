"""Client-level differential privacy: the Gaussian mechanism on a Poisson sample of clipped updates.

The guarantee depends only on this file. None of the following depends on whether any one client replies: when each
round starts and ends, which other clients are sampled, their jobs, the divisor of the sum, and the rounds' records.
"""

from collections.abc import Collection
from functools import partial
from typing import NamedTuple

import numpy as np

from qrl_fed.common.errors import InputError, require_python_build
from qrl_fed.common.records import RoundMetrics
from qrl_fed.common.rng import make_rng
from qrl_fed.config.groups import PrivacySettings
from qrl_fed.server.strategies import Assignment, ClientUpdate, FedAvg, StrategyState, TrainJob

# Integer orders have a closed form. The series for fractional orders is slow, and often fails to converge.
RENYI_ORDERS = (*range(2, 33), 48, 64, 128, 256, 512)


class GaussianMechanism(NamedTuple):
    """A calibrated mechanism. The field names are the keys of `privacy` in result.json."""

    rate: float  # the probability that a client is sampled for a round
    expected: float  # the expected number of clients in a round, which divides the sum instead of the actual number
    clip: float  # the maximum L2 norm of a client's delta
    noise_multiplier: float  # the noise's standard deviation, divided by `clip`
    epsilon: float  # of the whole run
    delta: float  # of the whole run

    def compute_noisy_mean(self, deltas: np.ndarray, live_indices: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Clip the clients' deltas, sum them, add noise, and divide by the expected number of clients.

        Args:
            deltas: Shape (client_count, parameter_count). `client_count` may be 0.
            live_indices: The parameters that affect the model's output. The others get no update, and so no noise.
            rng: The source of the noise.

        Returns:
            float64 of shape (parameter_count,).
        """
        live_deltas = deltas[:, live_indices]
        norms = np.linalg.norm(live_deltas, axis=1, keepdims=True)
        clipped_sum = (live_deltas * self.clip / np.maximum(norms, self.clip)).sum(axis=0)
        noise = rng.normal(0, self.noise_multiplier * self.clip, len(live_indices))
        noisy_mean = np.zeros(deltas.shape[1])
        noisy_mean[live_indices] = (clipped_sum + noise) / self.expected
        return noisy_mean


def require_accountant() -> None:
    """Raise InputError unless dp-accounting is available."""
    require_python_build("dp_accounting", "privacy_epsilon")


def calibrate_mechanism(settings: PrivacySettings, client_count: int) -> GaussianMechanism:
    """Find the minimum noise that keeps the whole run within `privacy_epsilon`, with dp-accounting's RDP accountant.

    Args:
        settings: The run's settings.
        client_count: The number of registered clients.

    Returns:
        The mechanism, with the ε that it achieves.

    Raises:
        InputError: If dp-accounting is unavailable, or no noise multiplier achieves `privacy_epsilon`.
    """
    require_accountant()
    import dp_accounting as dp

    expected_count = min(settings.per_round or client_count, client_count)
    sampling_rate = expected_count / client_count

    def make_run_event(noise_multiplier: float) -> dp.DpEvent:
        round_event = dp.PoissonSampledDpEvent(sampling_rate, dp.GaussianDpEvent(noise_multiplier))
        return dp.SelfComposedDpEvent(round_event, max(settings.rounds, 1))

    make_accountant = partial(dp.rdp.RdpAccountant, RENYI_ORDERS)
    delta = settings.privacy_delta
    try:
        multiplier = dp.calibrate_dp_mechanism(
            make_accountant, make_run_event, settings.privacy_epsilon, delta, tol=1e-3
        )
    except dp.mechanism_calibration.NoBracketIntervalFoundError:
        raise InputError(
            f"no noise multiplier achieves privacy_epsilon = {settings.privacy_epsilon:g}: choose a larger value"
        ) from None
    epsilon = float(make_accountant().compose(make_run_event(multiplier)).get_epsilon(delta))
    return GaussianMechanism(sampling_rate, expected_count, settings.privacy_clip, float(multiplier), epsilon, delta)


class DPFedAvg:
    """A strategy that wraps a FedAvg, and updates its parameters only with noisy means."""

    allows_client_metrics = False  # the guarantee covers only the parameters
    can_stop_early = False  # an early stop would reveal to the other clients that their peers had failed

    def __init__(self, strategy: FedAvg, settings: PrivacySettings, live_indices: np.ndarray) -> None:
        self._strategy = strategy
        self._network = strategy.network
        self._settings = settings
        self._live_indices = live_indices
        self._round_deadline = 0.0
        self.mechanism = calibrate_mechanism(settings, self._network.client_count)

    def configure_train(self, server_round: int, busy_clients: Collection[int]) -> Assignment:
        """Start without waiting for clients, sample each one independently, and give each a fixed episode count."""
        online_clients = sorted(self._network.get_online_clients(wait=False))
        self._round_deadline = self._network.get_time() + self._settings.deadline
        draws = self._make_rng("sample", server_round).random(max(online_clients, default=0) + 1)
        episode_count = max(self._settings.episodes // int(self.mechanism.expected), 1)
        job = TrainJob(episode_count, self._strategy.parameters)
        jobs = {client: job for client in online_clients if draws[client] < self.mechanism.rate}
        return Assignment(jobs, min_reply_count=len(jobs))

    def aggregate_train(self, server_round: int, updates: list[ClientUpdate]) -> None:
        deltas = self._strategy.compute_deltas(updates)
        rng = self._make_rng("noise", server_round)
        self._strategy.apply_server_update(self.mechanism.compute_noisy_mean(deltas, self._live_indices, rng))
        # If a round could end before its deadline, one unresponsive client would delay all later rounds.
        self._network.sleep_until(self._round_deadline)

    def _make_rng(self, purpose: str, server_round: int) -> np.random.Generator:
        """A simulation is reproducible, and so is not private. A deployment must not use the recorded seed."""
        if self._network.is_deployed:
            return np.random.default_rng()
        return make_rng(self._settings.seed, purpose, server_round)

    def redact_round_metrics(self, metrics: RoundMetrics) -> RoundMetrics:
        """A deployment records nothing, because a list of participants would undo the amplification by sampling."""
        return {} if self._network.is_deployed else metrics | {"kept_model": False}

    def get_client_angles(self) -> list[list[float]]:
        return []

    def get_policy_parameters(self) -> list[np.ndarray]:
        return self._strategy.get_policy_parameters()

    def list_client_policies(self) -> list[np.ndarray]:
        return self._strategy.list_client_policies()

    def get_state(self) -> StrategyState:
        return self._strategy.get_state()

    def restore_state(self, state: StrategyState) -> None:
        self._strategy.restore_state(state)
