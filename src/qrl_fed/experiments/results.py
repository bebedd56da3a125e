"""Run a plan, and write the experiment's summary and CSV tables."""

import io
import json
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from qrl_fed.common.csv_writer import write_csv_rows
from qrl_fed.common.records import ExperimentSummary, Row
from qrl_fed.common.serialisation import write_atomically
from qrl_fed.experiments import outputs
from qrl_fed.experiments.execution import RunRoundCallback
from qrl_fed.experiments.headline import build_headline
from qrl_fed.experiments.plan import Plan
from qrl_fed.experiments.rows import (
    build_arm_rows,
    build_client_rows,
    build_round_rows,
    build_run_rows,
    build_test_rows,
)
from qrl_fed.experiments.runner import RunCallback, run_experiment
from qrl_fed.experiments.summary import summarise_experiment


@dataclass(frozen=True, repr=False)
class Experiment:
    """The results of an experiment. Each table is a list of dicts, which `pandas.DataFrame` accepts.

    Attributes:
        runs: One row for each run, as in runs.csv.
        rounds: One row for each round of each run, as in rounds.csv.
        tests: One row for each paired test, as in tests.csv.
        arms: One row for each arm and each baseline, as in summary.csv.
        clients: One row for each client in each round that scored the clients, as in clients.csv.
        summary: The contents of experiment.json.
    """

    runs: list[Row]
    rounds: list[Row]
    tests: list[Row]
    arms: list[Row]
    clients: list[Row]
    summary: ExperimentSummary

    @property
    def headline(self) -> str:
        """The findings that the corrected tests support, with one sentence on each line."""
        return "\n".join(build_headline(self.summary))

    def __repr__(self) -> str:
        sizes = ", ".join(f".{name} ({len(getattr(self, name)):,})" for name in ("runs", "rounds", "tests", "arms"))
        return f"{self.headline}\nRows are in {sizes}."


def run_and_summarise(
    plan: Plan, output_directory: Path, resume: bool, on_run: RunCallback, on_round: RunRoundCallback
) -> Experiment:
    """Call `run_experiment`, then write experiment.json and the CSV tables. The caller must lock the directory."""
    start_time = time.perf_counter()
    finished_runs = run_experiment(plan, output_directory, resume, on_run, on_round)
    summary = summarise_experiment(plan, finished_runs, time.perf_counter() - start_time)
    experiment = Experiment(
        runs=build_run_rows(summary),
        rounds=build_round_rows(summary, finished_runs),
        tests=build_test_rows(summary),
        arms=build_arm_rows(summary),
        clients=build_client_rows(summary, finished_runs),
        summary=summary,
    )
    contents_by_name = {
        outputs.SUMMARY_FILE: json.dumps(summary, indent=1, allow_nan=False).encode(),
        outputs.RUNS_CSV: _encode_csv(experiment.runs),
        outputs.ROUNDS_CSV: _encode_csv(experiment.rounds, empty_header=("arm", "seed", "round")),
        outputs.TESTS_CSV: _encode_csv(experiment.tests, empty_header=("arm", "rival", "along")),
        outputs.SUMMARY_CSV: _encode_csv(experiment.arms),
    }
    if experiment.clients:
        contents_by_name[outputs.CLIENTS_CSV] = _encode_csv(experiment.clients)
    for name, contents in contents_by_name.items():
        write_atomically(output_directory / name, contents)
    return experiment


def _encode_csv(rows: list[Row], empty_header: Sequence[str] = ()) -> bytes:
    """Encode rows that all have the same keys. `empty_header` is the header if there are no rows."""
    buffer = io.StringIO(newline="")
    write_csv_rows(buffer, rows[0] if rows else empty_header, (row.values() for row in rows))
    return buffer.getvalue().encode("utf-8-sig")  # Excel needs the byte order mark to detect UTF-8
