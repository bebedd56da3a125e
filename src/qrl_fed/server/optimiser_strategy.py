"""The strategy of a `GradientLearner`: another strategy aggregates the clients' gradients, and the learner steps."""

import math
from collections.abc import Collection

import numpy as np

from qrl_fed.common.records import RoundMetrics
from qrl_fed.common.rng import make_rng
from qrl_fed.common.validation import attribute_errors_to, check_array
from qrl_fed.config import Config
from qrl_fed.qmodel.model import Model
from qrl_fed.rl.gradient_learner import UPDATE_SCALE, GradientLearner
from qrl_fed.rl.state import State, check_array_like
from qrl_fed.server.aggregate import compute_delta
from qrl_fed.server.strategies import MAX_SCORED_CLIENTS, Assignment, ClientUpdate, Strategy, StrategyState, TrainJob
from qrl_fed.storage.checkpoint import OPTIMISER_PREFIX

SHARED_OWNER = -1  # in place of a client's index, for the state of the global model
# A gradient is rounded to about this many levels per unit. The aggregation's rounding error is below half a level.
GRADIENT_LEVELS = 1024
_OWNERS_KEY = f"{OPTIMISER_PREFIX}owners"


def count_max_requests(learner: GradientLearner, config: Config, client_count: int) -> tuple[int, int]:
    """Return upper bounds on the numbers of training requests and of training episodes in a whole run."""
    sample_count = config.episodes // learner.episodes_per_sample
    sampled_count = min(config.per_round or client_count, client_count)
    if not (config.privacy_epsilon or config.buffer):
        return config.rounds * min(sampled_count, sample_count), config.rounds * config.episodes
    # With differential privacy, a round may sample every client. With a buffer, it may restart every sampled client.
    request_count = config.rounds * (client_count if config.privacy_epsilon else sampled_count)
    samples_per_request = _count_fixed_samples(sample_count, config, client_count)
    return request_count, request_count * samples_per_request * learner.episodes_per_sample


