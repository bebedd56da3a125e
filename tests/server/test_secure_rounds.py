"""Training with secure aggregation, compared with training without it."""

import json

import numpy as np
import pytest
from server.federation import (
    SMALL_SETTINGS,
    build_small_config,
    get_deterministic_fields,
    make_interrupt_callback,
    run_small_simulation,
)

import qrl_fed
from qrl_fed import InputError
from qrl_fed.client import client_app
from qrl_fed.common.errors import RunFailedError
from qrl_fed.protocol.masking import CIPHERTEXT_BYTES, KEY_BYTES, SECRET_BYTES
from qrl_fed.protocol.messages import TrainReply, to_summands
from qrl_fed.qmodel.codec import Codec
from qrl_fed.server.aggregate import aggregate_parameters
from qrl_fed.server.network import Network
from qrl_fed.storage.run_directory import open_run


def test_weighted_mean_of_linear_parameters_rounds_like_an_exact_sum():
    """Training would amplify a difference in the last bit."""
    client_parameters = np.random.default_rng(0).uniform(1, 2, (3, 2000)).astype(np.float32)
    weights = np.array([3.0, 7, 2])
    expected = (weights @ client_parameters / weights.sum()).astype(np.float32)
    assert aggregate_parameters(build_small_config(), client_parameters, weights, client_parameters[0], 0).tolist() == (
        expected.tolist()
    )


def test_summands_are_the_capped_weight_the_metrics_and_the_weighted_delta():
    codec = Codec(2, 1)
    received_parameters = np.array([3, 1], np.float32)
    reply = TrainReply(codec.encode(np.array([3 + np.pi / 2, -1])), 50.0, steps=7, loss=0.5)
    expected = [10, 7, 0, 0, 0, 0, 0.5, 0, 10, -20]
    assert to_summands(reply, received_parameters, codec, 10) == pytest.approx(expected, abs=1e-5)
    with pytest.raises(ValueError, match="out of range"):
        to_summands(TrainReply(codec.encode(np.array([0, 1e7]))), received_parameters, codec, 10)


@pytest.mark.parametrize(
    "settings",
    [
        {"partition": "skewed", "max_weight": 20, "head": True, "server_momentum": 0.5},
        {"learning_rate": 3, "episodes": 30},  # the angles cross ±π
        {"bits": 8, "per_round": 4},
        {"dropout": 0.2, "clients": 10},
    ],
)
def test_secure_run_matches_unmasked_run(settings):
    secure_result = run_small_simulation(secure=True, **settings)
    expected_result = run_small_simulation(**settings)
    np.testing.assert_allclose(secure_result["parameters"], expected_result["parameters"], rtol=0, atol=1e-5)
    assert secure_result["client_angles"] == []
    for record, expected in zip(secure_result["rounds"][1:], expected_result["rounds"][1:], strict=True):
        for key in ("clients", "late", "steps", "updates", "circuits", "shots", "kept_model"):
            assert record[key] == expected[key]
        for key in ("loss", "episode_return"):
            assert record[key] == pytest.approx(expected[key])


def test_secure_run_on_gymnasium_matches_unmasked_run():
    settings = {"env": "CartPole-v1", "clients": 3, "rounds": 1, "episodes": 9, "eval_episodes": 2, "progress": False}
    secure_result = qrl_fed.simulate(secure=True, **settings)
    expected_result = qrl_fed.simulate(secure=False, **settings)
    np.testing.assert_allclose(secure_result["parameters"], expected_result["parameters"], rtol=0, atol=1e-5)


def test_edge_model_counts_the_bytes_and_time_of_every_stage():
    secure_rounds = run_small_simulation(secure=True, links={"nb-iot": 1})["rounds"]
    unmasked_rounds = run_small_simulation(secure=False, links={"nb-iot": 1})["rounds"]
    bytes_per_pair = 2 * KEY_BYTES + 2 * CIPHERTEXT_BYTES + SECRET_BYTES
    assert secure_rounds[2]["bytes"] - unmasked_rounds[2]["bytes"] > 6 * 6 * bytes_per_pair
    assert secure_rounds[2]["clock_seconds"] - secure_rounds[1]["clock_seconds"] > 8 * 1.6  # four round trips


def test_server_stores_no_client_parameters_and_resumes_bit_identically(tmp_path, monkeypatch):
    settings = {"secure": True, "links": {"lte": 1}, "dropout": 0.1}
    expected_result = run_small_simulation(**settings)
    client_parameters = []
    train_client = client_app._train_client

    def train_and_record(*arguments, **keywords):
        reply = train_client(*arguments, **keywords)
        client_parameters.append(np.frombuffer(reply.parameters[2:], "<f4"))  # after msgpack's header
        return reply

    monkeypatch.setattr(client_app, "_train_client", train_and_record)
    with pytest.raises(KeyboardInterrupt), open_run(tmp_path) as run_directory:
        run_small_simulation(run_directory, make_interrupt_callback(2), **settings)
    stored_bytes = b"".join(path.read_bytes() for path in tmp_path.rglob("*.msgpack"))
    with open_run(tmp_path, resume=True) as run_directory:
        assert get_deterministic_fields(run_small_simulation(run_directory, **settings)) == get_deterministic_fields(
            expected_result
        )
    stored_bytes += b"".join(path.read_bytes() for path in tmp_path.iterdir())
    for parameters in client_parameters:
        for angle in parameters[expected_result["model"]["live"]][:3]:
            for encoding in (angle.tobytes(), np.float64(angle).tobytes(), json.dumps(float(angle)).encode()):
                assert encoding not in stored_bytes


def test_run_with_too_few_clients_for_any_sum_fails_and_can_be_resumed_with_more(tmp_path, monkeypatch):
    monkeypatch.setattr(Network, "get_online_clients", lambda *_: range(2))
    with (
        pytest.raises(RunFailedError, match="no secure sum was completed: one needs 3"),
        open_run(tmp_path) as run_directory,
    ):
        run_small_simulation(run_directory, secure=True)
    monkeypatch.undo()
    with open_run(tmp_path, resume=True) as run_directory:
        assert get_deterministic_fields(run_small_simulation(run_directory, secure=True)) == get_deterministic_fields(
            run_small_simulation(secure=True)
        )


@pytest.mark.parametrize(
    ("settings", "expected_error"),
    [
        *(({"aggregator": name}, "each client's reply") for name in ("median", "trimmed", "plain", "krum", "fedadam")),
        ({"strategy": object()}, "each client's reply"),
        ({"buffer": 2}, "each client's reply"),
        ({"mode": "local"}, "federated"),
        ({"hostile": 0.2}, "secure = false"),
        ({"privacy_epsilon": 4}, "guarantee"),
        ({"clients": 2}, "at least 3 clients"),
        ({"per_round": 2}, "at least 3 clients"),
    ],
)
def test_settings_incompatible_with_secure_aggregation_are_rejected(settings, expected_error):
    with pytest.raises(InputError, match=expected_error):
        qrl_fed.simulate(secure=True, **SMALL_SETTINGS | settings)
