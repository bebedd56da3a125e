"""Save an experiment's finished runs, and load them when it is resumed."""

import json
from pathlib import Path

from qrl_fed.common.errors import InputError
from qrl_fed.common.records import Result
from qrl_fed.common.serialisation import write_atomically
from qrl_fed.config import Config, describe_object_settings, merge_resume_config
from qrl_fed.config.groups import EngineSettings
from qrl_fed.experiments.fingerprint import matches_digest
from qrl_fed.experiments.outputs import ARMS_DIRECTORY, RUN_DIRECTORY_PATTERN
from qrl_fed.experiments.plan import Arm, FinishedRun, PlannedRun
from qrl_fed.experiments.tuning import SEARCH_FILE_PATTERN, read_search
from qrl_fed.qmodel.spec import ModelSpec
from qrl_fed.storage.migrations import load_stored_config, restore_trajectory_defaults
from qrl_fed.storage.result import read_result
from qrl_fed.storage.run_directory import POLICY_FILE, RESULT_FILE
from qrl_fed.storage.stored_policy import read_policy

_RESULT_FILE_PATTERN = f"{RUN_DIRECTORY_PATTERN}/{RESULT_FILE}"
_SEARCH_PATH_PATTERN = f"{ARMS_DIRECTORY}/*/{SEARCH_FILE_PATTERN}"
_PER_RUN_KEYS = ("seed", "split_seed", *EngineSettings.model_fields)  # always taken from the plan on resume
# Both tasks' defaults changed in this format, and so did the model for an environment.
_CURRENT_DEFAULTS_FORMAT = 4


def save_run(finished_run: FinishedRun, output_directory: Path) -> FinishedRun:
    """Write a successful run's policy and result, and return the run without the policy's bytes."""
    if finished_run.result:
        run_directory = output_directory / finished_run.run.directory
        run_directory.mkdir(parents=True, exist_ok=True)
        write_atomically(run_directory / POLICY_FILE, finished_run.policy)
        # The result is written last, since its presence marks the run as finished.
        write_atomically(run_directory / RESULT_FILE, json.dumps(finished_run.result, indent=1).encode())
    return finished_run._replace(policy=b"")


def load_finished_runs(runs: list[PlannedRun], output_directory: Path) -> dict[Path, FinishedRun]:
    """Load the runs that the output directory already holds.

    Args:
        runs: All runs of the plan, which may have gained seeds or arms since the experiment began.
        output_directory: The experiment's directory.

    Returns:
        The stored runs, by `PlannedRun.directory`.

    Raises:
        InputError: If a stored run is damaged, is not in `runs`, or has other settings or data.
    """
    runs_by_directory = {run.directory: run for run in runs}
    finished_runs = {}
    for file in sorted(output_directory.glob(_RESULT_FILE_PATTERN)):
        run = runs_by_directory.get(file.parent.relative_to(output_directory))
        if not run:
            raise InputError(f"{file.parent} is not a run of this scenario: choose another --out")
        result = _read_run_result(file)
        origin = f"the run in {file.parent}"
        # The merge is called only for its check that the stored and the planned settings agree.
        merge_resume_config(load_stored_config(result["config"], file), run.config.dump_result_settings(), origin)
        if not matches_digest(result["data"].get("digest"), run.digest):
            raise InputError(f"{origin} was made with other data{describe_object_settings(run.config)}")
        finished_runs[run.directory] = FinishedRun(run, result)
    return finished_runs


def find_outdated_format(output_directory: Path) -> int | None:
    """Return the earliest format of a stored run or search, if its defaults differ from today's."""
    formats = [_read_run_result(file)["format"] for file in output_directory.glob(_RESULT_FILE_PATTERN)]
    formats += [read_search(file)["format"] for file in output_directory.glob(_SEARCH_PATH_PATTERN)]
    return min((stored_format for stored_format in formats if stored_format < _CURRENT_DEFAULTS_FORMAT), default=None)


def continue_outdated_arm(
    arm: Arm, resumed_configs: list[Config] | None, arm_directory: Path, stored_format: int
) -> tuple[list[Config], ModelSpec | None]:
    """Plan an arm's missing runs with the defaults of the release that began the experiment.

    Args:
        arm: The arm, as the scenario describes it now.
        resumed_configs: The result of `load_resumed_configs`.
        arm_directory: The directory of the arm's runs and searches.
        stored_format: The result of `find_outdated_format`.

    Returns:
        One config for each seed, and a finished run's model if those settings no longer build it.

    Raises:
        InputError: If the arm has stored too little to continue as it began.
    """
    if arm.configs[0].env:
        policy_file = min(arm_directory.glob(f"*/{POLICY_FILE}"), default=None)
        if resumed_configs and policy_file:
            return resumed_configs, read_policy(policy_file).spec
    elif resumed_configs:
        return resumed_configs, None
    elif stored_format > 1:  # format 1 had another learner
        return [restore_trajectory_defaults(config, arm.overrides, stored_format) for config in arm.configs], None
    raise InputError(
        "this experiment was begun with the defaults of an earlier release, so an arm with no finished run cannot "
        "be compared with the others: finish it with that release, or run every arm again with another --out"
    )


def load_resumed_configs(arm: Arm, arm_directory: Path, trial_count: int) -> list[Config] | None:
    """Build an arm's configs from its stored search or run, so that a changed default does not affect it.

    Args:
        arm: The arm, as the scenario describes it now.
        arm_directory: The directory of the arm's runs and searches.
        trial_count: The scenario's `tune`.

    Returns:
        One config for each seed, or None if the arm has stored nothing.

    Raises:
        InputError: If the scenario contradicts the stored settings or the stored number of trials.
    """
    if file := min(arm_directory.glob(SEARCH_FILE_PATTERN), default=None):
        search = read_search(file)
        stored_settings = search["config"]
        stored_trial_count = search["budget"]
    elif file := min(arm_directory.glob(f"*/{RESULT_FILE}"), default=None):
        stored_settings = _read_run_result(file)["config"]
        stored_trial_count = 0
    else:
        return None
    stored_config = load_stored_config(stored_settings, file)
    if stored_trial_count != trial_count:
        stored_option = f"with --tune {stored_trial_count}" if stored_trial_count else "without --tune"
        raise InputError(
            f"{arm_directory} was begun {stored_option}: resume it {stored_option}, or choose another --out"
        )
    overrides = {key: value for key, value in arm.overrides.items() if key != "seed"} | {"data": arm.configs[0].data}
    resumed_config = merge_resume_config(stored_config, overrides, f"the run in {file.parent}")
    return [
        resumed_config.model_copy(update={key: getattr(planned_config, key) for key in _PER_RUN_KEYS})
        for planned_config in arm.configs
    ]


def _read_run_result(file: Path) -> Result:
    try:
        return read_result(file)
    except InputError:
        raise InputError(f"{file} is damaged: remove it, and that run will be repeated") from None