def _count_fixed_samples(sample_count: int, config: Config, client_count: int) -> int:
    """Return each client's share of a round's `sample_count`, under differential privacy or with a buffer."""
    return max(sample_count // config.count_round_replies(client_count), 1)


class ServerOptimiserStrategy:
    """Wraps any strategy, which samples the clients and aggregates their updates as usual.

    The wrapped strategy's parameters are only an accumulator: their change in a round is the aggregated gradient.
    The policy is in the learner's state, so it depends on the clients only through that aggregate, and a strategy that
    keeps its own copy of the parameters between rounds stays consistent.

    Attributes:
        strategy: The wrapped strategy.
    """

    def __init__(
        self, strategy: Strategy, learner: GradientLearner, config: Config, model: Model, client_count: int
    ) -> None:
        self.strategy = strategy
        self.allows_client_metrics = strategy.allows_client_metrics
        self.can_stop_early = strategy.can_stop_early
        self._learner = learner
        self._config = config
        self._model = model
        self._client_count = client_count
        self._sample_count = config.episodes // learner.episodes_per_sample  # in a round
        # With mode = 'local', each client that has replied owns a state too.
        self._states = {SHARED_OWNER: learner.init_server_state(strategy.get_policy_parameters()[0])}

    def configure_train(self, server_round: int, busy_clients: Collection[int]) -> Assignment:
        assignment = self.strategy.configure_train(server_round, busy_clients)
        if assignment.asynchronous or self._config.privacy_epsilon:
            samples = self._assign_fixed_samples(server_round, list(assignment.jobs))
            min_reply_count = assignment.min_reply_count
        else:
            samples = self._divide_samples(server_round, list(assignment.jobs))
            min_reply_count = math.ceil(assignment.min_reply_count * len(samples) / max(len(assignment.jobs), 1))
        jobs = {}
        for client, indices in sorted(samples.items()):
            state = self._states.get(client, self._states[SHARED_OWNER])
            context = self._learner.make_context(state, self._config, server_round, indices.start)
            episode_count = len(indices) * self._learner.episodes_per_sample
            jobs[client] = TrainJob(episode_count, state["parameters"].copy(), tuple(context))
        return Assignment(jobs, min_reply_count, assignment.asynchronous)

    def _assign_fixed_samples(self, server_round: int, clients: list[int]) -> dict[int, range]:
        """Give each client sample indices that do not depend on which other clients take part."""
        count = _count_fixed_samples(self._sample_count, self._config, self._client_count)
        samples = {}
        for client in clients:
            start = ((server_round - 1) * self._client_count + client) * count
            samples[client] = range(start, start + count)
        return samples

    def _divide_samples(self, server_round: int, clients: list[int]) -> dict[int, range]:
        """Divide the round's samples evenly among `clients`. If they are more, a random subset gets one each."""
        rng = make_rng(self._config.seed, "divide samples", server_round)
        selected_clients = rng.permutation(clients)[: self._sample_count].tolist()
        offset = (server_round - 1) * self._sample_count
        samples = {}
        for index, client in enumerate(selected_clients):
            start = self._sample_count * index // len(selected_clients)
            stop = self._sample_count * (index + 1) // len(selected_clients)
            samples[client] = range(offset + start, offset + stop)
        return samples

    def aggregate_train(self, server_round: int, updates: list[ClientUpdate]) -> None:
        angle_count = self._model.angle_count
        deltas = [compute_delta(update.parameters, update.received_parameters, angle_count) for update in updates]
        if self._config.mode == "local":
            for update, delta in zip(updates, deltas, strict=True):
                initial_state = {name: array.copy() for name, array in self._states[SHARED_OWNER].items()}
                self._apply_gradient(self._states.setdefault(update.client, initial_state), delta, server_round)
            return
        accumulator = self.strategy.get_policy_parameters()[0].copy()
        rebased_updates = [
            update._replace(received_parameters=accumulator, parameters=accumulator + delta)
            for update, delta in zip(updates, deltas, strict=True)
        ]
        self.strategy.aggregate_train(server_round, rebased_updates)
        aggregated_delta = compute_delta(self.strategy.get_policy_parameters()[0], accumulator, angle_count)
        self._apply_gradient(self._states[SHARED_OWNER], aggregated_delta, server_round)

    def _apply_gradient(self, state: State, delta: np.ndarray, server_round: int) -> None:
        """Round the gradient, so that a mean of integer estimates is exact however the clients divided them."""
        level_count = self._sample_count * max(GRADIENT_LEVELS // self._sample_count, 1)
        gradient = np.rint(delta / UPDATE_SCALE * level_count) / level_count
        self._learner.update_server_state(state, gradient, self._model, self._config, server_round)

    def get_policy_parameters(self) -> list[np.ndarray]:
        owners = sorted(self._states.keys() - {SHARED_OWNER})[:MAX_SCORED_CLIENTS] or [SHARED_OWNER]
        return [self._states[owner]["parameters"].copy() for owner in owners]

    def list_client_policies(self) -> list[np.ndarray]:
        shared_state = self._states[SHARED_OWNER]
        return [self._states.get(client, shared_state)["parameters"].copy() for client in range(self._client_count)]

    def redact_round_metrics(self, metrics: RoundMetrics) -> RoundMetrics:
        return self.strategy.redact_round_metrics(metrics)

    def get_client_angles(self) -> list[list[float]]:
        return []  # no client trains a model

    def get_state(self) -> StrategyState:
        stacked_states = {
            OPTIMISER_PREFIX + name: np.stack([state[name] for state in self._states.values()])
            for name in self._states[SHARED_OWNER]
        }
        return self.strategy.get_state() | stacked_states | {_OWNERS_KEY: np.array(list(self._states), np.int64)}

    def restore_state(self, state: StrategyState) -> None:
        self.strategy.restore_state(state)
        initial_state = self._states[SHARED_OWNER]
        with attribute_errors_to("the checkpoint"):
            owners = check_array(_OWNERS_KEY, state[_OWNERS_KEY], np.int64, (None,), SHARED_OWNER).tolist()
            stacked_states = {}
            for name, array in initial_state.items():
                key = OPTIMISER_PREFIX + name
                expected = np.broadcast_to(array, (len(owners), *array.shape))
                stacked_states[name] = check_array_like(key, state[key], expected)
            for index, owner in enumerate(owners):
                self._states[owner] = {name: arrays[index].copy() for name, arrays in stacked_states.items()}
                self._learner.validate_server_state(self._states[owner])
