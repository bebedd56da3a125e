"""Scores a stored policy again on a validation split."""

from qrl_fed.common.errors import InputError
from qrl_fed.common.text import format_count
from qrl_fed.common.workers import open_thread_pool
from qrl_fed.config import ReadSettings
from qrl_fed.data.load import load_logs
from qrl_fed.data.load_summary import build_split_summary, describe_logs, format_load_summary
from qrl_fed.data.split import split_server_logs
from qrl_fed.protocol.scoring import ScoringOutcome, ScoringRequest
from qrl_fed.rl.speculation import count_speculative_jobs
from qrl_fed.tasks.trajectory.client import decode_trajectory_payload
from qrl_fed.tasks.trajectory.evaluation.evaluator import Evaluator
from qrl_fed.tasks.trajectory.preparation import split_fleet
from qrl_fed.tasks.trajectory.server import count_decisions

SCORING_KEYS = ("data", "split_seed", "reference_taxis", "validation_taxis", *ReadSettings.model_fields)


def score_trajectory_policy(request: ScoringRequest) -> ScoringOutcome:
    """Implement `Task.score_policy`, with the policy's stored frame and centres."""
    config = request.config
    stored = request.policy
    result = request.result
    if config.data and not config.data.exists():
        raise InputError(f"there are no logs at {config.data}: give their path with --data")
    logs = load_logs(config, inherited_keys=ReadSettings.model_fields.keys() - request.overridden_keys)
    payload = decode_trajectory_payload(stored.task_payload, config.objective)
    split_logs = split_server_logs if result["deployed"] and config.data else split_fleet
    reference, validation = split_logs(logs, config)[:2]
    with open_thread_pool(config.thread_count) as pool:
        evaluator = Evaluator(config, reference, validation, pool.map, fitted=(payload.frame, payload.problem))
        if config.data:
            summary = format_load_summary({"parts": {"validation": build_split_summary(validation, payload.frame)}})
            request.log(f"{describe_logs(logs)}\n{summary}")
        episode_steps = count_decisions(evaluator.validation)
        request.log_cost_estimate([count_speculative_jobs(request.model, episode_steps, config.eval_shots)])
        last_round = result["rounds"][-1]["round"]
        score = evaluator.score_policy(request.model, stored.parameters, payload.problem, config.seed, last_round)

    description = f"{logs.label}, {format_count(evaluator.taxi_counts[1], 'validation taxi')}"
    is_run_data = evaluator.matches_digest(result["data"]["server_digest"], result["rounds"][0])
    if not is_run_data:
        description += ". This is not the run's own split, so the policy may have trained on some"
    return ScoringOutcome(description, score, evaluator.baselines, is_run_data)
