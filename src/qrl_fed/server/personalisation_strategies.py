"""The strategies of personalisation, under which each client continues from the global model and then from its own."""

import math
from collections.abc import Collection

from qrl_fed.config import Config
from qrl_fed.qmodel.model import Model
from qrl_fed.rl.gradient_learner import GradientLearner
from qrl_fed.rl.trainer import get_learner
from qrl_fed.server.network import Network
from qrl_fed.server.optimiser_strategy import SHARED_OWNER, ServerOptimiserStrategy
from qrl_fed.server.rounds import PersonalisationPlan
from qrl_fed.server.strategies import Assignment, LocalOnlyStrategy, Strategy, TrainJob


def divide_episodes(config: Config, client_count: int) -> list[int]:
    """Divide `personalise_episodes` evenly into rounds of whole samples, none longer than a client's usual round."""
    learner = get_learner(config)
    sample_size = learner.episodes_per_sample if isinstance(learner, GradientLearner) else 1
    sample_count = math.ceil(config.personalise_episodes / sample_size)
    usual_sample_count = math.ceil(config.episodes / sample_size / config.count_round_replies(client_count))
    round_count = math.ceil(sample_count / usual_sample_count)
    return [sample_size * len(range(index, sample_count, round_count)) for index in range(round_count)]


class PersonalisationStrategy(LocalOnlyStrategy):
    """Asks every online client in every round, and waits for them all until the deadline.

    Attributes:
        episode_counts: Each client's episodes, by round.
    """

    def __init__(self, config: Config, network: Network, global_strategy: Strategy, model: Model) -> None:
        super().__init__(config, network, global_strategy.get_policy_parameters()[0], model.angle_count)
        self.episode_counts = dict(enumerate(divide_episodes(config, network.client_count), config.rounds + 1))

    def configure_train(self, server_round: int, busy_clients: Collection[int]) -> Assignment:
        episode_count = self.episode_counts[server_round]
        policies = self.list_client_policies()
        jobs = {client: TrainJob(episode_count, policies[client]) for client in self.network.get_online_clients()}
        return Assignment(jobs, max(len(jobs), 1))


class PersonalisationOptimiserStrategy(ServerOptimiserStrategy):
    """For a `GradientLearner`: each client has its own copy of the global model's optimiser state."""

    def __init__(self, strategy: PersonalisationStrategy, global_strategy: ServerOptimiserStrategy) -> None:
        config = global_strategy._config.model_copy(update={"mode": "local", "rounds": max(strategy.episode_counts)})
        client_count = strategy.network.client_count
        super().__init__(strategy, global_strategy._learner, config, global_strategy._model, client_count)
        self._states = {SHARED_OWNER: global_strategy._states[SHARED_OWNER]}
        self._episode_counts = strategy.episode_counts

    def _divide_samples(self, server_round: int, clients: list[int]) -> dict[int, range]:
        """Give each client all of the round's samples, with indices that no other round or client has."""
        count = self._episode_counts[server_round] // self._learner.episodes_per_sample
        starts = {client: ((server_round - 1) * self._client_count + client) * self._sample_count for client in clients}
        return {client: range(start, start + count) for client, start in starts.items()}


def plan_personalisation(
    config: Config, model: Model, network: Network, global_strategy: Strategy
) -> PersonalisationPlan | None:
    """Plan the rounds that follow those of `global_strategy`, or return None if `personalise_episodes` is 0."""
    if not config.personalise_episodes:
        return None

    def make_strategy() -> Strategy:
        strategy = PersonalisationStrategy(config, network, global_strategy, model)
        if isinstance(global_strategy, ServerOptimiserStrategy):
            return PersonalisationOptimiserStrategy(strategy, global_strategy)
        return strategy

    return PersonalisationPlan(len(divide_episodes(config, network.client_count)), make_strategy)
