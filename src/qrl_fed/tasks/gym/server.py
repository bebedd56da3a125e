"""The server's side of the Gymnasium task: the model for an environment, its scales, and the scores."""

import math
from copy import copy
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from qrl_fed.common.errors import make_unknown_name_error
from qrl_fed.common.records import Score, TaskResults, Truncation
from qrl_fed.common.rng import make_rng
from qrl_fed.common.validation import MIN_MAGNITUDE
from qrl_fed.config import Config
from qrl_fed.presets import MODELS, Version
from qrl_fed.protocol.task import ClientScorer, ServerTask, Workload
from qrl_fed.qmodel.ansatz import MAX_QUBITS, make_spec
from qrl_fed.qmodel.backends.cost_estimate import JobGroup, count_scoring_jobs
from qrl_fed.qmodel.model import Model, make_initial_parameters
from qrl_fed.qmodel.spec import ModelSpec
from qrl_fed.qmodel.weighted_ansatz import build_weighted_circuit
from qrl_fed.rl.rollout import run_greedy_episodes
from qrl_fed.tasks.gym.comparison import compare_returns
from qrl_fed.tasks.gym.held_out import make_eval_variants
from qrl_fed.tasks.gym.python_env import DONE, REWARD, EpisodeRunner
from qrl_fed.tasks.gym.step_limit import apply_step_limit
from qrl_fed.tasks.gym.variants import EnvVariants, GymPayload

RANDOM_EPISODE_COUNT = 100  # of each variant; they give the random baseline, the feature scales and the reward scale
INTERMEDIATE_EVAL_DIVISOR = 10  # a round between the first and the last is scored on a tenth of the episodes
MAX_SCALED_VALUE = 1.0  # the magnitude to which the random policy's largest discounted return is scaled
# Discrete states need larger advantages: a greedy action that leaves the state unchanged repeats for ever.
MAX_DISCRETE_SCALED_VALUE = 3.0
MAX_HALF_WIDTH_RATIO = 100  # a Box's half-width that exceeds a feature's deviation by this factor is uninformative
HALF_WIDTH_DEVIATIONS = 4  # an informative half-width is at most this many deviations


def uses_weighted_circuit(settings: Config) -> bool:
    """Return whether `settings` select the default circuit, and not a custom circuit or a control."""
    return MODELS[settings.model].ansatz == "layered" and not settings.circuit


def build_gym_spec(settings: Config) -> ModelSpec:
    """Build a model with an input for each of the environment's features, and an output for each action."""
    spaces = EnvVariants(settings).spaces
    for name in (settings.scales or {}).keys() - spaces.features:
        raise make_unknown_name_error("feature", name, spaces.features)
    feature_count = len(spaces.features)
    circuit = None
    if uses_weighted_circuit(settings):
        binary_indices = range(feature_count) if spaces.state_count else ()
        circuit = build_weighted_circuit(settings, feature_count, spaces.action_count, binary_indices)
    control_preset = Version(min(max(feature_count, spaces.action_count), MAX_QUBITS), (), {})
    action_names = [str(spaces.first_action + action) for action in range(spaces.action_count)]
    spec = make_spec(settings, spaces.features, action_names, control_preset, circuit)
    return spec.model_copy(update={"discrete": spaces.state_count > 0})


class Evaluation(NamedTuple):
    """The outcome of one policy's evaluation episodes."""

    returns: np.ndarray  # float64 [variants, seeds]
    truncation_limits: list[int]  # as in `EpisodeRunner`

    def compute_score(self) -> Score:
        variant_means = self.returns.mean(axis=1)
        mean_return = float(variant_means.mean())
        cost = 0 - mean_return  # unlike negation, this never gives -0.0
        return {"cost": cost, "return": mean_return, "worst_return": float(variant_means.min())}


