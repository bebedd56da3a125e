"""Job limits, retries, `max_jobs` and the job log. No test here contacts a service."""

import re
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
from qiskit.primitives import BaseEstimatorV2, StatevectorSampler
from qiskit.providers import JobStatus
from qiskit.providers.fake_provider import GenericBackendV2
from qiskit_aer import AerSimulator
from qiskit_ibm_runtime import IBMBackend
from qmodel.primitives import FakeEstimator, parse_cost_estimate

import qrl_fed
from qrl_fed import InputError
from qrl_fed.circuits.routing import load_fake_backend
from qrl_fed.qmodel.backends.cost_estimate import count_scoring_jobs
from qrl_fed.qmodel.backends.device import compute_job_capacity, is_known_local
from qrl_fed.qmodel.backends.job_log import JobLog
from qrl_fed.qmodel.backends.retry import RETRY_DELAYS_SECONDS, run_with_retries

STEP_LIMIT = 4
SETTINGS = {
    "env": "CartPole-v1",
    "max_episode_steps": STEP_LIMIT,
    "layers": 1,
    "rounds": 2,
    "clients": 2,
    "episodes": 4,
    "eval_episodes": 5,
    "batch": 4,
    "update_every": 4,
    "shots": 64,
    "progress": False,
}


class LimitedDevice(GenericBackendV2):
    """A device of another provider, which counts as remote."""

    max_circuits = 3


class WrappedEstimator(BaseEstimatorV2):
    def __init__(self, inner):
        self.inner = inner

    def run(self, pubs, *, precision=None):
        return self.inner.run(pubs, precision=precision)


@pytest.fixture
def delays(monkeypatch):
    """The delays of the retries, which take no time."""
    recorded_delays = []
    monkeypatch.setattr("qrl_fed.qmodel.backends.retry.time", SimpleNamespace(sleep=recorded_delays.append))
    return recorded_delays


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    estimator = FakeEstimator()
    directory = tmp_path_factory.mktemp("run")
    result = qrl_fed.simulate(out=directory, backend=estimator, **SETTINGS)
    assert result["timing"]["updates"] > 0
    return SimpleNamespace(directory=directory, result=result, job_count=len(estimator.batches))


def make_job(results, status):
    return Mock(result=Mock(side_effect=results), status=Mock(side_effect=[status] * 10))


def test_failed_submission_is_retried_with_backoff(delays):
    submit_job = Mock(side_effect=[ConnectionError(), TimeoutError(), make_job(["result"], "DONE")])
    job_log = JobLog()
    assert run_with_retries(submit_job, job_log) == "result"
    assert job_log.submission_count == 3
    assert 0 < delays[0] < delays[1]


@pytest.mark.parametrize("status", ["DONE", "QUEUED", JobStatus.RUNNING, ConnectionError()], ids=repr)
def test_job_that_has_not_failed_is_asked_again_and_not_resubmitted(delays, status):
    submit_job = Mock(return_value=make_job([ConnectionError(), ConnectionError(), "result"], status))
    assert run_with_retries(submit_job, JobLog(max_jobs=1)) == "result"
    assert submit_job.call_count == 1


@pytest.mark.parametrize("status", ["ERROR", JobStatus.ERROR], ids=repr)
def test_failed_job_is_resubmitted(delays, status):
    submit_job = Mock(side_effect=[make_job(RuntimeError(), status), make_job(["result"], "DONE")])
    assert run_with_retries(submit_job, JobLog()) == "result"


@pytest.mark.parametrize(
    ("outcome", "max_jobs", "call_count", "message"),
    [
        (ConnectionError("no\nroute"), None, len(RETRY_DELAYS_SECONDS) + 1, r"failed 8 times \(ConnectionError: no ro"),
        (ConnectionError(), 2, 2, "max_jobs = 2"),
        (ValueError("bad precision"), None, 1, "rejected a job: ValueError: bad precision"),
        ([make_job(RuntimeError(), "CANCELLED")], None, 1, "cancelled"),
    ],
)
def test_retries_end(delays, outcome, max_jobs, call_count, message):
    submit_job = Mock(side_effect=outcome)
    with pytest.raises(InputError, match=message):
        run_with_retries(submit_job, JobLog(max_jobs))
    assert submit_job.call_count == call_count


