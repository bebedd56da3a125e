"""Tests that each extension point accepts a component that is defined outside the package."""

import html
import subprocess
import sys

import numpy as np
import pytest
from report.stored import RUN
from rl.toy_components import ToyBackend, ToyLearner
from server.federation import SMALL_SETTINGS, get_deterministic_fields, run_small_simulation
from toy_task import ToyTask
from trajectory.toy_objective import ToyObjective

import qrl_fed
from qrl_fed import InputError
from qrl_fed.common.serialisation import decode_envelope, encode_envelope
from qrl_fed.config.registries import BACKENDS, LEARNERS, OBJECTIVES, TASKS
from qrl_fed.presets import VERSIONS, Version
from qrl_fed.report.console import print_result
from qrl_fed.report.experiment_console import print_summary
from qrl_fed.report.html import render_page
from qrl_fed.storage.result import read_result

TOY_SETTINGS = {"task": "toy", "clients": 2, "rounds": 8, "episodes": 800, "shots": 0, "workers": 1}
# Words that only the built-in tasks' presenters may use.
BUILT_IN_TERMS = ("taxi", "GPS", "Gymnasium", "objective", "gap closed", "Version A")


@pytest.fixture
def toy_task(monkeypatch):
    task = ToyTask()
    monkeypatch.setitem(TASKS, "toy", task)
    return task


def read_page(directory):
    return html.unescape((directory / "report.html").read_text("utf-8"))


def assert_no_built_in_terms(text):
    assert [term for term in BUILT_IN_TERMS if term in text] == []


@pytest.mark.parametrize(("metric", "random_score"), [("cost", "-0.500"), ("return", "0.50")])
def test_registered_task_is_trained_stored_reloaded_and_reported(
    toy_task, tmp_path_factory, capsys, metric, random_score
):
    toy_task.metric = metric
    run_directory = tmp_path_factory.mktemp("run")
    result = qrl_fed.simulate(out=run_directory, **TOY_SETTINGS)
    assert result["rounds"][0]["return"] < 0.7
    assert result["rounds"][-1]["return"] > 0.8
    assert read_result(run_directory)["rounds"] == result["rounds"]

    policy = qrl_fed.load_policy(run_directory)
    assert policy.parameters.tolist() == result["parameters"]
    assert [policy.actions[action] for action in policy.act([[0.8, -0.5], [-0.5, 0.8]])] == ["left", "right"]

    print_result(result, run_directory)
    output = capsys.readouterr()
    assert f"round 8/8  {metric} " in output.err
    for text in (output.out, read_page(run_directory), render_page([run_directory, run_directory])):
        assert f"Training helped: in 8 rounds the {metric} went from" in text
        assert "The policy beats the best baseline (random)." in text
        assert random_score in text
        assert_no_built_in_terms(text)
    assert "qrl-fed simulate --set task=toy " in read_page(run_directory)


def test_registered_task_runs_in_an_experiment(toy_task, tmp_path, capsys):
    scenario = {"seeds": [0, 1], "arms": {"shallow": {"layers": 1}, "deep": {"layers": 2}}}
    experiment = qrl_fed.experiment(scenario, tmp_path, **TOY_SETTINGS | {"rounds": 2})
    assert experiment.summary["failed"] == 0
    assert ("deep", "shallow") in [(test["arm"], test["rival"]) for test in experiment.tests]
    print_summary(experiment.summary, tmp_path)
    for text in (capsys.readouterr().out, render_page([tmp_path]), (tmp_path / "summary.tex").read_text()):
        assert "pairs of numbers" in text
        assert "The last round" in text
        assert_no_built_in_terms(text)


