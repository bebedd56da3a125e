"""Tests on real Ray clusters. Ray probes cloud metadata addresses, so they need a loopback-only network namespace."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import gymnasium
import psutil
import pytest
from server.federation import ASYNC_FAULTY_SETTINGS, SMALL_SETTINGS, get_deterministic_fields, run_small_simulation

import qrl_fed
from qrl_fed.common.errors import InputError
from qrl_fed.config import build_config
from qrl_fed.experiments.plan import build_plan
from qrl_fed.experiments.runner import run_experiment
from qrl_fed.runtime.ray_engine import map_on_ray

if [name for _, name in socket.if_nameindex()] != ["lo"]:
    pytest.skip("needs a network namespace with only the loopback interface", allow_module_level=True)
ray = pytest.importorskip("ray")

BIN_DIRECTORY = Path(sys.executable).parent
APP_DIRECTORY = Path(__file__).parents[2] / "flower-app"
SETTING_ASSIGNMENTS = [f"{key}={value}" for key, value in SMALL_SETTINGS.items()]
ACTOR_START_TIMEOUT_SECONDS = 60
SUPERLINK_PORT = 39191
CONTROL_API_PORT = 39193


@pytest.fixture(scope="class")
def cluster():
    from ray.cluster_utils import Cluster

    run_small_simulation(**ASYNC_FAULTY_SETTINGS)  # compile once, rather than in each worker
    ray_cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 1, "include_dashboard": False})
    ray_cluster.add_node(num_cpus=1)
    yield ray_cluster
    ray_cluster.shutdown()


def find_started_actors():
    """Return the processes of the actors that have started, which is detected by their having loaded llvmlite."""
    actors = [child for child in psutil.Process().children(recursive=True) if child.name().startswith("ray::_Actor")]
    return [actor for actor in actors if any("llvmlite" in mapping.path for mapping in actor.memory_maps())]


def wait_for_actors(actor_count):
    deadline = time.monotonic() + ACTOR_START_TIMEOUT_SECONDS
    while len(find_started_actors()) < actor_count and time.monotonic() < deadline:
        time.sleep(0.1)


def wait_for_port(process, port):
    """Return when `process` has bound `port`, or has exited."""
    while process.poll() is None:
        if any(connection.laddr.port == port for connection in process.net_connections()):
            return
        time.sleep(0.2)


class TestTwoNodeCluster:
    def test_experiment_matches_the_local_engine(self, cluster, tmp_path):
        scenario = tmp_path / "two.toml"
        scenario.write_text("taxis = 40\nrounds = 2\nepisodes = 10\nseeds = [0, 1]\ntune = 2\n[grid]\nbits = [8, 32]\n")
        local_runs = run_experiment(build_plan(scenario), tmp_path / "local")
        ray_runs = run_experiment(build_plan(scenario, engine="ray", ray_address=cluster.address), tmp_path / "ray")
        assert len(ray_runs) == 4
        expected = [get_deterministic_fields(local_run.result) for local_run in local_runs]
        assert [get_deterministic_fields(ray_run.result) for ray_run in ray_runs] == expected

    def test_env_registered_only_in_the_driver_matches_the_local_engine(self, cluster):
        gymnasium.register("Short-v0", lambda: gymnasium.make("CartPole-v1").unwrapped, max_episode_steps=30)
        settings = {"env": "Short-v0", "rounds": 2, "episodes": 80, "eval_episodes": 2}
        result = qrl_fed.simulate(**settings, engine="ray", ray_address=cluster.address, workers=1)
        assert result["timing"]["updates"] > 0
        assert get_deterministic_fields(result) == get_deterministic_fields(qrl_fed.simulate(**settings))

    def test_heterogeneous_clients_match_the_local_engine(self, cluster):
        settings = {"client_settings": [{"shots": 0}, {}], "personalise_episodes": 2, "rounds": 2}
        result = run_small_simulation(**settings, engine="ray", ray_address=cluster.address, workers=1)
        expected = run_small_simulation(**settings)
        assert result["rounds"] == expected["rounds"]
        assert result["personalisation"] == expected["personalisation"]

    def test_secure_sums_match_the_local_engine(self, cluster):
        settings = {"secure": True, "fit_centres": "fleet", "rounds": 2}
        result = run_small_simulation(**settings, engine="ray", ray_address=cluster.address, workers=1)
        assert get_deterministic_fields(result) == get_deterministic_fields(run_small_simulation(**settings))

    def test_map_retries_after_a_worker_crash_and_yields_exceptions(self, cluster, tmp_path):
        crash_marker = tmp_path / "crashed"

        def compute_square(number):
            if number == 1 and not crash_marker.exists():
                crash_marker.touch()
                os._exit(1)
            if number == 2:
                raise InputError("number must not be 2")
            return number**2

        config = build_config(engine="ray", ray_address=cluster.address)
        results = dict(map_on_ray(config, compute_square, range(4)))
        assert crash_marker.exists()
        error = results.pop(2)
        assert isinstance(error, InputError)
        assert str(error) == "number must not be 2"
        assert results == {0: 0, 1: 1, 3: 9}

    def test_node_and_actor_failures_do_not_change_the_result(self, cluster):
        actor_parent_pids = set()  # one for each node that runs an actor

        def inject_failures(record):
            if record["round"] == 2:
                wait_for_actors(2)
            if record["round"] == 4:
                actor_parent_pids.update(actor.ppid() for actor in find_started_actors())
                cluster.remove_node(next(iter(cluster.worker_nodes)), allow_graceful=False)
            if record["round"] == 6:
                for actor in find_started_actors():
                    actor.kill()

        settings = ASYNC_FAULTY_SETTINGS | {"rounds": 9}
        result = run_small_simulation(
            on_round=inject_failures, **settings, engine="ray", ray_address=cluster.address, workers=2
        )
        assert len(actor_parent_pids) == 2
        assert get_deterministic_fields(result) == get_deterministic_fields(run_small_simulation(**settings))


@pytest.mark.parametrize("address", ["127.0.0.1:1", "ray://127.0.0.1:1", "127.0.0.1", "127.0.0.1:port"])
def test_unreachable_ray_address_is_rejected(address):
    with pytest.raises(InputError, match="cannot reach ray_address"):
        run_small_simulation(engine="ray", ray_address=address)


def test_local_cluster_listens_only_on_loopback_and_exits_with_the_command(tmp_path):
    command = [BIN_DIRECTORY / "qrl-fed", "simulate", "--engine", "ray", "--out", tmp_path / "run"]
    command += [f"--set={assignment}" for assignment in SETTING_ASSIGNMENTS]
    environment = {key: value for key, value in os.environ.items() if not key.startswith("RAY_")}
    listen_addresses = set()
    children = set()
    with psutil.Popen(command, env=environment) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                children.update(process.children(recursive=True))
            for connection in psutil.net_connections():
                if connection.status == psutil.CONN_LISTEN:
                    listen_addresses.add(connection.laddr.ip.removeprefix("::ffff:"))
            time.sleep(0.3)
    assert process.returncode == 0
    assert listen_addresses == {"127.0.0.1"}
    _, remaining_children = psutil.wait_procs(children, timeout=5)
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in remaining_children)
    assert get_deterministic_fields(json.loads((tmp_path / "run/result.json").read_text())) == get_deterministic_fields(
        run_small_simulation()
    )


def test_flwr_run_simulation_matches_the_local_engine(tmp_path):
    """The test starts a SuperLink itself, because one that `flwr run` starts would outlive the test."""
    flower_config = f'[superlink.test]\naddress = "127.0.0.1:{SUPERLINK_PORT}"\ninsecure = true\n'
    (tmp_path / "config.toml").write_text(flower_config)
    environment = os.environ | {"FLWR_HOME": str(tmp_path), "PATH": f"{BIN_DIRECTORY}:{os.environ['PATH']}"}
    superlink_command = [BIN_DIRECTORY / "flower-superlink", "--insecure", "--simulation"]
    superlink_command += ["--host", "127.0.0.1", "--port", str(SUPERLINK_PORT)]
    superlink_command += ["--control-api-address", f"127.0.0.1:{CONTROL_API_PORT}"]
    run_command = [BIN_DIRECTORY / "flwr", "run", APP_DIRECTORY, "test", "--stream"]
    run_command += ["--federation-config", "num-supernodes=6"]
    run_command += ["--run-config", f"settings='{' '.join(SETTING_ASSIGNMENTS)}' out='{tmp_path / 'run'}'"]
    with psutil.Popen(superlink_command, env=environment) as superlink:
        try:
            expected = get_deterministic_fields(run_small_simulation())
            wait_for_port(superlink, SUPERLINK_PORT)
            subprocess.run(run_command, env=environment, check=True, timeout=240)
        finally:
            for process in (*superlink.children(recursive=True), superlink):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
    assert get_deterministic_fields(json.loads((tmp_path / "run/result.json").read_text())) == expected