class RandomBaseline(NamedTuple):
    """Statistics of the uniformly random policy's episodes."""

    evaluation: Evaluation
    feature_means: np.ndarray  # float64 [features]
    feature_deviations: np.ndarray  # float64 [features]
    episode_rewards: list[list[float]]  # the reward of each step of each episode
    mean_episode_steps: float


class GymServerTask(ServerTask):
    """Implements `ServerTask` by running evaluation episodes on every variant of the environment."""

    def __init__(self, config: Config, model: Model, variants: EnvVariants) -> None:
        variants.spaces.check_spec(model.spec)  # a resumed run takes the spec from its checkpoint
        self.config = config
        self.model = model
        self.variants = variants
        self.context: list[float] = []
        self._evaluations: dict[int, list[Evaluation]] = {}  # by round, for the first and the last round only
        self._random_baseline = self._run_random_policy()
        is_discrete = variants.spaces.state_count > 0
        if config.fits_scales and not is_discrete and not model.spec.bound:
            means = self._random_baseline.feature_means
            self.model = copy(model)
            self.model.spec = model.spec.standardise_features(means, self._estimate_feature_deviations())
        episode_rewards = self._random_baseline.episode_rewards
        reward_scale = config.reward_scale or _fit_reward_scale(episode_rewards, config, is_discrete)
        self._task_payload = GymPayload(
            variants.spaces, reward_scale, config.max_episode_steps, config.action_masks, config.seed_bits
        ).to_bytes()
        self._client_variants = variants
        self._digest = variants.digest
        self._scoring_digest = self._digest
        if config.eval_envs:  # only now, since nothing that the clients receive may depend on them
            self.variants = make_eval_variants(config, variants.spaces)
            self._random_baseline = self._random_baseline._replace(evaluation=self._run_random_policy().evaluation)
            self._scoring_digest = self.variants.digest
            self._digest += self._scoring_digest

    def _make_episode_runner(self, episodes_per_variant: int, *rng_indices: int) -> EpisodeRunner:
        """Plan evaluation episodes for every variant, on seeds that `split_seed` and `rng_indices` determine."""
        rng = make_rng(self.config.split_seed, "scoring", *rng_indices)
        seeds = self.variants.seed_ranges.draw_evaluation_seeds(rng, episodes_per_variant)
        plan = [(variant, seed) for variant in range(self.variants.variant_count) for seed in seeds]
        runner, _ = self.variants.make_episode_runner(plan, self.config.max_episode_steps)
        return runner

    def _run_random_policy(self) -> RandomBaseline:
        runner = self._make_episode_runner(RANDOM_EPISODE_COUNT)
        rng = make_rng(self.config.split_seed, "random play")
        episode_count = len(runner.returns)
        observations = []
        episode_rewards = []
        for episode in range(episode_count):
            runner.reset(episode)
            rewards = []
            is_done = False
            while not is_done:
                observations.append(runner.observations[episode].copy())
                actions = runner.get_allowed_actions(episode)
                runner.step(episode, actions[int(rng.random() * len(actions))])
                rewards.append(float(runner.outcomes[episode, REWARD]))
                is_done = bool(runner.outcomes[episode, DONE])
            episode_rewards.append(rewards)
        shifts = np.array(observations) - observations[0]  # a constant feature then has a deviation of exactly 0
        return RandomBaseline(
            evaluation=self._summarise_episodes(runner),
            feature_means=observations[0] + shifts.mean(axis=0),
            feature_deviations=shifts.std(axis=0),
            episode_rewards=episode_rewards,
            mean_episode_steps=len(observations) / episode_count,
        )

    def _estimate_feature_deviations(self) -> np.ndarray:
        """Combine each feature's deviation with its Box, since a trained policy visits states that random ones miss."""
        deviations = self._random_baseline.feature_deviations
        half_widths = self.variants.feature_half_widths
        is_informative = half_widths < MAX_HALF_WIDTH_RATIO * deviations
        return np.where(is_informative, np.maximum(deviations, half_widths / HALF_WIDTH_DEVIATIONS), deviations)

    def _summarise_episodes(self, runner: EpisodeRunner) -> Evaluation:
        return Evaluation(np.reshape(runner.returns, (self.variants.variant_count, -1)), runner.truncation_limits)

    @property
    def task_payload(self) -> bytes:
        return self._task_payload

    @property
    def digest(self) -> str:
        return self._digest

    @property
    def random_score(self) -> Score:
        """The score of the uniformly random policy."""
        return self._random_baseline.evaluation.compute_score()

    def evaluate(self, policies: list[np.ndarray], server_round: int) -> list[Score]:
        evaluations = [self._evaluate_policy(parameters, server_round) for parameters in policies]
        if server_round in (0, self.config.rounds):
            self._evaluations[server_round] = evaluations
        return [evaluation.compute_score() for evaluation in evaluations]

    def _evaluate_policy(self, parameters: np.ndarray, server_round: int) -> Evaluation:
        """Run greedy episodes. The first and the last round share their seeds, so that their returns are paired.

        Every other round draws new seeds, so that its sampling error is independent of other rounds' and runs'.
        """
        config = self.config
        if server_round in (0, config.rounds):
            runner = self._make_episode_runner(config.eval_episodes)
        else:
            episodes_per_variant = math.ceil(config.eval_episodes / INTERMEDIATE_EVAL_DIVISOR)
            runner = self._make_episode_runner(episodes_per_variant, config.seed, server_round)
        rng = make_rng(config.seed, "evaluate", server_round)
        env = runner.make_compiled_env()
        lane_count = len(runner.returns) if self.model.runs_in_lockstep else 1
        run_greedy_episodes(self.model, parameters, env, len(runner.returns), config.eval_shots, rng, lane_count)
        return self._summarise_episodes(runner)

    def make_client_scorers(self, client_count: int) -> list[ClientScorer]:
        scorers = [partial(self._score_variant, kwargs) for kwargs in self._client_variants.variant_kwargs]
        return [scorers[client % len(scorers)] for client in range(client_count)]

    def _score_variant(self, kwargs: object, model: Model, parameters: np.ndarray, server_round: int) -> float:
        task = copy(self)
        task.config = self.config.model_copy(update={"client_envs": (kwargs,), "eval_shots": model.settings.eval_shots})
        task.variants = EnvVariants(task.config)
        task.model = model
        return task._evaluate_policy(parameters, server_round).compute_score()["return"]

    def build_results(self, parameters: np.ndarray, server_round: int) -> TaskResults:
        # A resumed run has not evaluated the rounds before its checkpoint.
        if server_round not in self._evaluations:
            self.evaluate([parameters], server_round)
        if 0 not in self._evaluations:
            self.evaluate([make_initial_parameters(self.model, self.config.seed)], 0)
        final_evaluations = self._evaluations[server_round]
        returns = np.mean([evaluation.returns for evaluation in final_evaluations], axis=(0, 1))
        baselines = {"untrained": self._evaluations[0][0], "random": self._random_baseline.evaluation}
        rng = make_rng(self.config.seed, "comparison")
        results: TaskResults = {
            "data": {"source": self.variants.name, "server_digest": f"{self._scoring_digest}-{self.config.split_seed}"},
            "baselines": {"random": self.random_score},
            "returns": final_evaluations[0].returns.mean(axis=1).tolist(),
            "comparisons": {
                name: compare_returns(returns, baseline.returns.mean(axis=0), rng)
                for name, baseline in baselines.items()
            },
        }
        if truncation := _count_truncations({"policy": final_evaluations[0], **baselines}):
            results["truncation"] = truncation
        return results

    def estimate_workload(self, policy_count: int, upper_bound: bool) -> Workload:
        """Round 0 has one policy, and every other round has `policy_count`."""
        config = self.config
        episode_steps = self.estimate_episode_steps(upper_bound)
        full_jobs = self.count_evaluation_jobs(config.eval_episodes, episode_steps)
        groups = [full_jobs]
        if config.rounds:
            intermediate_episodes = math.ceil(config.eval_episodes / INTERMEDIATE_EVAL_DIVISOR)
            intermediate_jobs = self.count_evaluation_jobs(intermediate_episodes, episode_steps)
            groups.append(intermediate_jobs.repeat_jobs(policy_count * (config.rounds - 1)))
            groups.append(full_jobs.repeat_jobs(policy_count))
        return Workload(groups, episode_steps, "as a random policy's do")

    def estimate_episode_steps(self, upper_bound: bool) -> int:
        """Return the step limit if `upper_bound` is set, and otherwise the mean step count of random episodes."""
        return self._get_step_limit() if upper_bound else math.ceil(self._random_baseline.mean_episode_steps)

    def count_evaluation_jobs(self, episodes_per_variant: int, episode_steps: int) -> JobGroup:
        """Count the jobs that score one policy on episodes of `episode_steps` steps."""
        episode_count = self.variants.variant_count * episodes_per_variant
        lane_count = episode_count if self.model.runs_in_lockstep else 1
        batch_jobs = count_scoring_jobs(np.full(lane_count, episode_steps), self.config.eval_shots)
        return batch_jobs.repeat_jobs(episode_count // lane_count)

    def _get_step_limit(self) -> int:
        limits = []
        for variants in {self.variants, self._client_variants}:
            for variant in range(variants.variant_count):
                with variants.make_env(variant) as env:
                    limits.append(apply_step_limit(env, self.config.max_episode_steps))
        return max(limits)


def _fit_reward_scale(episode_rewards: list[list[float]], config: Config, is_discrete: bool) -> float:
    """Return the reward scale, from the rewards of each of the random policy's episodes."""
    if config.value_rms:
        returns = _compute_discounted_returns(episode_rewards, config.discount)
        rms = np.sqrt(np.mean(returns**2))
        divisor = max(rms / config.value_rms, (abs(returns).max() or 1) / MAX_DISCRETE_SCALED_VALUE)
    else:
        returns = _compute_discounted_returns(_clip_penalties(episode_rewards), config.discount)
        max_scaled_value = MAX_DISCRETE_SCALED_VALUE if is_discrete else MAX_SCALED_VALUE
        divisor = (abs(returns).max() or 1) / max_scaled_value
    return float(1 / max(divisor, MIN_MAGNITUDE))


def _clip_penalties(episode_rewards: list[list[float]]) -> list[list[float]]:
    """Limit each penalty before an episode's last step to the median magnitude of the non-zero rewards.

    Random play collects penalties that a trained policy avoids, and they would scale its rewards to almost nothing.
    """
    magnitudes = abs(np.concatenate(episode_rewards))
    if not magnitudes.any():
        return episode_rewards
    min_reward = -float(np.median(magnitudes[magnitudes > 0]))
    return [[*(max(reward, min_reward) for reward in rewards[:-1]), rewards[-1]] for rewards in episode_rewards]


def _compute_discounted_returns(episode_rewards: list[list[float]], discount: float) -> np.ndarray:
    """Return the discounted return from each step of each episode."""
    returns: list[float] = []
    for rewards in episode_rewards:
        returns += accumulate(reversed(rewards), lambda future, reward: reward + discount * future)
    return np.array(returns)


def _count_truncations(evaluations: dict[str, Evaluation]) -> Truncation | None:
    """Count the episodes that reached the step limit. Return None if the environment ended every episode."""
    limits = [limit for evaluation in evaluations.values() for limit in evaluation.truncation_limits]
    if not limits:
        return None
    return {
        "step_limit": min(limits),
        "episodes": {name: evaluation.returns.size for name, evaluation in evaluations.items()},
        "truncated": {name: len(evaluation.truncation_limits) for name, evaluation in evaluations.items()},
    }
