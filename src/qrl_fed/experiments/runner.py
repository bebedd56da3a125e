"""Run every arm of a plan on every seed: validate, resume, tune, then execute the missing runs."""

import re
from collections.abc import Callable, Generator
from contextlib import closing, contextmanager, nullcontext
from itertools import groupby
from pathlib import Path
from typing import get_args

from qrl_fed.common.errors import InputError
from qrl_fed.common.records import RETURN_METRICS, ClientMetric
from qrl_fed.config import Config
from qrl_fed.config.registries import TASKS
from qrl_fed.experiments.execution import RunRoundCallback, execute_runs
from qrl_fed.experiments.fingerprint import compute_noise_digest, compute_object_digest
from qrl_fed.experiments.outputs import ARMS_DIRECTORY, check_output_directory
from qrl_fed.experiments.plan import Arm, FinishedRun, Plan, PlannedRun, add_arm_name
from qrl_fed.experiments.stored_runs import (
    continue_outdated_arm,
    find_outdated_format,
    load_finished_runs,
    load_resumed_configs,
    save_run,
)
from qrl_fed.experiments.tuning import Search, get_search_file, get_searched_keys
from qrl_fed.protocol.task import DataFrameReference
from qrl_fed.runtime.edge.clock_settings import has_clock
from qrl_fed.runtime.ray_engine import connect_cluster
from qrl_fed.runtime.server_setup import ignore_event
from qrl_fed.runtime.simulation import build_checked_model

RunCallback = Callable[[FinishedRun], None]

_MAX_SLUG_LENGTH = 60  # characters of an arm's name in its directory name, to stay within path length limits


def run_experiment(
    plan: Plan,
    output_directory: Path,
    resume: bool = False,
    on_run: RunCallback = ignore_event,
    on_round: RunRoundCallback = lambda *_: None,
) -> list[FinishedRun]:
    """Execute the runs of a plan that `output_directory` does not hold yet, and save each one as it ends.

    Nothing is written until the settings, the data and `output_directory` have been validated. Both callbacks are
    called in the caller's thread, for tuning trials too.

    Args:
        plan: The result of `build_plan`.
        output_directory: The experiment's directory.
        resume: Whether `output_directory` may already hold this experiment.
        on_run: Called with each stored run, and then with each new run as it ends.
        on_round: Called with each round of each new run.

    Returns:
        Every run, including failed ones, ordered by arm and then by seed.

    Raises:
        InputError: If an arm's settings or data are invalid, or the stored runs do not match the plan.
    """
    check_output_directory(output_directory, resume)
    engine_config = plan.arms[0].configs[0]  # the engine settings are the same in all arms
    try:
        _check_metrics(plan)
        runs = _plan_runs(plan, output_directory)
        searches = _open_searches(plan, runs, output_directory)
        finished_runs = load_finished_runs(_apply_tuned_settings(runs, searches), output_directory)
        for finished_run in finished_runs.values():
            on_run(finished_run)
        with connect_cluster(engine_config) if engine_config.engine == "ray" else nullcontext():
            (output_directory / ARMS_DIRECTORY).mkdir(parents=True, exist_ok=True)
            _run_searches(list(searches.values()), on_run, on_round)
            pending_runs = [run for run in _apply_tuned_settings(runs, searches) if run.directory not in finished_runs]
            pending_runs.sort(key=lambda run: _get_data_key(run.config))
            with closing(execute_runs(pending_runs, on_round)) as outcomes:
                for finished_run in outcomes:
                    finished_runs[finished_run.run.directory] = save_run(finished_run, output_directory)
                    on_run(finished_run)
    finally:
        for task_name in {arm.configs[0].task for arm in plan.arms}:
            TASKS[task_name].clear_data_cache()
    return [finished_runs[run.directory] for run in runs]


def _check_metrics(plan: Plan) -> None:
    """Raise InputError if the scenario lists a metric that no arm produces."""
    configs = [arm.configs[0] for arm in plan.arms]
    has_returns = any(TASKS[config.task].metric == "return" for config in configs)
    has_edge_metrics = any(map(has_clock, configs))
    for metric in plan.design.metrics:
        if metric in get_args(ClientMetric):
            if not any(_has_client_metric(config, metric) for config in configs):
                raise InputError(
                    f"metrics: {metric} needs score_clients = true or personalise_episodes, "
                    f"and a task that is scored by its {metric.rpartition('_')[2]}"
                )
        elif metric in RETURN_METRICS:
            if not has_returns:
                raise InputError(f"metrics: {metric} needs env, or another task that is scored by its return")
        elif metric != "cost" and not has_edge_metrics:
            raise InputError(f"metrics: {metric} needs a simulated fleet, so set devices or links")


def _has_client_metric(config: Config, metric: str) -> bool:
    return bool(config.score_clients or config.personalise_episodes) and metric.endswith(TASKS[config.task].metric)


