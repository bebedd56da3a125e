"""A learner in plain Python: its model and environment, its state, and the example in docs/learners.md."""

import re
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import qrl_fed
from qrl_fed import InputError
from qrl_fed.config import build_config
from qrl_fed.report.html import render_page
from qrl_fed.rl.model_function import BATCH_STATES, ModelFunction
from qrl_fed.runtime.simulation import build_checked_model

PAGE = Path(__file__).parents[2] / "docs/learners.md"
CARTPOLE = {"env": "CartPole-v1", "clients": 2, "rounds": 3, "episodes": 4, "eval_episodes": 5, "progress": False}
TAXIS = {"taxis": 20, "centres": 6, "clients": 2, "rounds": 1, "episodes": 2, "progress": False}


class RandomWalk:
    """Acts at random, and moves the parameters by an amount that depends on everything in its state."""

    def __init__(self, step_size=0.01):
        self.step_size = step_size

    def train(self, job):
        for _ in range(job.episode_count):
            state, _ = job.env.reset()
            is_done = False
            while not is_done:
                job.model(job.parameters, state)
                state, reward, terminated, truncated, _ = job.env.step(job.rng.integers(job.model.action_count))
                job.state["return"] = job.state.get("return", 0.0) + reward
                is_done = terminated or truncated
        job.state["velocity"] = job.state.get("velocity", 0) + job.rng.normal(size=len(job.parameters))
        return job.parameters + self.step_size * job.state["velocity"] * np.sin(job.state["return"])


class FunctionLearner:
    def __init__(self, function):
        self.train = function


def test_documented_example_learns_cartpole():
    [example] = re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)
    namespace = {}
    exec(example.replace("rounds=30", "rounds=8, eval_episodes=10, progress=False"), namespace)
    result = namespace["result"]
    assert result["rounds"][-1]["return"] > 4 * result["baselines"]["random"]["return"]


@pytest.mark.parametrize(
    ("settings", "tolerance"), [({}, 0.01), ({"model": "linear"}, 0.01), ({"shots": 10**6}, 0.1)], ids=str
)
def test_gradient_matches_finite_differences_across_batches(settings, tolerance):
    rng = np.random.default_rng(0)
    model = ModelFunction(build_checked_model(build_config(env="CartPole-v1", **settings)), rng)
    exact = ModelFunction(build_checked_model(build_config(env="CartPole-v1", **settings | {"shots": 0})), rng)
    parameters = rng.uniform(-1, 1, model.parameter_count)
    states = rng.normal(size=(BATCH_STATES + 7, model.feature_count))
    weights = rng.normal(size=(len(states), model.action_count))
    shifts = 0.01 * np.eye(model.parameter_count)
    expected = [
        (weights * (exact(parameters + shift, states) - exact(parameters - shift, states))).sum() / 0.02
        for shift in shifts
    ]
    assert model.compute_gradient(parameters, states, weights) == pytest.approx(expected, abs=tolerance)
    assert exact(parameters, states)[-1] == pytest.approx(exact(parameters, states[-1]), abs=1e-6)


def test_env_gives_unscaled_rewards_and_separates_truncation_from_termination():
    endings = []

    def train(job):
        for max_step_count in (5, 100):
            job.env.reset()
            for step_index in range(max_step_count):
                action = step_index % 2 if max_step_count == 5 else 0
                _, reward, terminated, truncated, _ = job.env.step(action)
                assert reward == pytest.approx(1)
                if terminated or truncated:
                    endings.append((terminated, truncated))
                    break
        return job.parameters

    settings = CARTPOLE | {"clients": 1, "rounds": 1, "episodes": 2}
    qrl_fed.simulate(learner=FunctionLearner(train), **settings)
    assert endings == [(True, False)]
    qrl_fed.simulate(learner=FunctionLearner(train), max_episode_steps=5, **settings)
    assert endings[1:] == [(False, True)] * 2


def test_action_mask_is_given_and_enforced():
    def train(job):
        _, info = job.env.reset()
        job.env.step(info["action_mask"].argmin())

    with pytest.raises(InputError, match='forbidden by info\\["action_mask"\\]'):
        taxi_id = next(name for name in gymnasium.registry if name.startswith("Taxi"))
        qrl_fed.simulate(learner=FunctionLearner(train), **CARTPOLE | {"env": taxi_id, "max_episode_steps": 5})


