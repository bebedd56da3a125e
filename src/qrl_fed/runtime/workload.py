"""Estimates the jobs that a run sends to an external back end, as an upper bound or as an expected count."""

from qrl_fed.config import Config
from qrl_fed.config.registries import BACKENDS
from qrl_fed.protocol.task import ServerTask
from qrl_fed.qmodel.backends.cost_estimate import count_training_jobs, estimate_backend_cost
from qrl_fed.rl.gradient_learner import GradientLearner
from qrl_fed.rl.trainer import get_learner
from qrl_fed.server.optimiser_strategy import count_max_requests
from qrl_fed.server.strategies import MAX_SCORED_CLIENTS


def estimate_run_cost(config: Config, task: ServerTask, client_count: int) -> str | None:
    """Describe what the run sends to its external back end, or return None if the task gives no estimate."""
    upper_bound = BACKENDS[str(config.backend)].estimates_upper_bound
    policy_count = min(client_count, MAX_SCORED_CLIENTS) if config.mode == "local" else 1
    workload = task.estimate_workload(policy_count, upper_bound)
    if workload is None:
        return None
    if upper_bound:
        episode_count = _count_max_episodes(config, client_count)
    else:
        episode_count = config.compute_episode_budget(client_count)
    learner = get_learner(config)
    counts = learner.count_evaluations(config)
    if counts is None:
        cost = estimate_backend_cost(task.model, workload.evaluation_jobs)
        return f"{cost} That is for evaluation alone: the training jobs of the learner {config.learner} are unknown."
    request_count = episode_count
    if isinstance(learner, GradientLearner):
        request_count, episode_count = count_max_requests(learner, config, client_count)
    training_jobs = count_training_jobs(task.model, config, episode_count, workload.episode_steps)
    if counts.is_lockstep:
        training_jobs = [
            group._replace(job_count=group.job_count * request_count // max(episode_count, 1))
            for group in training_jobs
        ]
    cost = estimate_backend_cost(task.model, workload.evaluation_jobs + training_jobs)
    basis = "the most that one can take" if upper_bound else workload.episode_basis
    return f"{cost} That is for episodes of {workload.episode_steps:,} steps, {basis}."


def _count_max_episodes(config: Config, client_count: int) -> int:
    """Compute an upper bound on the run's training episodes.

    With differential privacy, a round may sample every client. With a buffer, it may restart every sampled client.
    """
    sampled_count = min(config.per_round or client_count, client_count)
    if config.privacy_epsilon:
        return config.rounds * client_count * max(config.episodes // sampled_count, 1)
    if config.buffer:
        return config.rounds * sampled_count * max(config.episodes // config.buffer, 1)
    return config.compute_episode_budget(client_count)
