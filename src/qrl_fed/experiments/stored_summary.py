"""Read experiment.json in any format, migrate it to the current one, and validate it."""

from pathlib import Path
from typing import Any

from qrl_fed.common.errors import InputError
from qrl_fed.common.records import ArmSummary, ExperimentSummary
from qrl_fed.common.validation import attribute_errors_to, check_mapping, validate_record
from qrl_fed.config.registries import TASKS
from qrl_fed.experiments.contrasts import BASELINE_AXIS, add_unpaired_tests, evaluate_contrasts, run_paired_tests
from qrl_fed.experiments.headline import RIVAL_NAMES
from qrl_fed.experiments.outputs import SUMMARY_FILE
from qrl_fed.experiments.plan import ARMS_AXIS
from qrl_fed.experiments.summary import build_setting_columns, get_rival_costs, merge_keys
from qrl_fed.storage.migrations import load_stored_config
from qrl_fed.storage.result import read_json, read_result
from qrl_fed.storage.run_directory import RESULT_FILE

EXACT_TESTS_FORMAT = 3  # earlier formats hold t-tests, and normal approximations for tied ranks


def read_summary(output_directory: Path) -> ExperimentSummary:
    """Read an experiment's summary. The file is not modified.

    Args:
        output_directory: The experiment's directory.

    Returns:
        The summary, with every key of the current format.

    Raises:
        InputError: If the file is damaged, is from a newer release, or names a task that is not registered.
    """
    file = output_directory / SUMMARY_FILE
    raw_summary = read_json(file, "experiment", {"arms", "tasks"})
    try:
        _migrate_summary(raw_summary, file)
    except InputError:
        raise
    except (LookupError, TypeError, AttributeError, ValueError) as error:  # the migration reads unvalidated JSON
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        raise InputError(f"{file} is damaged: its arms or tests are not valid ({cause})") from None
    summary = validate_record(raw_summary, ExperimentSummary, file)
    with attribute_errors_to(file):
        _check_consistency(summary)
    return summary


def _check_consistency(summary: ExperimentSummary) -> None:
    """Check what the record types cannot express: conditionally required keys, and references between records."""
    if not summary["arms"]:
        raise InputError("arms is empty")
    result_keys = sorted(ArmSummary.__optional_keys__ - {"versus", "before_personalisation"})
    if summary["mann_whitney"]:
        result_keys.append("versus")
    for index, arm in enumerate(summary["arms"]):
        if not arm["runs"]:
            raise InputError(f"arms.{index}.runs is empty")
        if arm["task"] is not None:
            check_mapping(f"arms.{index}", arm, result_keys)
    task_indices = {arm["task"] for arm in summary["arms"] if arm["task"] is not None}
    if task_indices != set(range(len(summary["tasks"]))):
        raise InputError(f"tasks has length {len(summary['tasks'])}, but the arms refer to {sorted(task_indices)}")
    arms_by_name = {arm["name"]: arm for arm in summary["arms"]}
    for index, test in enumerate(summary["tests"]):
        valid_names = RIVAL_NAMES if test["along"] == BASELINE_AXIS else arms_by_name
        if test["arm"] not in arms_by_name or test["rival"] not in valid_names:
            raise InputError(f"tests.{index} compares {test['arm']!r} with {test['rival']!r}, and one is unknown")


def _migrate_summary(raw_summary: dict[str, Any], file: Path) -> None:
    """Bring a summary to the current format, in place."""
    arms = raw_summary["arms"]
    for arm in arms:
        task_name = load_stored_config(arm["config"], file).task  # older files imply the task by their other settings
        TASKS.check_name(task_name)
        arm["config"]["task"] = task_name
    if raw_summary["format"] >= EXACT_TESTS_FORMAT:
        return
    if raw_summary["format"] == 1:
        _migrate_format_1(raw_summary, file)
    else:
        raw_summary["tests"] = evaluate_contrasts(arms, raw_summary["tests"])
    for arm in arms:
        arm.pop("versus", None)
    if raw_summary["mann_whitney"]:
        add_unpaired_tests(arms)


def _migrate_format_1(raw_summary: dict[str, Any], file: Path) -> None:
    """Add what format 1 lacks: paired tests, the grid (from the arms' names) and rival costs (from the runs' files)."""
    arms = raw_summary["arms"]
    varying_keys = merge_keys(arm["settings"] for arm in arms)
    grid_keys = [key for key in varying_keys if all(f"{key}={arm['settings'].get(key)}" in arm["name"] for arm in arms)]
    for arm in arms:
        grid_labels = {key: f"{key}={arm['settings'][key]}" for key in grid_keys}
        arm_label = arm["name"].removesuffix(", ".join(grid_labels.values())).removesuffix(", ")
        arm["place"] = {ARMS_AXIS: arm_label, **grid_labels} if arm_label else grid_labels
        setting_columns = build_setting_columns(load_stored_config(arm["config"], file), varying_keys)
        for run in arm["runs"]:
            run["columns"] = setting_columns
            if not run["error"] and (result_file := file.parent / run["folder"] / RESULT_FILE).is_file():
                _, run["threshold_cost"] = get_rival_costs(read_result(result_file))
    headline_axes = grid_keys or [ARMS_AXIS]
    raw_summary.update(
        compare=headline_axes,
        mann_whitney=True,
        trials=0,
        tuned=[],
        tests=run_paired_tests(arms, headline_axes, ["cost"]),
    )
