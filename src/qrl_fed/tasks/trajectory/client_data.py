"""The logs that clients train on: a simulated fleet's, or one real device's."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np

from qrl_fed.config import Config, ReadSettings
from qrl_fed.config.reading import LIMIT_KEYS
from qrl_fed.data.diagnosis import RemediableError
from qrl_fed.data.frame import to_trajectories
from qrl_fed.data.load import load_logs
from qrl_fed.data.load_summary import build_split_summary, describe_logs, format_load_summary
from qrl_fed.data.logs import Logs
from qrl_fed.data.partition import partition_taxis
from qrl_fed.data.trajectories import CoordinateFrame, Trajectories
from qrl_fed.protocol.messages import RunSetup
from qrl_fed.protocol.task import ClientData, Logger, require_task
from qrl_fed.qmodel.model import Model
from qrl_fed.tasks.trajectory.client import (
    TrajectoryClientTask,
    TrajectoryPayload,
    compute_local_sums,
    decode_trajectory_payload,
)
from qrl_fed.tasks.trajectory.preparation import split_fleet

MAX_CACHED_CLIENTS = 256  # clients whose trajectories stay in memory between rounds


@dataclass
class SimulatedClients(ClientData):
    """The logs of all the clients of a simulation."""

    logs: Logs
    taxi_indices: list[np.ndarray]  # for each client, the indices of its taxis in `logs`

    @cached_property
    def _get_cached_trajectories(self) -> Callable[[int, CoordinateFrame], Trajectories]:
        return lru_cache(MAX_CACHED_CLIENTS)(self._build_trajectories)

    def _build_trajectories(self, client: int, frame: CoordinateFrame) -> Trajectories:
        return to_trajectories(self.get_client_logs(client), frame)

    def _get_trajectories(self, client: int, task_payload: TrajectoryPayload) -> Trajectories:
        return self._get_cached_trajectories(client, task_payload.frame)

    def get_client_logs(self, client: int) -> Logs:
        return self.logs.select_taxis(self.taxi_indices[client])

    def open_task(self, client: int, setup: RunSetup, model: Model) -> TrajectoryClientTask:
        return TrajectoryClientTask(self._get_trajectories, client, setup, model)

    def compute_sums(self, client: int, query: bytes) -> np.ndarray:
        return compute_local_sums(lambda _: self.logs, query, self.taxi_indices[client])


def partition_clients(config: Config, logs: Logs, frame: CoordinateFrame) -> SimulatedClients:
    """Assign the taxis of `logs` to clients. In the centralised mode, one client has them all."""
    if config.mode == "centralised":
        config = config.model_copy(update={"clients": 1, "partition": "iid"})
    return SimulatedClients(logs, partition_taxis(logs, frame, config))


class LazySimulatedClients(ClientData):
    """The simulated clients' data in a worker of Flower's simulation.

    The partition depends on the server's coordinate frame, so the logs are loaded when a message brings one.
    """

    def __init__(self, config: Config) -> None:
        self._config = config
        self._get_clients = lru_cache(maxsize=1)(self._load_clients)

    def _load_clients(self, frame: CoordinateFrame) -> SimulatedClients:
        split = split_fleet(load_logs(self._config), self._config)
        return partition_clients(self._config, split.clients, frame)

    def open_task(self, client: int, setup: RunSetup, model: Model) -> TrajectoryClientTask:
        frame = decode_trajectory_payload(setup.task_payload).frame
        return self._get_clients(frame).open_task(client, setup, model)

    def compute_sums(self, client: int, query: bytes) -> np.ndarray:
        return compute_local_sums(lambda payload: self._get_clients(payload.frame).get_client_logs(client), query)


class DeviceLogs(ClientData):
    """The logs of one real device.

    The logs are read with the server's `timezone`, `max_gap_minutes` and `max_speed_kmh`, on which the centres depend,
    except for those that the device's owner set in `read_settings`.
    """

    def __init__(self, path: Path, read_settings: ReadSettings, log: Logger) -> None:
        self._path = path
        self._read_settings = read_settings
        own_keys = read_settings.model_dump(exclude_unset=True, exclude_none=True)
        # The values with which `logs` were read, for the settings that follow the server's.
        self._inherited = {key: getattr(read_settings, key) for key in ("timezone", *LIMIT_KEYS) if key not in own_keys}
        self._log = log
        self._get_cached_trajectories = lru_cache(maxsize=1)(self._build_trajectories)
        self._logs: Logs | None = None
        try:
            self._logs = _read_logs(path, read_settings)
        except RemediableError as error:
            if not error.keys <= self._inherited.keys():
                raise
            log(f"the logs will be read with the server's limits, since with the defaults {error}")
        else:
            log(describe_logs(self._logs))

    def _build_trajectories(self, logs: Logs, frame: CoordinateFrame) -> Trajectories:
        self._log(format_load_summary({"parts": {"to train on": build_split_summary(logs, frame)}}))
        return to_trajectories(logs, frame)

    def _sync_settings(self, task_payload: TrajectoryPayload) -> Logs:
        """Return the logs, after reading them again if a setting that follows the server's has changed."""
        inherited = {key: getattr(task_payload, key) for key in self._inherited}
        changes = [f"{key} = {value!r}" for key, value in inherited.items() if value != self._inherited[key]]
        if changes or self._logs is None:
            self._logs = _read_logs(self._path, self._read_settings.model_copy(update=inherited), inherited)
            self._inherited = inherited
            self._get_cached_trajectories.cache_clear()
            self._log(f"read again with the server's {', '.join(changes)}:\n{describe_logs(self._logs)}")
        return self._logs

    def get_trajectories(self, client: int, task_payload: TrajectoryPayload) -> Trajectories:
        """Return the device's trajectories in the server's coordinate frame. `client` is ignored."""
        return self._get_cached_trajectories(self._sync_settings(task_payload), task_payload.frame)

    def compute_sums(self, client: int, query: bytes) -> np.ndarray:
        return compute_local_sums(self._sync_settings, query)

    def open_task(self, client: int, setup: RunSetup, model: Model) -> TrajectoryClientTask:
        require_task(setup, "trajectory")
        return TrajectoryClientTask(self.get_trajectories, client, setup, model)


def _read_logs(path: Path, settings: ReadSettings, inherited_keys: Collection[str] = ()) -> Logs:
    from qrl_fed.data.read import read_logs  # DuckDB is slow to import

    return read_logs(path, settings, inherited_keys)
