"""The commands that read a finished run: `qrl-fed segment`, `report` and `inspect`."""

import shutil
from pathlib import Path
from typing import Annotated

import typer

from qrl_fed.cli import options
from qrl_fed.common.errors import InputError

app = typer.Typer()

RunArgument = Annotated[Path, typer.Argument(metavar="RUN_DIR", help="The directory of a finished run.")]
OverwriteFileOption = Annotated[bool, typer.Option("--overwrite", help="Replace an existing output file.")]


@app.command("segment")
@options.add_flags(*options.READING_FLAGS)
def handle_segment(
    run_directory: RunArgument,
    logs_path: options.LogsArgument,
    segments_file: Annotated[
        Path | None,
        typer.Option("--out", metavar="FILE", help="Write the segments to a .csv, .geojson or .parquet file."),
    ] = None,
    clusters_file: Annotated[
        Path | None,
        typer.Option("--clusters", metavar="FILE", help="Write each cluster's line and statistics: .geojson or .csv."),
    ] = None,
    optimal: Annotated[
        bool, typer.Option("--optimal", help="Use the offline optimum's cuts instead of the policy's.")
    ] = False,
    overwrite: OverwriteFileOption = False,
    **flags: str | None,
) -> None:
    """Cut GPS logs into segments with a trained policy, and assign each segment to a cluster."""
    from qrl_fed.api import load_policy
    from qrl_fed.config.registries import TASKS
    from qrl_fed.tasks.trajectory.inference.policy import TrajectoryPolicy
    from qrl_fed.tasks.trajectory.inference.segment_files import check_outputs, describe_segmentation, write_segments

    output_names = [str(file) for file in (segments_file, clusters_file) if file]
    if not output_names:
        raise InputError("no output file: pass --out FILE for the segments, --clusters FILE for the clusters, or both")
    check_outputs(segments_file, clusters_file, overwrite, logs_path)
    policy = load_policy(run_directory)
    if not isinstance(policy, TrajectoryPolicy):
        task_description = policy.config.env or TASKS[policy.config.task].description
        raise InputError(f"this policy was trained on {task_description}, so it cannot cut GPS logs")
    segments = policy.segment(logs_path, optimal, **options.collect_settings(flags))
    write_segments(segments, segments_file, clusters=clusters_file, overwrite=overwrite)
    for line in describe_segmentation(segments, policy.frame.radius_km):
        typer.echo(line)
    typer.echo(f"Wrote {' and '.join(output_names)}")


@app.command("report")
def handle_report(
    run_directories: Annotated[
        list[Path], typer.Argument(metavar="RUN_DIR...", help="Run directories, or one experiment's directory.")
    ],
    output_file: Annotated[Path, typer.Option("--out", metavar="FILE", help="The HTML file to write.")],
    no_map: Annotated[bool, typer.Option("--no-map", help="Omit the maps, which show positions.")] = False,
    show_trajectories: options.ShowTrajectoriesOption = False,
    overwrite: OverwriteFileOption = False,
) -> None:
    """Regenerate one run's report, or compare several runs in one report."""
    from qrl_fed.report.html import render_page
    from qrl_fed.storage.run_directory import REPORT_FILE, has_file_signature
    from qrl_fed.tasks.trajectory.inference.segment_files import open_new_file

    if output_file.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"a report is HTML, so --out must end in .html, and {output_file} does not")
    if output_file.is_file() and not has_file_signature(output_file, REPORT_FILE):
        raise InputError(f"{output_file} is not a report of qrl-fed, so it is never replaced: choose another --out")
    html = render_page(run_directories, with_map=not no_map, show_trajectories=show_trajectories)
    with open_new_file(output_file, overwrite) as temporary_file:
        temporary_file.write_text(html, "utf-8")
    typer.echo(f"Wrote {output_file}")


@app.command("inspect")
@options.add_flags("version", "env", "layers", "circuit", "model")
def handle_inspect(
    run_directory: Annotated[
        Path | None, typer.Argument(metavar="[RUN_DIR]", help="A finished run, whose trained model to inspect.")
    ] = None,
    head: options.HeadOption = False,
    assignments: options.SetOption = None,
    as_qasm: Annotated[bool, typer.Option("--qasm", help="Print the circuit as OpenQASM 3 instead.")] = False,
    **flags: str | None,
) -> None:
    """Draw a circuit, and list which of its parameters and features can affect its outputs."""
    from qrl_fed.config import build_config
    from qrl_fed.config.registries import TASKS
    from qrl_fed.qmodel.model import build_model
    from qrl_fed.report.circuit import describe_model, to_qasm
    from qrl_fed.report.formatting import format_model_name
    from qrl_fed.rl.trainer import count_critic_parameters
    from qrl_fed.storage.policy import read_validated_policy

    settings = options.collect_settings({**flags, "head": head}, assignments)
    if run_directory and settings:
        raise InputError(
            f"a run's model is fixed: give either the directory {run_directory} or settings such as {min(settings)}"
        )
    if run_directory:
        config, spec, _, parameters = read_validated_policy(run_directory)
    else:
        config = build_config(**settings)
        spec = TASKS[config.task].build_spec(config)
        parameters = None
    model = build_model(spec, config)
    if as_qasm:
        typer.echo(to_qasm(model, parameters))
        return
    model_name = format_model_name(config.model_dump())
    terminal_width = shutil.get_terminal_size().columns
    critic_parameter_count = count_critic_parameters(config, len(spec.features), len(spec.actions))
    typer.echo("\n".join(describe_model(model_name, model, parameters, terminal_width, critic_parameter_count)))
