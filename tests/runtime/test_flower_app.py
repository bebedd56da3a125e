"""Tests of the `flwr run` apps in a deployment, with each SuperNode's ClientApp called in this process."""

import json
from dataclasses import replace

import pytest
from flwr.app import Context, RecordDict
from server.federation import build_small_config

from qrl_fed import InputError
from qrl_fed.common.errors import RunFailedError
from qrl_fed.data.export import export_split
from qrl_fed.runtime import flower_app, supernode
from qrl_fed.runtime.flower_network import SuperNodeNetwork
from qrl_fed.runtime.grid import LocalGrid
from qrl_fed.server.network import FIRST_NODE_ID, Network

NODE_COUNT = 6


@pytest.fixture(scope="module")
def logs_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("logs")
    export_split(build_small_config(clients=NODE_COUNT), directory)
    return directory


@pytest.fixture
def node_configs(logs_directory):
    return [{"data": str(logs_directory / f"device-{index + 1}")} for index in range(NODE_COUNT)]


class Deployment:
    """Runs both apps on a LocalGrid. Each run has new Contexts, as after a restart of every SuperNode."""

    def __init__(self, directory, monkeypatch):
        self.directory = directory
        self.monkeypatch = monkeypatch
        self.run_count = 0
        self.error_reasons = set()

    def run_app(self, node_configs, settings, task_type="flwr-serverapp"):
        self.run_count += 1
        output_directory = self.directory / f"run-{self.run_count}"
        run_config = {"scenario": "", "settings": f"rounds=1 episodes=12 {settings}", "out": str(output_directory)}
        contexts = {
            node_id: Context(1, node_id, node_config, RecordDict(), run_config)
            for node_id, node_config in enumerate(node_configs, FIRST_NODE_ID)
        }

        def handle_message(message):
            node_id = message.metadata.dst_node_id
            self.monkeypatch.setenv("XDG_STATE_HOME", str(self.directory / f"state-{node_id}"))
            reply = flower_app.client(message, contexts[node_id])
            if reply.has_error():
                self.error_reasons.add(reply.error.reason)
            return reply

        grid = LocalGrid(Network(len(contexts)), lambda messages: list(map(handle_message, messages)))
        grid.set_run(replace(grid.run, primary_task_type=task_type))
        flower_app.server(grid, Context(1, 1, {}, RecordDict(), run_config))
        return json.loads((output_directory / "result.json").read_text())


@pytest.fixture
def deployment(tmp_path, monkeypatch):
    return Deployment(tmp_path, monkeypatch)


@pytest.mark.parametrize(
    ("node_config", "expected_error"),
    [
        ({}, "takes either data"),
        ({"partition-id": 0, "num-partitions": 2}, "takes either data"),
        ({"data": "/logs", "env": "CartPole-v1"}, "takes either data"),
        ({"data": "logs"}, "absolute path"),
        ({"data": "/no/such/logs"}, "/no/such/logs"),
        ({"data": "/logs", "settings": "timezon=UTC"}, "unknown setting 'timezon'"),
        ({"data": "/logs", "settings": "timezone='UTC"}, "No closing quotation"),
        ({"data": "/logs", "share-centres": "false"}, "true or false"),
        ({"env": "CartPole-v1", "share-centres": True}, "needs data"),
        ({"env": "CartPole-v1"}, "the server trains on GPS logs"),
    ],
)
def test_misconfigured_node_prints_the_error_and_sends_a_generic_reason(
    deployment, capsys, node_config, expected_error
):
    with pytest.raises(RunFailedError, match="every reply was refused"):
        deployment.run_app([node_config], "taxis=40")
    [line] = capsys.readouterr().err.splitlines()
    assert expected_error in line
    assert deployment.error_reasons == {supernode.FAILURE_REASON}