@pytest.mark.parametrize(
    ("registry", "component", "expected_phrases"),
    [
        (OBJECTIVES, ToyObjective(), [ToyObjective.cost_description, ToyObjective.caveat]),
        (LEARNERS, ToyLearner(), ["--set learner=toy"]),
        (BACKENDS, ToyBackend(), ["--set backend=toy"]),
    ],
    ids=["objective", "learner", "backend"],
)
def test_registered_component_is_trained_stored_reloaded_and_reported(
    monkeypatch, tmp_path, capsys, registry, component, expected_phrases
):
    monkeypatch.setitem(registry, "toy", component)
    settings = {"taxis": 10, "clients": 2, "episodes": 2, "shots": 0, "workers": 1, registry.setting: "toy"}
    untrained = qrl_fed.simulate(rounds=0, **settings)
    result = qrl_fed.simulate(out=tmp_path, rounds=1, **settings)
    assert not np.allclose(result["parameters"], untrained["parameters"])

    policy = qrl_fed.load_policy(tmp_path)
    assert getattr(policy.config, registry.setting) == "toy"
    assert policy.parameters.tolist() == result["parameters"]
    assert np.isfinite(policy.q_values(np.zeros(len(policy.features)))).all()

    print_result(result, tmp_path)
    assert "in 1 round the cost went from" in capsys.readouterr().out
    assert [phrase for phrase in expected_phrases if phrase not in read_page(tmp_path)] == []


def test_loading_a_policy_and_the_tasks_imports_no_page_rendering():
    code = (
        "import sys, qrl_fed; from qrl_fed.config.registries import TASKS\n"
        "qrl_fed.load_policy(sys.argv[1]); list(TASKS.values())\n"
        "sys.exit('jinja2' in sys.modules or 'qrl_fed.tasks.trajectory.report.page' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, RUN], check=True)


def test_preset_behaviour_does_not_depend_on_its_name(monkeypatch):
    monkeypatch.setitem(VERSIONS, "mine", VERSIONS["C"])
    result = run_small_simulation(version="mine", rounds=1)
    expected = run_small_simulation(version="C", rounds=1)
    assert get_deterministic_fields(result) == get_deterministic_fields(expected)
    assert result["spiked"] == expected["spiked"]


def test_run_of_a_registered_preset_loads_in_a_process_without_it(tmp_path, monkeypatch):
    monkeypatch.setitem(VERSIONS, "E", Version(3, ({(0,): 1}, {(1,): 1, (1, 2): 0.2}), {"features": ["jump", "step"]}))
    qrl_fed.simulate(out=tmp_path, **SMALL_SETTINGS, version="e")
    code = (
        "import sys, qrl_fed, qrl_fed.report.html as html, qrl_fed.tasks.scoring as scoring, pathlib\n"
        "run = pathlib.Path(sys.argv[1]); assert 'Version E' in html.render_page([run])\n"
        "scoring.score_run(run, {}, print)\n"
        "print(qrl_fed.load_policy(run).q_values([1, 2]).tolist())"
    )
    output = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True, check=True).stdout
    assert output.strip() == str(qrl_fed.load_policy(tmp_path).q_values([1, 2]).tolist())

    fields = decode_envelope("policy", (tmp_path / "policy.msgpack").read_bytes(), "")
    for change in ({"vector": fields["vector"][:-1]}, {"model": fields["model"] | {"scales": [1]}}):
        (tmp_path / "policy.msgpack").write_bytes(encode_envelope("policy", fields | change))
        with pytest.raises(InputError, match="is damaged"):
            qrl_fed.load_policy(tmp_path)


@pytest.mark.parametrize(
    ("outputs", "message"),
    [(({(0,): 1}, {(7,): 1}), "reads the qubits"), (({(0,): 1}, {(1, 1): 1}), "each once"), (({(0,): 1},), "needs 2")],
)
def test_preset_with_invalid_outputs_is_rejected(monkeypatch, outputs, message):
    monkeypatch.setitem(VERSIONS, "E", Version(3, outputs, {"features": ["jump"]}))
    with pytest.raises(InputError, match=message):
        run_small_simulation(version="E")
