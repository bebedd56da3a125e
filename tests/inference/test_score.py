"""`qrl-fed score`: scoring a stored policy on another back end or on other data."""

import json

import gymnasium
import numpy as np
import pytest
from qmodel.primitives import FakeEstimator
from report.stored import SMALL, run_command

import qrl_fed
from qrl_fed import InputError
from qrl_fed.config import build_config
from qrl_fed.data.export import export_split, write_csv
from qrl_fed.data.frame import to_trajectories
from qrl_fed.data.load import load_logs
from qrl_fed.data.synthetic import generate_synthetic_fleet
from qrl_fed.data.trajectories import Trajectories
from qrl_fed.qmodel.model import build_model
from qrl_fed.rl.speculation import count_speculative_jobs
from qrl_fed.storage.policy import read_validated_policy
from qrl_fed.tasks.scoring import score_run
from qrl_fed.tasks.trajectory.client import decode_trajectory_payload
from qrl_fed.tasks.trajectory.env.environment import run_greedy_policy
from qrl_fed.tasks.trajectory.evaluation.evaluator import fit_published_frame
from qrl_fed.tasks.trajectory.preparation import split_fleet
from qrl_fed.tasks.trajectory.server import build_trajectory_spec, count_decisions


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("run")
    qrl_fed.simulate(out=output_directory, **SMALL, validation_taxis=1)
    return output_directory


