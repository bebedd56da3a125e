"""Scores a stored policy again, on the run's environment or on another with the same spaces."""

from qrl_fed.common.errors import InputError
from qrl_fed.common.text import format_count
from qrl_fed.config.registries import BACKENDS
from qrl_fed.protocol.scoring import ScoringOutcome, ScoringRequest
from qrl_fed.tasks.gym.server import GymServerTask
from qrl_fed.tasks.gym.variants import EnvVariants, decode_gym_payload

SCORING_KEYS = ("env", "client_envs", "eval_envs", "eval_episodes", "max_episode_steps", "split_seed")


def score_gym_policy(request: ScoringRequest) -> ScoringOutcome:
    """Implement `Task.score_policy`, on the episode seeds of the run's last round."""
    config = request.config
    model = request.model
    stored = request.policy
    if config.env != stored.config.env and "client_envs" not in request.overridden_keys:
        config = config.model_copy(update={"client_envs": ()})  # the run's keywords are for the run's environment
    has_other_envs = config.env != stored.config.env or "client_envs" in request.overridden_keys
    if has_other_envs and "eval_envs" not in request.overridden_keys:
        config = config.model_copy(update={"eval_envs": ()})  # they would be scored instead of the requested ones
    variants = EnvVariants(config)
    policy_spaces = decode_gym_payload(stored.task_payload).spaces
    if variants.spaces != policy_spaces:
        raise InputError(f"{config.env} has {variants.spaces}, but the policy needs {policy_spaces}: give another env")

    task = GymServerTask(config, model, variants)
    task.model = model  # the policy keeps its feature scales, which the constructor fits to this environment
    episode_steps = task.estimate_episode_steps(BACKENDS[str(config.backend)].estimates_upper_bound)
    request.log_cost_estimate([task.count_evaluation_jobs(config.eval_episodes, episode_steps)])
    [score] = task.evaluate([stored.parameters], config.rounds)

    description = f"{config.env}, {format_count(config.eval_episodes, 'episode')}"
    if task.variants.variant_count > 1:
        description += f" of each of {task.variants.variant_count} versions"
    has_same_settings = all(getattr(config, key) == getattr(stored.config, key) for key in SCORING_KEYS)
    run_digest, _, _ = request.result["data"]["server_digest"].rpartition("-")  # `split_seed` follows it
    is_run_data = has_same_settings and run_digest == task.variants.digest
    return ScoringOutcome(description, score, {"random": task.random_score}, is_run_data)