@pytest.mark.parametrize("settings", [CARTPOLE | {"shots": 300}, TAXIS], ids=["cartpole", "taxis"])
def test_steps_circuits_and_shots_are_counted_and_charged(settings):
    result = qrl_fed.simulate(learner=RandomWalk(), devices={"pi-4": 1}, **settings)
    record = result["rounds"][1]
    assert record["circuits"] == record["steps"] > 0
    assert record["shots"] == record["circuits"] * result["config"]["shots"]
    assert record["clock_seconds"] > 0


def test_interrupted_run_resumes_with_its_state(tmp_path):
    def interrupt(record):
        if record["round"] == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        qrl_fed.simulate(out=tmp_path, learner=RandomWalk(0.02), on_round=interrupt, **CARTPOLE)
    with pytest.raises(InputError, match="give it again from Python"):
        qrl_fed.simulate(out=tmp_path, resume=True, progress=False)
    with pytest.raises(InputError, match=r"RandomWalk\(step_size=0.02\)"):
        qrl_fed.simulate(out=tmp_path, resume=True, learner=RandomWalk(), progress=False)
    result = qrl_fed.simulate(out=tmp_path, resume=True, learner=RandomWalk(0.02), progress=False)
    assert result["parameters"] == qrl_fed.simulate(learner=RandomWalk(0.02), workers=1, **CARTPOLE)["parameters"]
    assert qrl_fed.score(tmp_path)["return"] == result["rounds"][-1]["return"]
    page = render_page([tmp_path])
    assert re.search(r"qrl_fed.simulate\(.*learner=RandomWalk\(step_size=0.02\)", page)
    assert "Loss in training" not in page


def test_experiment_compares_learner_objects(tmp_path):
    grid = {"learner": [RandomWalk(), RandomWalk(1.0)]}
    scenario = {key: value for key, value in CARTPOLE.items() if key != "progress"} | {"seeds": [0, 1], "grid": grid}
    experiment = qrl_fed.experiment(scenario, tmp_path, progress=False)
    assert [row["learner"] for row in experiment.runs] == ["RandomWalk()"] * 2 + ["RandomWalk(step_size=1.0)"] * 2
    assert experiment.summary["scenario"]["grid"]["learner"][1] == "RandomWalk(step_size=1.0)"
    assert qrl_fed.experiment(scenario, tmp_path, resume=True, progress=False).runs == experiment.runs


@pytest.mark.parametrize(
    ("train", "message"),
    [
        (lambda job: None, "train must return the parameters"),
        (lambda job: job.parameters[1:], "the result of train must be an array"),
        (lambda job: job.parameters * np.nan, "the result of train must hold numbers"),
        (lambda job: 1 / 0, r"round 1: ZeroDivisionError: division by zero \(test_python_learner.py, line"),
        (lambda job: job.env.step(0), "call env.reset"),
        (lambda job: job.env.reset() and job.env.step(2), "action must be from 0 to 1"),
        (lambda job: [job.env.reset() for _ in range(3)], "job.episode_count = 2"),
        (lambda job: job.model(job.parameters, np.zeros(3)), "states must be an array"),
        (lambda job: job.state.update(optimiser=object()) or job.parameters, "job.state must map strings"),
    ],
)
def test_mistake_names_the_learner_and_the_cause(train, message):
    with pytest.raises(InputError, match=f"the learner FunctionLearner.* failed in .*{message}"):
        qrl_fed.simulate(learner=FunctionLearner(train), **CARTPOLE)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"learner": RandomWalk}, "an instance with a `train` method"),
        ({"learner": 3}, "an instance with a `train` method"),
        ({"learner": RandomWalk(), "learning_rate": 0.5}, "needs a built-in learner"),
        ({"learner": RandomWalk(), "adaptive_shots": True}, "yours selects its own actions"),
        ({"learner": RandomWalk(), "env": "CartPole-v1", "reward_scale": 2}, "yours receives unscaled rewards"),
        ({"learner": RandomWalk(), "version": "C"}, "shadow = True needs"),
    ],
)
def test_unusable_settings_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        build_config(**settings)
