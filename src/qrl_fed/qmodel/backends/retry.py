"""Runs one job on a Qiskit primitive, and retries it with exponential backoff."""

import time
from collections.abc import Callable
from concurrent.futures import CancelledError

from qiskit.primitives import BasePrimitiveJob, PrimitiveResult

from qrl_fed.common.errors import InputError
from qrl_fed.common.workers import get_stop_flag
from qrl_fed.qmodel.backends.job_log import JobLog

RETRY_DELAYS_SECONDS = (0.5, 1, 2, 4, 8, 16, 32)  # before each attempt after the first; about a minute in all
_PERMANENT_ERRORS = (ValueError, TypeError, NotImplementedError, MemoryError)  # the same job would fail again


def run_with_retries(submit_job: Callable[[], BasePrimitiveJob], job_log: JobLog) -> PrimitiveResult:
    """Submit a job and wait for its result.

    If `result()` raises, the job may still be queued or may have finished. It is therefore asked for its result again,
    and a new job is submitted only if its status is ERROR.

    Args:
        submit_job: Calls the primitive's `run`.
        job_log: Counts each submission, including one that raises, since the service may have received it.

    Returns:
        The job's result.

    Raises:
        InputError: If the primitive rejects the job as invalid.
        RunFailedError: If every attempt fails, the job was cancelled, or a submission would exceed `max_jobs`.
        CancelledError: If the stop flag was set.
    """
    delays = iter(RETRY_DELAYS_SECONDS)
    job = None
    while not get_stop_flag()[0]:
        if job is None:
            job_log.record_submission()
        try:
            if job is None:
                job = submit_job()
            return job.result()
        except Exception as error:  # a user's primitive may raise any exception
            cause = " ".join(f"{type(error).__name__}: {error}".split())
            if isinstance(error, _PERMANENT_ERRORS) and not isinstance(error, OSError):
                raise InputError(f"the back end rejected a job: {cause}") from error
            status = _get_status_name(job)
            if status == "CANCELLED":
                raise job_log.make_stop_error("a job was cancelled", "check the back end") from error
            if status == "ERROR":
                job = None
            delay = next(delays, None)
            if delay is None:
                attempt_count = len(RETRY_DELAYS_SECONDS) + 1
                raise job_log.make_stop_error(
                    f"a job failed {attempt_count} times ({cause})", "check the back end and the connection"
                ) from error
        time.sleep(delay)
    raise CancelledError


def _get_status_name(job: BasePrimitiveJob | None) -> str | None:
    """Return the job's status, or None if it is unknown. Qiskit's status is an enum, and IBM's is a string."""
    if job is None:
        return None
    try:
        status = job.status()
    except Exception:  # the query needs the same connection as `result()`
        return None
    return str(getattr(status, "name", status))
