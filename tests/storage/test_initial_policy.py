"""The setting `init_from`."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import qrl_fed
from qrl_fed.common.errors import InputError
from qrl_fed.report.html import render_page
from qrl_fed.storage.stored_policy import read_policy

RUNS = Path(__file__).parents[1] / "runs"
CARTPOLE_RUN = RUNS / "format-3/finished/cartpole"
TAXI_RUN = RUNS / "format-3/finished/default"
CUSTOM_CIRCUIT = Path(__file__).parents[2] / "scenarios/reuploading.qasm"
CARTPOLE = {"env": "CartPole-v1", "clients": 2, "eval_episodes": 2, "max_episode_steps": 20, "progress": False}
TAXIS = {"taxis": 40, "clients": 2, "progress": False}


class Interrupt(Exception):
    pass


def interrupt_after_round_1(record):
    if record["round"] == 1:
        raise Interrupt


@pytest.mark.parametrize(
    ("source", "settings"),
    [(CARTPOLE_RUN, CARTPOLE), (TAXI_RUN, TAXIS), (RUNS.parent / "report/format-1", TAXIS)],
    ids=["cartpole", "taxis", "format 1"],
)
def test_run_starts_with_the_stored_model_on_other_data(source, settings, tmp_path):
    qrl_fed.simulate(out=tmp_path, init_from=source, rounds=0, split_seed=5, **settings)
    expected = read_policy(source)
    actual = read_policy(tmp_path)
    assert actual.spec == expected.spec
    np.testing.assert_array_equal(actual.parameters, expected.parameters)


def test_run_resumes_after_the_source_is_deleted(tmp_path):
    source = shutil.copytree(CARTPOLE_RUN, tmp_path / "source")
    settings = CARTPOLE | {"init_from": source, "rounds": 2}
    expected = qrl_fed.simulate(**settings)
    with pytest.raises(Interrupt):
        qrl_fed.simulate(out=tmp_path / "run", on_round=interrupt_after_round_1, **settings)
    shutil.rmtree(source)
    actual = qrl_fed.simulate(out=tmp_path / "run", resume=True, **settings)
    for key in ("parameters", "rounds", "comparisons"):
        assert actual[key] == expected[key]
    assert "init_from" in render_page([tmp_path / "run"])


def test_run_is_scored_after_the_source_is_deleted(tmp_path):
    source = shutil.copytree(TAXI_RUN, tmp_path / "source")
    result = qrl_fed.simulate(out=tmp_path / "run", init_from=source, rounds=0, shots=0, **TAXIS)
    shutil.rmtree(source)
    assert qrl_fed.score(tmp_path / "run")["cost"] == pytest.approx(result["rounds"][0]["cost"])


@pytest.mark.parametrize(
    ("source", "settings", "message"),
    [
        (TAXI_RUN, {"layers": 3}, "has layers = 2, not 3"),
        (TAXI_RUN, {"init_range": 1}, "has init_range = 0.1, not 1.0"),
        (TAXI_RUN, {"version": "B"}, "has version = 'A', not 'B'"),
        (CARTPOLE_RUN, {"env": "CartPole-v1", "circuit": CUSTOM_CIRCUIT}, "a built-in model, not a custom circuit"),
        (TAXI_RUN, {"env": "CartPole-v1"}, "was trained on GPS logs, but this run is on a Gymnasium environment"),
        (CARTPOLE_RUN, {"env": "Acrobot-v1"}, r"actions = \['0', '1'\], not \['0', '1', '2'\]"),
        (RUNS, {}, "init_from: there is no policy.msgpack"),
    ],
)
def test_another_model_is_refused_with_the_difference(source, settings, message):
    with pytest.raises(InputError, match=message):
        qrl_fed.simulate(init_from=source, progress=False, **settings)
