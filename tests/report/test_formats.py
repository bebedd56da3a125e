import json

import numpy as np
import pytest
from report.stored import RUN, SMALL

import qrl_fed
from qrl_fed import InputError
from qrl_fed.common.serialisation import FORMAT, decode_envelope, encode_envelope
from qrl_fed.report import reproduce
from qrl_fed.report.html import render_page
from qrl_fed.storage.result import read_result
from qrl_fed.tasks.trajectory.env import features
from qrl_fed.tasks.trajectory.map_sample import read_sample

STATES = [[0, 0, 0, 0, 0], [1.5, 0.2, 0.5, 0.3, 0.1], [-0.3, 2, 3, 0.9, 1]]
# From Qiskit's statevector of the stored circuit.
Q_VALUES = [[0.941961, 0.488836], [0.68749, 0.078971], [0.933172, -0.343834]]


def test_format_1_policy_gives_the_reference_q_values():
    policy = qrl_fed.load_policy(RUN)
    assert policy.q_values(STATES) == pytest.approx(np.array(Q_VALUES), abs=1e-5)
    assert policy.parameters.tolist() == read_result(RUN)["parameters"]


def test_format_1_policy_reproduces_the_stored_cuts():
    """The stored run was scored with shots = 0. This fails if a feature changes its meaning and keeps its name."""
    trajectories, segments = read_sample(RUN).examples
    cuts = qrl_fed.load_policy(RUN).predict_cuts(trajectories)
    expected = np.setdiff1d(segments.first, trajectories.offsets)
    assert len(expected) > 10
    assert np.flatnonzero(cuts).tolist() == expected.tolist()


def test_format_1_result_renders_with_its_map():
    assert f"to {read_result(RUN)['rounds'][2]['cost']:.3f}" in render_page([RUN])
    assert "figures are those of 6 of the server" in render_page([RUN])


def test_new_result_has_every_format_1_key_and_no_position(tmp_path):
    def collect_key_paths(value, path=()):
        if isinstance(value, list):
            return set().union(*(collect_key_paths(item, path) for item in value))
        if isinstance(value, dict):
            return {path}.union(*(collect_key_paths(item, (*path, key)) for key, item in value.items()))
        return {path}

    numbers = []
    qrl_fed.simulate(out=tmp_path, **SMALL)
    result = json.loads((tmp_path / "result.json").read_bytes(), parse_float=lambda text: numbers.append(float(text)))
    assert collect_key_paths(read_result(RUN) | {"config": {}}) <= collect_key_paths(result)
    frame = qrl_fed.load_policy(tmp_path).frame
    points = read_sample(tmp_path).examples.trajectories.points
    assert not {frame.lon, frame.lat, *points[:, :2].ravel()} & set(numbers)


def test_stored_files_load_after_feature_set_is_redefined_and_setting_is_removed(tmp_path, monkeypatch):
    result = read_result(RUN)
    expected = qrl_fed.load_policy(RUN).features
    fields = decode_envelope("policy", (RUN / "policy.msgpack").read_bytes(), RUN)
    fields["config"]["retired"] = 1
    (tmp_path / "policy.msgpack").write_bytes(encode_envelope("policy", fields))
    monkeypatch.setitem(features.FEATURE_SETS, "A", ("step", "jump"))
    assert qrl_fed.load_policy(tmp_path).features == expected == reproduce.find_changed_settings(result)["features"]


@pytest.mark.parametrize(
    ("text", "message"),
    [("{", "damaged"), ("[]", "damaged"), ('{"format": 1}', "damaged"), (json.dumps({"format": FORMAT + 1}), "newer")],
)
def test_unreadable_result_raises_with_the_cause(tmp_path, text, message):
    (tmp_path / "result.json").write_text(text)
    with pytest.raises(InputError, match=message):
        render_page([tmp_path])
