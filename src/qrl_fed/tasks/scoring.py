"""Scores a finished run's policy again, under other settings. The run's task supplies the data and the metrics."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path

from qrl_fed.common.errors import InputError
from qrl_fed.common.records import Score
from qrl_fed.common.text import format_count
from qrl_fed.config import Config, build_config
from qrl_fed.config.groups import BackendSettings
from qrl_fed.config.registries import BACKENDS, TASKS
from qrl_fed.experiments.fingerprint import compute_object_digest
from qrl_fed.protocol.scoring import ScoreReport, ScoringRequest
from qrl_fed.protocol.task import Logger
from qrl_fed.qmodel.backends.job_log import JobLog
from qrl_fed.qmodel.model import add_routing, build_model
from qrl_fed.storage.policy import read_validated_policy
from qrl_fed.storage.result import read_result
from qrl_fed.storage.run_directory import POLICY_FILE, find_run_file
from qrl_fed.storage.stored_policy import StoredPolicy

_SCORING_KEYS = ("backend", "noise", "mitigation", "eval_shots", "max_jobs", "seed", "workers")  # of every task
# The settings on which the validation of the overrides depends.
_CONTEXT_KEYS = ("task", "model", "noise", "data", "env")
_LOG_NAME_LENGTH = 12  # hexadecimal digits of the digest in a job log's file name


def score_run(run_directory: Path, overrides: Mapping[str, object], log: Logger) -> ScoreReport:
    """Score a finished run's policy.

    A scoring on a primitive keeps a job log in `run_directory` until it succeeds. If it is stopped, the same call
    continues from that log.

    Args:
        run_directory: The run's output directory.
        overrides: New values for the back end's settings, and for the task's `scoring_keys`.
        log: Receives a summary of the data, and an external back end's cost estimate.

    Returns:
        The policy's scores and the baselines.

    Raises:
        InputError: If the run or its data cannot be read, or an override is invalid.
        RunFailedError: If a job keeps failing, or would exceed `max_jobs`.
    """
    stored = read_validated_policy(run_directory)
    result = read_result(run_directory)
    data = result["config"]["data"]  # a policy file does not store the path
    config = _apply_overrides(stored.config.model_copy(update={"data": Path(data) if data else None}), overrides)

    job_log = JobLog(config.max_jobs, _get_job_log_path(run_directory, stored, config))
    config = BACKENDS[str(config.backend)].attach_job_log(config, job_log)
    job_log.restore_state()
    if job_log.submission_count:
        sent_jobs = format_count(job_log.submission_count, "job")
        log(f"Continuing after {sent_jobs}. To start again, delete {job_log.file}.")

    spec = stored.spec
    if "noise" in overrides:
        spec = spec.model_copy(update={"routed": None})
    model = build_model(add_routing(spec, config.noise), config)
    model.make_runner(1, config.eval_shots, choosing=True)  # rejects an unsupported model before the data is read
    outcome = TASKS[config.task].score_policy(ScoringRequest(config, overrides.keys(), model, stored, result, log))
    if job_log.file:
        job_log.file.unlink(missing_ok=True)

    policies: dict[str, Score] = {f"now: {_describe_backend(config)}": outcome.score}
    if outcome.is_run_data and stored.config.mode != "local":  # a local run's score is a mean over several policies
        policies[f"run: {_describe_backend(stored.config)}"] = result["rounds"][-1]
    heading = f"The policy of {run_directory} on {outcome.description}."
    return ScoreReport(config.task, heading, policies, outcome.baselines)


def _apply_overrides(config: Config, user_overrides: Mapping[str, object]) -> Config:
    """Validate `user_overrides` and apply them. The other stored settings are not validated again."""
    overrides = dict(user_overrides)
    if "shots" in overrides and "eval_shots" not in overrides:  # as with the flag --shots
        overrides["eval_shots"] = overrides.pop("shots")
    _check_overridable(config, overrides)
    is_primitive = not isinstance(overrides.get("backend", ""), str)  # a primitive brings its own noise
    if not BACKENDS[str(config.backend)].is_serialisable:  # the run's primitive was a Python object, and is not stored
        overrides.setdefault("backend", "fast")
    if overrides.get("noise", "") in ("none", None) or (is_primitive and "noise" not in overrides):
        overrides = {"mitigation": False, **overrides, "noise": None}
    context: dict[str, object] = {key: getattr(config, key) for key in _CONTEXT_KEYS}
    if is_primitive:  # a task's default may be 0, which a sampler refuses although nothing is trained here
        context["shots"] = BackendSettings().shots
    validated = build_config(**context | overrides)
    if not config.eval_shots and BACKENDS[str(validated.backend)].needs_shots(validated):
        overrides.setdefault("eval_shots", validated.eval_shots)
    return config.model_copy(update={key: getattr(validated, key) for key in overrides})


def _check_overridable(config: Config, overrides: Mapping[str, object]) -> None:
    TASKS.check_name(config.task)
    task = TASKS[config.task]
    valid_keys = (*_SCORING_KEYS, *task.scoring_keys)
    for key in sorted(overrides.keys() & Config.model_fields.keys() - set(valid_keys)):
        is_of_other_task = any(key in other.scoring_keys for other in TASKS.values())
        reason = f"does not apply to a policy for {task.description}" if is_of_other_task else "is fixed by training"
        raise InputError(f"{key} {reason}; `score` can change {', '.join(valid_keys)}")


def _get_job_log_path(run_directory: Path, stored: StoredPolicy, config: Config) -> Path | None:
    """Return a path that identifies the policy, the settings and the primitive, or None if no log is kept."""
    backend = BACKENDS[str(config.backend)]
    directory = find_run_file(run_directory, POLICY_FILE).parent
    if not backend.enforces_max_jobs or not os.access(directory, os.W_OK):
        return None
    from qrl_fed.qmodel.backends.device import find_device  # it imports Qiskit, which `fast` does not need

    device_name = getattr(find_device(config.backend.target), "name", None)
    # The policy at `init_from` has no effect on a scoring, and may no longer exist.
    primitive_digest = compute_object_digest(config.model_copy(update={"init_from": None}))
    scoring = (config.dump_result_settings(), str(config.data), primitive_digest, device_name)
    digest = hashlib.sha256(stored.to_bytes() + repr(scoring).encode()).hexdigest()
    return directory / f"score-jobs-{digest[:_LOG_NAME_LENGTH]}.msgpack"


def _describe_backend(config: Config) -> str:
    parts = [str(config.backend)]
    if config.noise:
        parts.append(str(config.noise))
    if config.mitigation:
        parts.append("mitigated")
    parts.append(f"{config.eval_shots} shots" if config.eval_shots else "exact")
    return ", ".join(parts)
