"""The public API, which `qrl_fed` exports."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, Unpack

from qrl_fed.common.errors import InputError
from qrl_fed.common.records import Result, RoundRecord, Row, Score
from qrl_fed.common.text import expand_user_path
from qrl_fed.config import Config, mark_user_settings, merge_scenario
from qrl_fed.config.keywords import Settings
from qrl_fed.config.registries import TASKS
from qrl_fed.data.load_summary import warn_of_dropped_points
from qrl_fed.data.logs import is_dataframe
from qrl_fed.protocol.task import DataFrameReference
from qrl_fed.report import console
from qrl_fed.report.html import write_report
from qrl_fed.server.aggregate import circular_mean
from qrl_fed.storage.initial_policy import build_run_config
from qrl_fed.storage.policy import Policy, read_validated_policy
from qrl_fed.storage.run_directory import lock_directory, open_run
from qrl_fed.tasks.trajectory.inference.segment_files import write_segments

if TYPE_CHECKING:
    from qrl_fed.experiments.plan import Plan
    from qrl_fed.experiments.results import Experiment

__all__ = ["circular_mean", "experiment", "load_policy", "score", "simulate", "write_segments"]


def load_policy(run: str | Path) -> Policy:
    """Load a trained policy.

    Args:
        run: The output directory of a finished run, or a policy.msgpack file.

    Returns:
        The policy, of its task's class: a trajectory policy also has `segment` and `stream`.

    Raises:
        InputError: If `run` is not a path, or holds no valid policy.
    """
    if not isinstance(run, str | PathLike):
        raise InputError(f"load_policy takes a path, not a {type(run).__name__}: pass the `out` of `simulate`")
    stored = read_validated_policy(expand_user_path(run))
    return TASKS[stored.config.task].load_policy(stored)


def score(run: str | Path, **settings: Any) -> Score:
    """Evaluate a run's policy again, on validation taxis or in an environment, as `qrl-fed score` does.

    Args:
        run: The output directory of a finished run.
        **settings: Evaluation settings that override the run's, such as `data`, `env`, `backend`, `noise`, `shots`
            or `max_jobs`. `backend` and `noise` may also be Qiskit objects, and `env` a function.

    Returns:
        The policy's metrics. docs/task.md and docs/environments.md describe them.

    Raises:
        InputError: If the run or its data cannot be read, a setting is invalid or was fixed by training, a job
            keeps failing, or the scoring would exceed `max_jobs`.
    """
    from qrl_fed.tasks.scoring import score_run

    log = console.make_plain_console(stderr=True).print
    report = score_run(expand_user_path(run), mark_user_settings(settings), log)
    return next(iter(report.policies.values()))  # the new score precedes the stored one


def simulate(
    scenario: str | Path | None = None,
    out: str | Path | None = None,
    *,
    resume: bool = False,
    overwrite: bool = False,
    on_round: Callable[[RoundRecord], None] | None = None,
    progress: bool = True,
    **settings: Unpack[Settings],
) -> Result:
    """Simulate a federation on this machine.

    Args:
        scenario: A TOML file of settings.
        out: The output directory. Without it, no file is written.
        resume: Whether to continue the interrupted run in `out`, with its stored settings.
        overwrite: Whether to replace an earlier run's files in `out`.
        on_round: Called with each round's record.
        progress: Whether to show progress on stderr.
        **settings: Settings from docs/settings.md, which override the scenario's. `data` may also be a pandas
            DataFrame.

    Returns:
        The contents of result.json. docs/formats.md describes them.

    Raises:
        InputError: If a setting or the data is invalid, `out` cannot be used, or no client returns a usable update.
    """
    from qrl_fed.runtime import simulation  # imported here so that `load_policy` does not load Flower

    if resume and not out:
        raise InputError("resume needs `out`, the output directory of the run to continue")
    overrides = merge_scenario(scenario, mark_user_settings(settings))
    dataframe = None
    if is_dataframe(overrides.get("data")):
        dataframe = DataFrameReference(overrides["data"])
        overrides["data"] = "DataFrame"  # result.json records this instead of a path
    run_context = open_run(expand_user_path(out), resume=resume, overwrite=overwrite) if out else nullcontext()
    with run_context as run_directory:
        config = build_run_config(overrides, run_directory)
        with console.show_progress(config) if progress else nullcontext() as display:

            def on_round_end(record: RoundRecord) -> None:
                if display:
                    display.on_round_end(record)
                if on_round:
                    on_round(record)

            log = display.print_message if display else simulation.ignore_event
            output = simulation.run_simulation(
                config, run_directory, on_round_end, None, log, warn_of_dropped_points, dataframe
            )
        if run_directory:
            write_report(run_directory.path)
    return output.result


def experiment(
    scenario: str | Path | Mapping[str, Any],
    out: str | Path | None = None,
    *,
    resume: bool = False,
    on_round: Callable[[Row], None] | None = None,
    progress: bool = True,
    **settings: Any,
) -> Experiment:
    """Run each arm of a scenario on each seed, and test the differences. docs/experiments.md has the details.

    Args:
        scenario: A TOML file, or a dict with the same keys.
        out: The output directory. Without it, the runs use a temporary directory.
        resume: Whether to keep the finished runs in `out`, and run only the others.
        on_round: Called in this thread with each new row of `Experiment.rounds`.
        progress: Whether to show progress on stderr.
        **settings: Values, such as `tune`, that override the scenario's top-level keys.

    Returns:
        The experiment's summary and tables.

    Raises:
        InputError: If the scenario or the data is invalid, or `out` cannot be used.
    """
    from qrl_fed.experiments.plan import build_plan

    if resume and not out:
        raise InputError("resume needs `out`, the output directory of the experiment to continue")
    output_directory = expand_user_path(out) if out else None
    plan = build_plan(scenario, **mark_user_settings(settings))
    return execute_plan(plan, output_directory, resume, on_round, progress)


def execute_plan(
    plan: Plan,
    output_directory: Path | None,
    resume: bool,
    on_round: Callable[[Row], None] | None = None,
    progress: bool = True,
) -> Experiment:
    """Lock the output directory, run `plan` and write its exports. `experiment` documents the arguments."""
    from qrl_fed.experiments.plan import PlannedRun
    from qrl_fed.experiments.results import run_and_summarise
    from qrl_fed.experiments.rows import build_round_row
    from qrl_fed.experiments.summary import build_setting_columns, get_varying_keys
    from qrl_fed.report.experiment_console import show_experiment_progress
    from qrl_fed.report.exports import write_exports

    varying_keys = get_varying_keys(plan)
    with ExitStack() as stack:
        directory = output_directory or Path(stack.enter_context(TemporaryDirectory()))
        stack.enter_context(lock_directory(directory))
        display = stack.enter_context(show_experiment_progress(plan)) if progress else None

        def on_round_end(run: PlannedRun, record: RoundRecord) -> None:
            if display:
                display.on_round_end(run, record)
            if on_round and run.trial is None:
                columns = build_setting_columns(run.config, varying_keys)
                on_round(build_round_row(plan.arms[run.arm_index].name, run.config.seed, columns, record))

        on_run_end = display.on_run_end if display else lambda _: None
        finished_experiment = run_and_summarise(plan, directory, resume, on_run_end, on_round_end)
        if output_directory:
            write_exports(finished_experiment.summary, output_directory)
    return finished_experiment


def _build_simulate_signature() -> inspect.Signature:
    """Return `simulate`'s signature with a keyword-only parameter for each setting, instead of `**settings`."""
    declared_parameters = inspect.signature(simulate).parameters.values()
    parameters = [parameter for parameter in declared_parameters if parameter.kind != parameter.VAR_KEYWORD]
    parameters += [inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, default=...) for key in Config.model_fields]
    return inspect.Signature(parameters)


# Jupyter completes keywords from the run-time signature, whereas editors read `Settings`.
vars(simulate)["__signature__"] = _build_simulate_signature()