def test_job_log_discards_a_partial_record(tmp_path):
    file = tmp_path / "jobs"
    job_log = JobLog(file=file)
    for key in (b"first", b"second"):
        job_log.record_submission()
        job_log.record_result(key, np.eye(2))
    file.write_bytes(file.read_bytes()[:-9])
    for expected_count in (2, 3):
        restored = JobLog(file=file)
        restored.restore_state()
        assert restored.submission_count == expected_count
        assert restored.pop_result(b"first", (2, 2)).tolist() == [[1, 0], [0, 1]]
        assert restored.pop_result(b"second", (2, 2)) is None
        restored.record_submission()


def test_max_jobs_stops_a_run_that_resumes_without_resending_a_job(tmp_path, uninterrupted):
    estimator = FakeEstimator()
    with pytest.raises(InputError, match="max_jobs = 2: raise max_jobs, then resume"):
        qrl_fed.simulate(out=tmp_path, backend=estimator, max_jobs=2, **SETTINGS)  # stops within round 0
    resume_settings = {"out": tmp_path, "resume": True, "backend": estimator, "progress": False}
    with pytest.raises(InputError, match="max_jobs = 2"):
        qrl_fed.simulate(**resume_settings)
    for max_jobs in (STEP_LIMIT + 3, uninterrupted.job_count - 1):  # within training, and within the last evaluation
        with pytest.raises(InputError, match=f"stopped after {max_jobs} jobs"):
            qrl_fed.simulate(**resume_settings, max_jobs=max_jobs)
        assert len(estimator.batches) == max_jobs
    result = qrl_fed.simulate(**resume_settings, max_jobs=uninterrupted.job_count)
    assert len(estimator.batches) == uninterrupted.job_count
    assert result["parameters"] == uninterrupted.result["parameters"]
    assert not (tmp_path / "checkpoint").exists()


def test_max_jobs_stops_a_scoring_that_continues_without_resending_a_job(uninterrupted):
    estimator = FakeEstimator()
    with pytest.raises(InputError, match="max_jobs = 3"):
        qrl_fed.score(uninterrupted.directory, backend=estimator, max_jobs=3)
    assert len(estimator.batches) == 3
    qrl_fed.score(uninterrupted.directory, backend=estimator, max_jobs=STEP_LIMIT)
    assert [len(batch) for batch in estimator.batches] == [SETTINGS["eval_episodes"]] * STEP_LIMIT
    assert not list(uninterrupted.directory.glob("score-jobs-*"))


def test_scoring_does_not_read_the_policy_at_init_from(tmp_path, uninterrupted):
    initial_policy = uninterrupted.directory.joinpath("policy.msgpack").copy_into(tmp_path)
    qrl_fed.simulate(out=tmp_path / "run", init_from=initial_policy, **SETTINGS | {"rounds": 0})
    initial_policy.unlink()
    assert qrl_fed.score(tmp_path / "run", backend=FakeEstimator())["return"] == STEP_LIMIT


def test_scoring_survives_connection_errors(uninterrupted, delays):
    estimator = FakeEstimator()
    run_job = estimator.run

    def run_unreliably(pubs, precision):
        if len(delays) == len(estimator.batches):
            raise ConnectionError
        return run_job(pubs, precision=precision)

    estimator.run = run_unreliably
    assert qrl_fed.score(uninterrupted.directory, backend=estimator)["return"] == STEP_LIMIT
    assert len(estimator.batches) == len(delays) == STEP_LIMIT


def test_batches_are_split_at_the_limit_of_a_wrapped_device(uninterrupted, capsys):
    estimator = FakeEstimator(LimitedDevice(4, seed=0))
    qrl_fed.score(uninterrupted.directory, backend=WrappedEstimator(estimator), max_jobs=100, shots=2)
    assert [len(batch) for batch in estimator.batches] == [3, 2] * STEP_LIMIT
    assert estimator.totals.tolist() == parse_cost_estimate(capsys)