def _plan_runs(plan: Plan, output_directory: Path) -> list[PlannedRun]:
    """Build every run. All arms' models are checked first, since loading and checking the data is slower."""
    outdated_format = find_outdated_format(output_directory)
    runs_by_arm = []
    for arm_index, arm in enumerate(plan.arms):
        with _add_arm_name_to_errors(arm):
            runs_by_arm.append(_plan_arm_runs(plan, arm_index, output_directory, outdated_format))

    runs = []
    digest_cache: dict[tuple[object, ...], str] = {}
    for arm, arm_runs in zip(plan.arms, runs_by_arm, strict=True):
        with _add_arm_name_to_errors(arm):
            data_digest = _check_data(arm_runs[0].config, plan.dataframe, digest_cache)
        runs += [run._replace(digest=data_digest + run.digest) for run in arm_runs]
    return runs


def _plan_arm_runs(plan: Plan, arm_index: int, output_directory: Path, outdated_format: int | None) -> list[PlannedRun]:
    """Check an arm's model, and build its run for each seed. Their digests do not yet cover the data."""
    arm = plan.arms[arm_index]
    arm_directory = _get_arm_directory(arm_index, arm.name)
    resumed_configs = load_resumed_configs(arm, output_directory / arm_directory, plan.design.tune)
    configs = resumed_configs or arm.configs
    stored_spec = None
    if outdated_format:
        configs, stored_spec = continue_outdated_arm(
            arm, resumed_configs, output_directory / arm_directory, outdated_format
        )
    model = build_checked_model(configs[0], stored_spec=stored_spec)
    digest = compute_noise_digest(configs[0], model.spec) + compute_object_digest(configs[0])
    return [
        PlannedRun(arm_index, config, arm_directory / f"seed-{config.seed}", digest, plan.dataframe, stored_spec)
        for config in configs
    ]


@contextmanager
def _add_arm_name_to_errors(arm: Arm) -> Generator[None]:
    try:
        yield
    except InputError as error:
        raise add_arm_name(arm.name, error) from None


def _get_arm_directory(arm_index: int, arm_name: str) -> Path:
    """Return the arm's directory, relative to the output directory."""
    slug = "-".join(re.findall(r"[a-z0-9]+", arm_name.lower()))[:_MAX_SLUG_LENGTH]
    return Path(ARMS_DIRECTORY, f"{arm_index + 1}-{slug}")


def _check_data(
    config: Config, dataframe: DataFrameReference | None, digest_cache: dict[tuple[object, ...], str]
) -> str:
    """Check an arm's data and return its digest. Arms that share their data and its partition are checked once."""
    task = TASKS[config.task]
    if not task.get_data_key(config):  # the task does not share data between runs
        return task.check_data(config, dataframe)
    cache_key = (_get_data_key(config), config.clients, config.partition, config.mode)
    if cache_key not in digest_cache:
        digest_cache[cache_key] = task.check_data(config, dataframe)
    return digest_cache[cache_key]


def _get_data_key(config: Config) -> tuple[str, ...]:
    """Return a sort key that makes runs with the same data adjacent, so that the task can cache one data set."""
    return config.task, *TASKS[config.task].get_data_key(config)


def _open_searches(plan: Plan, runs: list[PlannedRun], output_directory: Path) -> dict[Path, Search]:
    """Create or load one search for each arm and split, by its relative file path. Without `tune` there are none."""
    if not plan.design.tune:
        return {}
    runs_by_search_file = {get_search_file(run): run for run in runs}
    searches = {}
    for file, run in runs_by_search_file.items():
        searched_keys = get_searched_keys(run.config, plan.design.grid)
        if not searched_keys:
            raise InputError("--tune has nothing to search, since the grid sets every setting that it would change")
        searches[file] = Search(run, searched_keys, plan.design.tune, output_directory / file)
    return searches


def _apply_tuned_settings(runs: list[PlannedRun], searches: dict[Path, Search]) -> list[PlannedRun]:
    if not searches:
        return runs
    return [searches[get_search_file(run)].apply_best_settings(run) for run in runs]


def _run_searches(searches: list[Search], on_run: RunCallback, on_round: RunRoundCallback) -> None:
    """Finish all searches.

    A trial depends on the earlier trials of its search, so the parallelism is across searches: those that share
    data advance together, by one trial each.
    """

    def get_search_data_key(search: Search) -> tuple[str, ...]:
        return _get_data_key(search.run.config)

    for _, group in groupby(sorted(searches, key=get_search_data_key), key=get_search_data_key):
        searches_by_directory = {search.run.directory: search for search in group}
        while trials := [search.suggest_trial() for search in searches_by_directory.values() if not search.is_finished]:
            with closing(execute_runs(trials, on_round)) as outcomes:
                for finished_trial in outcomes:
                    searches_by_directory[finished_trial.run.directory].record_trial(finished_trial)
                    on_run(finished_trial)
