"""The `qrl-fed score` command."""

from typing import Annotated

import typer

from qrl_fed.cli import options
from qrl_fed.cli.segment import RunArgument


def handle_score(
    run_directory: RunArgument,
    backend: Annotated[str | None, typer.Option(metavar="fast|aer", help="The simulator to evaluate on.")] = None,
    noise: Annotated[
        str | None, typer.Option(metavar="NAME", help="Noise model: eagle, heron, fake_torino…, or none.")
    ] = None,
    shots: Annotated[str | None, typer.Option(metavar="N", help="Shots for each decision; 0 is exact.")] = None,
    data: Annotated[
        str | None, typer.Option(metavar="PATH", help="Other GPS logs, or the new path of the run's logs.")
    ] = None,
    env: Annotated[
        str | None, typer.Option(metavar="ID", help="Another Gymnasium environment with the same spaces.")
    ] = None,
    assignments: options.SetOption = None,
) -> None:
    """Evaluate a run's policy and the baselines again. Settings default to those of the run."""
    from qrl_fed.config.registries import TASKS
    from qrl_fed.report.console import make_plain_console, print_scores
    from qrl_fed.report.scores import build_score_table
    from qrl_fed.tasks.scoring import score_run

    flags = {"backend": backend, "noise": noise, "eval_shots": shots, "data": data, "env": env}
    settings = options.collect_settings(flags, assignments)
    report = score_run(run_directory, settings, make_plain_console(stderr=True).print)
    print_scores(report.heading, build_score_table(report.policies, report.baselines, TASKS[report.task]))
