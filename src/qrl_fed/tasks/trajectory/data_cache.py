"""A cache of the logs and the prepared data that the runs of an experiment share."""

import threading
from collections import namedtuple
from functools import lru_cache
from typing import cast

from qrl_fed.common.errors import InputError
from qrl_fed.config import Config, ReadSettings
from qrl_fed.config.registries import OBJECTIVES
from qrl_fed.data.frame import fit_frame
from qrl_fed.data.load_summary import build_load_summary, warn_of_dropped_points
from qrl_fed.data.logs import Logs
from qrl_fed.protocol.task import DataFrameReference
from qrl_fed.tasks.trajectory.client_data import partition_clients
from qrl_fed.tasks.trajectory.evaluation.evaluator import Evaluator
from qrl_fed.tasks.trajectory.objectives.long_logs import fit_sampling
from qrl_fed.tasks.trajectory.preparation import PreparedData, load_source, prepare_data, split_fleet

_LOAD_SETTINGS = (*ReadSettings.model_fields, "data", "clients")
_SPLIT_SETTINGS = ("split_seed", "reference_taxis", "validation_taxis", "client_taxis", "reference_district")
_FIT_SETTINGS = ("objective", "centres", "price", "reach", "grid_km", "long_logs", "lookahead")
LogsKey = namedtuple("LogsKey", _LOAD_SETTINGS)  # type: ignore[misc]
PreparedDataKey = namedtuple("PreparedDataKey", (*_LOAD_SETTINGS, *_SPLIT_SETTINGS, *_FIT_SETTINGS))  # type: ignore[misc]

_preparation_lock = threading.Lock()


def get_data_key(config: Config) -> tuple[str, str]:
    """Return a key that is equal for runs that share prepared data. Runs sorted by it need one copy at a time."""
    return repr(_make_cache_key(LogsKey, config)), repr(_make_cache_key(PreparedDataKey, config))


def check_data(config: Config, dataframe: DataFrameReference | None) -> str:
    """Return the digest of the logs, or raise InputError if they cannot be split and partitioned for this run."""
    logs, digest = _load_cached_logs(_make_cache_key(LogsKey, config), dataframe)
    split = split_fleet(logs, config)
    frame = fit_frame(split.reference, OBJECTIVES[config.objective].whole_logs)
    partition_clients(config, split.clients, frame)
    if config.data:
        frame = fit_sampling(frame, split.reference, config)
        warn_of_dropped_points(build_load_summary(logs, frame, **split._asdict()))
    return digest


def load_prepared_data(
    config: Config, dataframe: DataFrameReference | None, digest: str, is_trial: bool
) -> PreparedData:
    """Implement `Task.load_shared_data`. Concurrent runs wait for the first, so the data is prepared once."""
    with _preparation_lock:
        return _prepare_cached_data(_make_cache_key(PreparedDataKey, config), dataframe, digest, is_trial)


def clear_data_cache() -> None:
    _load_cached_logs.cache_clear()
    _prepare_cached_data.cache_clear()


def _make_cache_key(key_type: type[LogsKey | PreparedDataKey], config: Config) -> Config:
    """Copy the settings that `key_type` names into a tuple, which replaces the Config when the data is built.

    Reading any other setting from it raises AttributeError, so runs that differ in that setting cannot share data by
    mistake.
    """
    names: tuple[str, ...] = key_type._fields
    values = {name: getattr(config, name) for name in names}
    if config.data or config.taxis:
        values["clients"] = None  # it affects the data only when it determines the size of the synthetic fleet
    return cast(Config, key_type(**values))


@lru_cache(maxsize=1)
def _load_cached_logs(key: Config, dataframe: DataFrameReference | None) -> tuple[Logs, str]:
    logs = load_source(key, dataframe)
    return logs, logs.compute_digest()


@lru_cache(maxsize=2)  # threads may acquire the lock slightly out of order
def _prepare_cached_data(
    key: Config, dataframe: DataFrameReference | None, expected_digest: str, is_trial: bool
) -> PreparedData:
    logs, digest = _load_cached_logs(_make_cache_key(LogsKey, key), dataframe)
    if digest != expected_digest:
        raise InputError(f"{logs.label} has changed since the experiment began, or differs on this Ray node")
    if not is_trial:
        return prepare_data(key, logs=logs)
    reference, _, clients = split_fleet(logs, key)
    evaluator = Evaluator(key, reference, reference)  # a trial is scored on the reference split, never on validation
    load_summary = build_load_summary(logs, evaluator.frame, reference=reference, clients=clients)
    return PreparedData(evaluator, clients, load_summary)