def test_unexpected_exception_text_does_not_reach_the_server(deployment, node_configs, monkeypatch, capsys):
    def raise_error(settings, *_):
        raise OSError(f"cannot read {settings['data']}")

    monkeypatch.setattr(supernode, "open_device_data", raise_error)
    with pytest.raises(RunFailedError):
        deployment.run_app(node_configs[:1], "taxis=40")
    assert node_configs[0]["data"] in capsys.readouterr().err
    assert deployment.error_reasons == {supernode.FAILURE_REASON}


def test_node_applies_its_local_read_settings(deployment, logs_directory, tmp_path):
    header, rows = (logs_directory / "device-1/logs.csv").read_text().split("\n", 1)
    (tmp_path / "renamed.csv").write_text(f"{header.replace('latitude', 'abc')}\n{rows}")
    expected = deployment.run_app([{"data": str(logs_directory / "device-1")}], "taxis=40")
    result = deployment.run_app([{"data": str(tmp_path / "renamed.csv"), "settings": "lat_column=abc"}], "taxis=40")
    assert result["parameters"] == expected["parameters"]


def test_node_trains_on_its_local_env_variant(deployment):
    node_config = {"env": "CartPole-v1", "settings": "'client_envs=[{max_episode_steps=3}]'"}
    result = deployment.run_app([node_config], "env=CartPole-v1 eval_episodes=2")
    assert result["rounds"][1]["steps"] == 12 * 3


def test_node_with_data_ignores_the_simulation_announcement(deployment):
    node_config = {"partition-id": 0, "num-partitions": 1}
    assert not deployment.run_app([node_config], "taxis=40 clients=1", "flwr-simulation")["deployed"]
    with pytest.raises(RunFailedError):
        deployment.run_app([node_config | {"data": "/no/such/logs"}], "taxis=40 clients=1", "flwr-simulation")


def test_privacy_noise_does_not_come_from_the_recorded_seed(deployment, node_configs):
    pytest.importorskip("dp_accounting")
    first, second = (deployment.run_app(node_configs[:2], "taxis=40 privacy_epsilon=4 deadline=0.1") for _ in range(2))
    assert first["parameters"] != second["parameters"]
    assert "clients" not in first["rounds"][1]


def test_repeated_secure_run_trains_but_does_not_refit_the_centres_again(deployment, node_configs, monkeypatch):
    monkeypatch.setattr("qrl_fed.tasks.trajectory.server.FLEET_PASSES", 2)  # each pass reads every node's logs again
    for node_config in node_configs[1:]:
        node_config["share-centres"] = True
    settings = "taxis=40 secure=true fit_centres=fleet"
    first, second = (deployment.run_app(node_configs, settings) for _ in range(2))
    assert (first["refit"]["asked"], first["refit"]["clients"]) == (6, 5)
    assert first["refit"]["passes"] > 0
    assert (second["refit"]["clients"], second["refit"]["passes"]) == (0, 0)
    assert [len(result["rounds"][1]["clients"]) for result in (first, second)] == [6, 6]


@pytest.mark.parametrize(
    ("settings", "expected_error"),
    [
        ("clients=3 deadline=0.1", "clients = 3 must equal the number of connected SuperNodes, 2"),
        ("clients=1", "clients = 1 must equal the number of connected SuperNodes, 2"),
        ("mode=centralised", "not for SuperNodes"),
    ],
)
def test_server_rejects_settings_that_do_not_match_the_deployment(deployment, node_configs, settings, expected_error):
    with pytest.raises(InputError, match=expected_error):
        deployment.run_app(node_configs[:2], f"taxis=40 {settings}")


def test_restarted_node_is_assigned_the_index_of_a_disconnected_client(monkeypatch):
    node_ids = [10, 20, 30]
    grid = LocalGrid(Network(0), list)
    monkeypatch.setattr(grid, "get_node_ids", lambda: node_ids)
    network = SuperNodeNetwork(grid, client_count=3, timeout_seconds=1, min_online_count=1, log=print)
    node_ids[1] = 5
    assert network.get_online_clients(wait=False) == [0, 2]
    assert network.get_online_clients() == [0, 1, 2]
    assert [network.get_node_id(client) for client in range(3)] == [10, 5, 30]
