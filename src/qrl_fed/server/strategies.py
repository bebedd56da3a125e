"""The strategy interface and the built-in strategies. A strategy samples clients and aggregates their updates."""

import math
from collections.abc import Collection
from typing import NamedTuple, Protocol

import numpy as np

from qrl_fed.common.records import RoundMetrics
from qrl_fed.common.rng import make_rng
from qrl_fed.config.groups import FederationSettings
from qrl_fed.server.aggregate import COUNT_TOLERANCE, aggregate_parameters, apply_delta, compute_delta
from qrl_fed.server.network import Network

MAX_SCORED_CLIENTS = 10  # with mode = 'local', a round's score is the mean over this many clients' policies
MAX_RECORDED_CLIENTS = 50  # the result stores the angles of this many of the last round's clients

StrategyState = dict[str, np.ndarray]


class TrainJob(NamedTuple):
    """One client's work for one round."""

    episode_count: int
    parameters: np.ndarray  # float32 [parameter_count]
    context: tuple[float, ...] = ()  # the learner's `TrainingJob.context`


class Assignment(NamedTuple):
    """The work that a strategy assigns at the start of a round."""

    jobs: dict[int, TrainJob]  # by client
    min_reply_count: int  # the round ends with this many valid replies, or at its deadline
    asynchronous: bool = False  # whether the remaining clients may continue into later rounds


class ClientUpdate(NamedTuple):
    """A client's valid reply. Both arrays have shape (parameter_count,)."""

    client: int
    staleness: int  # the number of rounds since the request was sent
    received_parameters: np.ndarray  # as the client received them, so possibly stale or quantised
    parameters: np.ndarray  # after training
    weight: float


class Strategy(Protocol):
    """The round loop's interface to a federated learning algorithm.

    Attributes:
        allows_client_metrics: Whether clients may send a weight and metrics as well as their parameters.
        can_stop_early: Whether the run may end early because its clients fail.
    """

    allows_client_metrics: bool
    can_stop_early: bool

    def configure_train(self, server_round: int, busy_clients: Collection[int]) -> Assignment:
        """Sample the round's clients, and assign their work.

        Args:
            server_round: The round that is starting, from 1.
            busy_clients: The clients that are still training for an earlier round, and must not be sampled.

        Returns:
            The clients' jobs, and the condition that ends the round.
        """

    def aggregate_train(self, server_round: int, updates: list[ClientUpdate]) -> None:
        """Update the global parameters.

        Args:
            server_round: The round that is ending.
            updates: The valid replies, sorted by client. The list may be empty.
        """

    def get_policy_parameters(self) -> list[np.ndarray]:
        """Get the policies to score.

        Returns:
            Parameters, each float32 of shape (parameter_count,). The run stores the first.
        """

    def list_client_policies(self) -> list[np.ndarray]:
        """List the policy that each client would use now.

        Returns:
            For each client, parameters as float32 of shape (parameter_count,).
        """

    def redact_round_metrics(self, metrics: RoundMetrics) -> RoundMetrics:
        """Filter a round's metrics before they are stored.

        Args:
            metrics: The participation and training metrics of the round that has just ended.

        Returns:
            The metrics that the round's record may contain.
        """

    def get_client_angles(self) -> list[list[float]]:
        """Get some of the last round's replies, for the report.

        Returns:
            `angle_count` angles for each of at most `MAX_RECORDED_CLIENTS` clients.
        """

    def get_state(self) -> StrategyState:
        """Get the state that a checkpoint stores.

        Returns:
            Arrays, by name.
        """

    def restore_state(self, state: StrategyState) -> None:
        """Resume from a checkpoint.

        Args:
            state: The result of `get_state`.
        """