def test_split_jobs_is_an_upper_bound():
    rng = np.random.default_rng(0)
    for capacity in range(1, 30):
        episode_steps = rng.integers(1, 20, 25)
        batch_sizes = [(episode_steps > step).sum() for step in range(episode_steps.max())]
        job_count = sum(len(range(0, size, capacity)) for size in batch_sizes)
        bound = count_scoring_jobs(episode_steps, 1).split_jobs(capacity).job_count
        assert job_count <= bound < job_count + episode_steps.max()


def test_ibm_limits_the_shots_of_a_job():
    assert compute_job_capacity(FakeEstimator(load_fake_backend("fake_manila")), 2, 4096) == 10**7 // 4096 // 2


def test_only_local_simulators_need_no_max_jobs(uninterrupted, tmp_path):
    for device in (None, AerSimulator(), GenericBackendV2(2), load_fake_backend("fake_manila")):
        assert is_known_local(FakeEstimator(device))
        assert is_known_local(WrappedEstimator(WrappedEstimator(FakeEstimator(device))))
    estimator = FakeEstimator(Mock(spec=IBMBackend))
    local_subclass = FakeEstimator(AerSimulator())
    local_subclass.inner = estimator
    opaque_wrapper = WrappedEstimator(SimpleNamespace(run=estimator.run))
    for backend in (estimator, WrappedEstimator(WrappedEstimator(estimator)), local_subclass, opaque_wrapper):
        with pytest.raises(InputError, match="set max_jobs"):
            qrl_fed.simulate(out=tmp_path, backend=backend, **SETTINGS)
        with pytest.raises(InputError, match="set max_jobs"):
            qrl_fed.score(uninterrupted.directory, backend=backend)
    assert not estimator.batches
    assert not list(tmp_path.iterdir())


def test_non_finite_result_is_rejected(uninterrupted):
    estimator = FakeEstimator()
    estimator.compute_values = lambda angles, count: np.full((count, len(angles)), np.nan)
    with pytest.raises(InputError, match="did not return finite values"):
        qrl_fed.score(uninterrupted.directory, backend=estimator, seed=1)
    for file in uninterrupted.directory.glob("score-jobs-*"):
        file.unlink()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_jobs": 5}, "max_jobs = 5 needs an EstimatorV2"),
        ({"backend": StatevectorSampler(), "shots": 0}, "give a number of shots"),
    ],
)
def test_invalid_settings_are_rejected(settings, message):
    with pytest.raises(InputError, match=message):
        qrl_fed.simulate(**settings)


def test_hardware_page_runs_in_local_mode(tmp_path, monkeypatch):
    """The page's code runs with less training, and with episodes of two steps on the primitives."""
    page = (Path(__file__).parents[2] / "docs/hardware.md").read_text("utf-8")
    code = "".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    replacements = {"rounds=20": "rounds=1", "eval_episodes=20": "eval_episodes=1", 'steps": 20': 'steps": 2'}
    for original, replacement in replacements.items():
        assert original in code
        code = code.replace(original, replacement)
    # Unrolling this routed, noisy circuit takes LLVM 25 s, and so few evaluations do not repay that.
    monkeypatch.setattr("qrl_fed.qmodel.simulator.tape.MAX_UNROLLED_INSTRUCTIONS", 0)
    monkeypatch.chdir(tmp_path)
    namespace = {}
    exec(code, namespace)
    assert namespace["score"]["return"] == 2
    result = namespace["result"]
    assert result["config"]["backend"] == "SamplerV2"
    assert result["rounds"][1]["shots"] == 8 * 2 * 512
    # Every pair of such short episodes ties, so the parameters remain those of `init_from`.
    assert result["parameters"] == pytest.approx(qrl_fed.load_policy("runs/calibrated").parameters, abs=1e-6)
