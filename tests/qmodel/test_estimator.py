"""The EstimatorV2 and SamplerV2 back ends, and their cost estimate. Every primitive here runs in this process."""

from datetime import datetime, timedelta

import gymnasium
import numpy as np
import pandas as pd
import pytest
from qiskit import QuantumCircuit
from qiskit.primitives import BackendEstimatorV2, StatevectorEstimator
from qiskit_aer.primitives import EstimatorV2, SamplerV2
from qmodel.primitives import ConstantEstimator, parse_cost_estimate
from qmodel.reference import build_custom_model, compute_qiskit_outputs, draw_inputs, make_random_circuit, run_model

import qrl_fed
from qrl_fed import InputError
from qrl_fed.circuits.routing import load_fake_backend
from qrl_fed.rl.rollout import run_agent

TINY_SETTINGS = {
    "taxis": 12,
    "validation_taxis": 1,
    "rounds": 1,
    "clients": 1,
    "episodes": 1,
    "batch": 4,
    "update_every": 8,
}


class CountingEstimator(EstimatorV2):
    """An Aer estimator that counts its jobs."""

    job_count = 0

    def run(self, pubs, *, precision=None):
        self.job_count += 1
        self.options.run_options["seed_simulator"] = self.job_count  # makes the number of decisions reproducible
        return super().run(pubs, precision=precision)


class NonTerminatingEnv(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-1, 1, (2,))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.ones(2, np.float32), {}

    def step(self, action):
        return np.ones(2, np.float32), 1.0, False, False, {}


def make_time_limited_env():
    return gymnasium.wrappers.TimeLimit(NonTerminatingEnv(), 8)


def run_without_exploration(agent, *arguments):
    """Run the agent with ε = 0. This is the worst case, because every step evaluates the model."""
    agent.epsilons[:] = 0
    run_agent(agent, *arguments)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"optimiser": "adam"},
        {"optimiser": "adam", "learner": "dqn", "head": True},
        {"learner": "dqn"},
        {"learner": "sac"},
        {"adaptive_shots": True},
        {"mode": "local"},
        {"privacy_epsilon": 4},
        {"client_envs": [{}, {}]},
        {"rounds": 0, "eval_episodes": 12},
    ],
    ids=str,
)
def test_cost_estimate_is_exact_when_episodes_reach_the_step_limit(monkeypatch, capsys, settings):
    monkeypatch.setattr("qrl_fed.rl.replay_learner.run_agent", run_without_exploration)
    estimator = ConstantEstimator()
    defaults = {
        "rounds": 2,
        "clients": 2,
        "episodes": 4,
        "eval_episodes": 1,
        "batch": 4,
        "update_every": 4,
        "workers": 1,
    }
    qrl_fed.simulate(env=make_time_limited_env, backend=estimator, shots=128, eval_shots=64, **defaults | settings)
    assert estimator.totals.tolist() == parse_cost_estimate(capsys)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"optimiser": "adam"},
        {"version": "C", "learner": "dqn"},
        {"random_search": True, "episodes": 3},
        {"mode": "local", "clients": 2},
    ],
    ids=str,
)
def test_cost_estimate_is_a_tight_bound_for_trajectories_of_equal_length(monkeypatch, capsys, settings):
    monkeypatch.setattr("qrl_fed.rl.replay_learner.run_agent", run_without_exploration)
    start_time = datetime(2024, 3, 5, 8)
    logs = pd.DataFrame(
        {
            "id": taxi,
            "time": start_time + timedelta(minutes=minute),
            "lat": 41 + (taxi + minute) / 1000,
            "lon": (minute % (taxi + 2)) / 1000,
        }
        for taxi in range(20)
        for minute in range(62)
    )
    estimator = ConstantEstimator()
    defaults = {
        "validation_taxis": 2,
        "rounds": 1,
        "clients": 1,
        "episodes": 2,
        "batch": 4,
        "update_every": 4,
        "workers": 1,
    }
    qrl_fed.simulate(data=logs, backend=estimator, shots=128, eval_shots=64, **defaults | settings)
    ratios = estimator.totals / parse_cost_estimate(capsys)
    assert ((ratios > 0.9) & (ratios <= 1)).all(), ratios  # the points near a trajectory's ends need no decision


@pytest.mark.parametrize("estimator_class", [EstimatorV2, StatevectorEstimator])
def test_exact_estimator_matches_qiskit_statevector(estimator_class):
    circuit, observables = make_random_circuit(2, 3, 8)
    model = build_custom_model(circuit, observables, backend=estimator_class(), head=True)
    parameters, states = draw_inputs(model)
    assert run_model(model, parameters, states) == pytest.approx(
        compute_qiskit_outputs(circuit, observables, model, parameters, states), abs=1e-5
    )


def test_sampler_matches_qiskit_statevector():
    small_circuit, small_observables = make_random_circuit(2, 3, 8)
    qubits = [0, 8, 3]  # an outcome of 9 qubits has two bytes
    circuit = QuantumCircuit(9).compose(small_circuit, qubits)
    observables = [observable.apply_layout(qubits, 9) for observable in small_observables]
    model = build_custom_model(circuit, observables, backend=SamplerV2(seed=0))
    parameters, states = draw_inputs(model, 1, 2)
    expected = compute_qiskit_outputs(circuit, observables, model, parameters, states)
    assert len(model.bases) > 1
    assert np.abs(expected).max() > 0.25
    assert run_model(model, parameters, states, 4096) == pytest.approx(expected, abs=0.08)


def test_circuit_is_transpiled_for_the_device_of_a_backend_estimator():
    circuit, observables = make_random_circuit(3, 3, 3)
    model = build_custom_model(
        circuit, observables, backend=BackendEstimatorV2(backend=load_fake_backend("fake_manila"))
    )
    parameters, states = draw_inputs(model, 1, 2)
    noiseless_outputs = compute_qiskit_outputs(circuit, observables, model, parameters, states)
    assert run_model(model, parameters, states, 4096) == pytest.approx(noiseless_outputs, abs=0.15)
    assert np.abs(noiseless_outputs).max() > 0.25
    with pytest.raises(InputError, match="rejected a job"):
        run_model(model, parameters, states, 0)


def test_estimator_run_resumes_and_scores_within_its_cost_estimate(tmp_path, capsys):
    estimator = CountingEstimator()

    def raise_interrupt(record):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        qrl_fed.simulate(
            out=tmp_path, backend=CountingEstimator(), on_round=raise_interrupt, progress=False, **TINY_SETTINGS
        )
    with pytest.raises(InputError, match="give it again"):
        qrl_fed.simulate(out=tmp_path, resume=True)
    result = qrl_fed.simulate(out=tmp_path, resume=True, backend=estimator)
    assert result["timing"]["updates"] > 0
    assert estimator.job_count <= parse_cost_estimate(capsys)[0]
    exact_scores = qrl_fed.score(tmp_path, backend=EstimatorV2(), eval_shots=0)
    assert exact_scores["cost"] == pytest.approx(qrl_fed.score(tmp_path, eval_shots=0)["cost"], rel=1e-3)


@pytest.mark.parametrize(
    ("settings", "reason"), [({"engine": "ray"}, "stays here"), ({"noise": "eagle"}, "has its own")]
)
def test_estimator_rejects_incompatible_settings(settings, reason):
    with pytest.raises(InputError, match=reason):
        qrl_fed.simulate(backend=EstimatorV2(), **settings)