class FedAvg:
    """Synchronous federated averaging (McMahan et al., 2017), with an aggregation rule and server momentum.

    The `strategy` setting accepts this class or a subclass, which the server instantiates for each run.

    Args:
        settings: The run's settings.
        network: The clients' availability.
        initial_parameters: float32 of shape (parameter_count,).
        angle_count: The number of leading parameters that are angles.
    """

    allows_client_metrics = True
    can_stop_early = True

    def __init__(
        self, settings: FederationSettings, network: Network, initial_parameters: np.ndarray, angle_count: int
    ) -> None:
        self.settings = settings
        self.network = network
        self.angle_count = angle_count
        self.parameters = initial_parameters
        self.velocity = np.zeros(len(initial_parameters))
        self.client_angles = np.empty((0, angle_count))

    def configure_train(self, server_round: int, busy_clients: Collection[int]) -> Assignment:
        return self.assign_episodes(self.sample_clients(server_round, busy_clients))

    def sample_clients(self, server_round: int, busy_clients: Collection[int]) -> list[int]:
        """Sample idle online clients until `per_round` clients are training. Without `per_round`, take them all."""
        online_clients = np.sort(np.fromiter(self.network.get_online_clients(), int))
        idle_clients = np.setdiff1d(online_clients, list(busy_clients), assume_unique=True)
        sample_size = len(idle_clients)
        if self.settings.per_round:
            sample_size = min(self.settings.per_round - len(busy_clients), sample_size)
        rng = make_rng(self.settings.seed, "sample", server_round)
        return sorted(rng.choice(idle_clients, sample_size, replace=False).tolist())

    def assign_episodes(self, clients: list[int]) -> Assignment:
        """Divide the round's episodes evenly among `clients`, with at least one each."""
        base_count, remainder = divmod(self.settings.episodes, max(len(clients), 1))
        jobs = {}
        for index, client in enumerate(clients):
            episode_count = base_count + 1 if index < remainder else base_count
            jobs[client] = TrainJob(max(episode_count, 1), self.parameters)
        quorum_count = math.ceil(self.settings.quorum * len(clients) - COUNT_TOLERANCE)
        return Assignment(jobs, max(quorum_count, 1))

    def aggregate_train(self, server_round: int, updates: list[ClientUpdate]) -> None:
        if not updates:
            return
        client_parameters = apply_delta(self.parameters, self.compute_deltas(updates), self.angle_count)
        aggregated = aggregate_parameters(
            self.settings, client_parameters, self.get_weights(updates), self.parameters, self.angle_count
        )
        self.record_client_angles(updates)
        self.apply_server_update(compute_delta(aggregated, self.parameters, self.angle_count))

    def get_weights(self, updates: list[ClientUpdate]) -> np.ndarray:
        """Return the clients' weights, capped at `max_weight`, as float64 of shape (client_count,)."""
        return np.array([min(update.weight, self.settings.max_weight) for update in updates], float)

    def record_client_angles(self, updates: list[ClientUpdate]) -> None:
        """Store the result of `get_client_angles`. Call it before the global parameters change."""
        if self.settings.secure:  # the only update is then the mean over the clients
            return
        deltas = self.compute_deltas(updates[:MAX_RECORDED_CLIENTS])
        self.client_angles = apply_delta(self.parameters, deltas, self.angle_count)[:, : self.angle_count]

    def compute_deltas(self, updates: list[ClientUpdate]) -> np.ndarray:
        """Return each client's trained minus received parameters, of shape (client_count, parameter_count)."""
        deltas = [compute_delta(update.parameters, update.received_parameters, self.angle_count) for update in updates]
        return np.reshape(deltas, (-1, len(self.parameters)))

    def apply_server_update(self, delta: np.ndarray) -> None:
        """Add `delta` [parameter_count] to the global parameters, with momentum."""
        self.velocity = self.settings.server_momentum * self.velocity + delta
        self.parameters = apply_delta(self.parameters, self.velocity, self.angle_count)

    def get_policy_parameters(self) -> list[np.ndarray]:
        return [self.parameters]

    def list_client_policies(self) -> list[np.ndarray]:
        return [self.parameters] * self.network.client_count

    def redact_round_metrics(self, metrics: RoundMetrics) -> RoundMetrics:
        return metrics

    def get_client_angles(self) -> list[list[float]]:
        return self.client_angles.tolist()

    def get_state(self) -> StrategyState:
        return {"vector": self.parameters, "velocity": self.velocity, "replies": self.client_angles}

    def restore_state(self, state: StrategyState) -> None:
        self.parameters = state["vector"]
        self.velocity = state["velocity"]
        self.client_angles = state["replies"]


class FedBuff(FedAvg):
    """Buffered asynchronous aggregation (Nguyen et al., 2022).

    A round ends after `buffer` replies, while the other clients continue to train. Stale deltas are scaled down.
    """

    def configure_train(self, server_round: int, busy_clients: Collection[int]) -> Assignment:
        buffer_size = self.settings.buffer or 1
        job = TrainJob(max(self.settings.episodes // buffer_size, 1), self.parameters)
        jobs = dict.fromkeys(self.sample_clients(server_round, busy_clients), job)
        return Assignment(jobs, buffer_size, asynchronous=True)

    def compute_deltas(self, updates: list[ClientUpdate]) -> np.ndarray:
        divisors = np.array([[1 + update.staleness] for update in updates]) ** self.settings.staleness
        return super().compute_deltas(updates) / divisors


class LocalOnlyStrategy(FedAvg):
    """A baseline without aggregation: each client continues from the parameters of its last reply."""

    def __init__(
        self, settings: FederationSettings, network: Network, initial_parameters: np.ndarray, angle_count: int
    ) -> None:
        super().__init__(settings, network, initial_parameters, angle_count)
        self.client_parameters: dict[int, np.ndarray] = {}

    def configure_train(self, server_round: int, busy_clients: Collection[int]) -> Assignment:
        assignment = super().configure_train(server_round, busy_clients)
        jobs = {
            client: job._replace(parameters=self.client_parameters.get(client, self.parameters))
            for client, job in assignment.jobs.items()
        }
        return Assignment(jobs, assignment.min_reply_count)

    def aggregate_train(self, server_round: int, updates: list[ClientUpdate]) -> None:
        self.client_parameters |= {update.client: update.parameters for update in updates}

    def list_client_policies(self) -> list[np.ndarray]:
        return [self.client_parameters.get(client, self.parameters) for client in range(self.network.client_count)]

    def get_policy_parameters(self) -> list[np.ndarray]:
        if not self.client_parameters:
            return [self.parameters]
        return [self.client_parameters[client] for client in sorted(self.client_parameters)[:MAX_SCORED_CLIENTS]]

    def get_state(self) -> StrategyState:
        return {
            "clients": np.array(list(self.client_parameters), int),
            "own": np.array(list(self.client_parameters.values()), np.float32),
        }

    def restore_state(self, state: StrategyState) -> None:
        self.client_parameters = dict(zip(state["clients"].tolist(), state["own"], strict=True))