@pytest.fixture(scope="module")
def gym_run_directory(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("gym")
    qrl_fed.simulate(out=output_directory, env="CartPole-v1", rounds=1, clients=1, episodes=4, eval_episodes=8)
    return output_directory


def compute_costs(run_directory, **settings):
    return [score["cost"] for score in score_run(run_directory, settings, print).policies.values()]


def test_score_without_overrides_equals_the_final_score(run_directory):
    scores = score_run(run_directory, {}, print)
    result = json.loads((run_directory / "result.json").read_bytes())
    assert [score["cost"] for score in scores.policies.values()] == [result["rounds"][-1]["cost"]] * 2
    assert scores.baselines == result["baselines"]


def test_aer_matches_the_exact_score_of_the_fast_backend(run_directory, capsys):
    assert compute_costs(run_directory, backend="aer", eval_shots=0) == pytest.approx(
        compute_costs(run_directory, eval_shots=0)
    )
    assert "On Aer this should take about" in capsys.readouterr().out


@pytest.fixture(scope="module")
def default_trajectories():
    """The validation trajectories of the default run."""
    config = build_config()
    reference, validation = split_fleet(load_logs(config), config)[:2]
    return to_trajectories(validation, fit_published_frame(reference, config))


def build_primitive_model(**settings):
    config = build_config(backend=FakeEstimator(), **settings)
    return build_model(build_trajectory_spec(config), config)


def test_default_validation_split_takes_at_most_500_jobs(default_trajectories):
    assert count_speculative_jobs(build_primitive_model(), count_decisions(default_trajectories), 4096).job_count <= 500


@pytest.mark.parametrize("settings", [{}, {"version": "C", "shadow": False}, {"version": "D"}], ids=str)
def test_speculation_saves_jobs_and_changes_no_decision(run_directory, default_trajectories, monkeypatch, settings):
    points, offsets = default_trajectories
    lengths = np.minimum([40] * 4 + [7] * 30, np.diff(offsets)[:34])
    paths = [points[offset : offset + length] for offset, length in zip(offsets, lengths, strict=False)]
    trajectories = Trajectories(np.concatenate(paths), np.cumsum([0, *lengths]))
    problem = decode_trajectory_payload(read_validated_policy(run_directory).task_payload).problem

    def run_policy():
        model = build_primitive_model(**settings)
        rng = np.random.default_rng(0)
        actions = run_greedy_policy(model, model.init_parameters(rng), problem, trajectories, 64, rng).actions
        assert len(set(actions)) == len(model.spec.actions)
        bound = count_speculative_jobs(model, count_decisions(trajectories), 64)
        return actions, [len(batch) for batch in model.settings.backend.target.batches], bound

    actions, batch_sizes, bound = run_policy()
    assert len(batch_sizes) <= bound.job_count
    assert sum(batch_sizes) <= bound.evaluation_count
    monkeypatch.setattr("qrl_fed.tasks.trajectory.env.environment.count_speculative_lanes", lambda *_: 0)
    stepwise_actions, stepwise_sizes, _ = run_policy()
    assert actions.tolist() == stepwise_actions.tolist()
    assert stepwise_sizes == sorted(stepwise_sizes, reverse=True)
    assert max(batch_sizes) == stepwise_sizes[0] == len(lengths)
    assert len(batch_sizes) < 0.7 * len(stepwise_sizes)


def test_gym_score_without_overrides_equals_the_final_score(gym_run_directory):
    report = score_run(gym_run_directory, {}, print)
    result = json.loads((gym_run_directory / "result.json").read_bytes())
    assert [score["return"] for score in report.policies.values()] == [result["rounds"][-1]["return"]] * 2
    assert report.baselines == result["baselines"]


def test_gym_score_in_another_environment_matches_the_loaded_policy(gym_run_directory):
    def make_env():
        env = gymnasium.make("CartPole-v1")
        env.unwrapped.length = 2.0
        reset_env = env.reset
        env.reset = lambda **_: reset_env(seed=0)
        return gymnasium.wrappers.TransformObservation(env, lambda obs: obs + np.float32(0.05), env.observation_space)

    policy = qrl_fed.load_policy(gym_run_directory)
    env = make_env()
    obs, _ = env.reset()
    expected_return = 0
    is_done = False
    while not is_done:
        obs, reward, terminated, truncated, _ = env.step(policy.act(obs))
        expected_return += reward
        is_done = terminated or truncated
    assert qrl_fed.score(gym_run_directory, env=make_env)["return"] == expected_return


@pytest.mark.filterwarnings("ignore:.*CartPole-v0 is out of date")
def test_gym_score_command(gym_run_directory):
    output = run_command("score", gym_run_directory, "--env", "CartPole-v0", "--noise", "heron", "--shots", 64)
    assert "on CartPole-v0, 8 episodes" in " ".join(output.split())
    assert "now: fast, heron, 64 shots" in output
    assert "random policy" in output
    assert "run: " not in output
    with pytest.raises(InputError, match=r"Acrobot-v1 has .* but the policy needs"):
        run_command("score", gym_run_directory, "--env", "Acrobot-v1")


def test_shots_and_noise_change_the_q_margin(run_directory):
    def compute_q_margin(**settings):
        return next(iter(score_run(run_directory, settings, print).policies.values()))["q_margin"]

    assert compute_q_margin(eval_shots=0) != compute_q_margin(eval_shots=0, noise="eagle")
    assert (
        compute_q_margin(eval_shots=0) == compute_q_margin(eval_shots=0, noise="none") != compute_q_margin(eval_shots=1)
    )
    output = run_command("score", run_directory, "--noise", "heron", "--shots", 64)
    assert "now: fast, heron, 64 shots" in output
    assert "best threshold" in output


def test_score_on_other_logs_omits_the_final_score(run_directory, tmp_path):
    write_csv(generate_synthetic_fleet(4, first=900), tmp_path / "other.csv")
    output = run_command("score", run_directory, "--data", tmp_path / "other.csv")
    assert "not the run's own split" in output
    assert "run: " not in output


def test_deployed_run_is_scored_on_the_server_split(run_directory, tmp_path):
    export_split(build_config(**SMALL, validation_taxis=1), tmp_path / "data")
    result = json.loads((run_directory / "result.json").read_bytes())
    result["deployed"] = True
    result["config"]["data"] = str(tmp_path / "data" / "server")
    (tmp_path / "result.json").write_text(json.dumps(result))
    (tmp_path / "policy.msgpack").write_bytes((run_directory / "policy.msgpack").read_bytes())
    assert compute_costs(tmp_path) == [result["rounds"][-1]["cost"]] * 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--set", "layers=3"], "layers is fixed by training"),
        (["--set", "nois=eagle"], "nearest is 'noise'"),
        (["--set", "mitigation=true"], "needs a noise model"),
        (["--env", "CartPole-v1"], "env does not apply to a policy for GPS logs"),
        (["--backend", "ibm"], "backend cannot be"),
        (["--data", "nowhere"], "no logs at nowhere"),
    ],
)
def test_invalid_overrides_are_rejected(run_directory, arguments, message):
    with pytest.raises(InputError, match=message):
        run_command("score", run_directory, *arguments)
