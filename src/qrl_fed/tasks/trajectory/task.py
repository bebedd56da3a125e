"""The trajectory task's entry in the task registry."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import numpy as np

from qrl_fed.common.errors import InputError
from qrl_fed.common.records import Result
from qrl_fed.common.workers import MapFunction
from qrl_fed.config import Config, build_read_settings, groups
from qrl_fed.config.fields import Constraint
from qrl_fed.config.registries import OBJECTIVES
from qrl_fed.data.load import load_logs
from qrl_fed.data.load_summary import build_load_summary, format_load_summary
from qrl_fed.data.split import split_logs, split_server_logs
from qrl_fed.presets import MODELS, VERSIONS
from qrl_fed.protocol.scoring import ScoringOutcome, ScoringRequest
from qrl_fed.protocol.task import ClientData, DataFrameReference, Logger, SimulatedTask, Task
from qrl_fed.qmodel.model import Model
from qrl_fed.qmodel.spec import ModelSpec
from qrl_fed.storage.stored_policy import StoredPolicy
from qrl_fed.tasks.trajectory import data_cache
from qrl_fed.tasks.trajectory.client_data import DeviceLogs, LazySimulatedClients, SimulatedClients, partition_clients
from qrl_fed.tasks.trajectory.env.features import LOOKAHEAD_FEATURE
from qrl_fed.tasks.trajectory.env.spec_validation import validate_trajectory_spec
from qrl_fed.tasks.trajectory.evaluation.baselines import BLIND_BASELINES
from qrl_fed.tasks.trajectory.evaluation.evaluator import Evaluator
from qrl_fed.tasks.trajectory.inference.policy import TrajectoryPolicy
from qrl_fed.tasks.trajectory.preparation import PreparedData, load_source, prepare_data, select_unused
from qrl_fed.tasks.trajectory.presenter import TrajectoryPresenter
from qrl_fed.tasks.trajectory.rescore import SCORING_KEYS, score_trajectory_policy
from qrl_fed.tasks.trajectory.server import TrajectoryServerTask, build_trajectory_spec

_SETTING_GROUPS = (groups.DataSettings, groups.SplitSettings, groups.PartitionSettings, groups.ObjectiveSettings)
_GROUP_KEYS = {key for group in _SETTING_GROUPS for key in group.model_fields} - {"clients", "split_seed"}
_OTHER_KEYS = ("features", "skip", "drop", "shadow", "explore_cut", "availability", "show_trajectories")


class TrajectoryTask(Task[PreparedData]):
    """Cut GPS trajectories into segments that cluster well."""

    description = "GPS logs"
    device_option = "--data"
    setting_keys = ("objective", *sorted(_GROUP_KEYS - {"objective"}), *_OTHER_KEYS)
    scoring_keys = SCORING_KEYS
    has_validation_split = True
    blind_baselines = BLIND_BASELINES
    tuned_baseline = "threshold"
    presenter = TrajectoryPresenter()

    def get_defaults(self, config: Config, given_keys: Collection[str]) -> dict[str, object]:
        return VERSIONS[config.version].defaults | MODELS[config.model].defaults | OBJECTIVES[config.objective].defaults

    def iter_constraints(self, config: Config) -> Iterator[Constraint]:
        return OBJECTIVES[config.objective].iter_constraints(config)

    def build_spec(self, config: Config) -> ModelSpec:
        spec = build_trajectory_spec(config)
        if config.lookahead is None and LOOKAHEAD_FEATURE in spec.features:
            raise InputError(f"the feature {LOOKAHEAD_FEATURE} needs lookahead: set it, or select other features")
        return spec

    def load_data(
        self, config: Config, map_function: MapFunction, dataframe: DataFrameReference | None
    ) -> PreparedData:
        return prepare_data(config, map_function, load_source(config, dataframe))

    def open_simulation(self, config: Config, model: Model, data: PreparedData) -> SimulatedTask:
        clients = partition_clients(config, data.logs, data.evaluator.frame)
        client_count = len(clients.taxi_indices)
        episode_budget = config.compute_episode_budget(client_count)
        task = TrajectoryServerTask(config, model, data.evaluator, data.load_summary, data.logs, episode_budget)
        return SimulatedTask(
            task,
            client_count,
            clients,
            load_summary=data.load_summary if config.data else None,
            online_intervals=_find_online_intervals(clients) if config.availability == "log" else None,
        )

    def open_server(self, config: Config, model: Model, log: Logger) -> TrajectoryServerTask:
        log("reading logs and fitting centres" if config.data else "no --data: fitting centres on the synthetic fleet")
        logs = load_logs(config)
        if config.data:
            reference, validation = split_server_logs(logs, config)
        else:  # the server takes only its own part of the synthetic fleet, since `qrl-fed split` gives devices the rest
            reference, validation, _ = split_logs(logs, config)
            logs = logs.select_taxis(map(logs.ids.index, reference.ids + validation.ids))
        evaluator = Evaluator(config, reference, validation, unused_logs=select_unused(logs, reference, validation))
        load_summary = build_load_summary(logs, evaluator.frame, reference=reference, validation=validation)
        if config.data:
            log(format_load_summary(load_summary))
        return TrajectoryServerTask(config, model, evaluator, load_summary)

    def open_device(self, settings: Mapping[str, object], log: Logger) -> ClientData:
        read_settings = dict(settings)
        if not (path := read_settings.pop("data", None)):
            raise InputError("a client of the task for GPS logs needs --data")
        return DeviceLogs(Path(str(path)), build_read_settings(**read_settings), log)

    def open_simulated_clients(self, config: Config) -> ClientData:
        return LazySimulatedClients(config)

    def load_policy(self, stored: StoredPolicy) -> TrajectoryPolicy:
        OBJECTIVES.check_name(stored.config.objective)
        policy = TrajectoryPolicy(stored)
        validate_trajectory_spec(stored.spec)
        return policy

    def score_policy(self, request: ScoringRequest) -> ScoringOutcome:
        return score_trajectory_policy(request)

    def check_data(self, config: Config, dataframe: DataFrameReference | None) -> str:
        return data_cache.check_data(config, dataframe)

    def get_data_key(self, config: Config) -> tuple[str, ...]:
        return data_cache.get_data_key(config)

    def load_shared_data(
        self, config: Config, dataframe: DataFrameReference | None, digest: str, is_trial: bool
    ) -> PreparedData:
        return data_cache.load_prepared_data(config, dataframe, digest, is_trial)

    def identify_scoring_data(self, result: Result) -> str:
        """Use the OD without cuts. Unlike the digest of the logs, it is the same in every stored format."""
        return f"{result['baselines']['never']['od']:.6g}"

    def clear_data_cache(self) -> None:
        data_cache.clear_data_cache()


def _find_online_intervals(clients: SimulatedClients) -> list[np.ndarray]:
    """For each client, the intervals [count, 2] in seconds during which any of its taxis logged."""
    return [
        np.concatenate([clients.logs.find_online_intervals(taxi) for taxi in taxis]) for taxis in clients.taxi_indices
    ]
