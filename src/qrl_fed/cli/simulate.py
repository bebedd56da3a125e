"""The `qrl-fed simulate` and `qrl-fed settings` commands."""

from qrl_fed.cli import options
from qrl_fed.cli.signals import print_resume_hint_on_signal


@options.add_flags(*options.TRAINING_FLAGS)
def handle_simulate(
    scenario: options.ScenarioArgument = None,
    head: options.HeadOption = False,
    secure: options.SecureOption = False,
    show_trajectories: options.ShowTrajectoriesOption = False,
    assignments: options.SetOption = None,
    output_directory: options.OutOption = None,
    resume: options.ResumeOption = False,
    overwrite: options.OverwriteOption = False,
    **flags: str | None,
) -> None:
    """Train a federation of simulated clients, and evaluate it against the baselines."""
    from qrl_fed.config import merge_scenario
    from qrl_fed.storage.initial_policy import build_run_config
    from qrl_fed.storage.run_directory import open_run

    declared_flags = {"head": head, "secure": secure, "show_trajectories": show_trajectories}
    overrides = merge_scenario(scenario, options.collect_settings({**flags, **declared_flags}, assignments))
    output_directory = options.resolve_output_directory(output_directory, resume)
    with (
        print_resume_hint_on_signal(output_directory),
        open_run(output_directory, resume=resume, overwrite=overwrite) as run_directory,
    ):
        config = build_run_config(overrides, run_directory)
        # These imports are slow, so invalid settings are rejected before them.
        from qrl_fed.report.console import print_result, show_progress
        from qrl_fed.report.html import write_report
        from qrl_fed.runtime.simulation import run_simulation

        with show_progress(config) as display:
            run_output = run_simulation(
                config,
                run_directory,
                display.on_round_end,
                log=display.print_message,
                on_load_summary=display.print_load_summary,
            )
        write_report(output_directory)
    print_result(run_output.result, output_directory)


def handle_settings() -> None:
    """List every setting, with its default and its limits."""
    from qrl_fed.report.settings import format_settings_table

    print(format_settings_table())
