"""The file names in an experiment's output directory, and the check that no file of the user's is overwritten."""

from collections.abc import Iterator
from pathlib import Path

from qrl_fed.common.errors import InputError
from qrl_fed.storage.run_directory import POLICY_FILE, REPORT_FILE, has_file_signature, list_entries

ARMS_DIRECTORY = "arms"
CHARTS_DIRECTORY = "charts"
RUN_DIRECTORY_PATTERN = f"{ARMS_DIRECTORY}/*/*"  # matches arms/1-NAME/seed-42
SUMMARY_FILE = "experiment.json"
LATEX_FILE = "summary.tex"
RUNS_CSV = "runs.csv"
ROUNDS_CSV = "rounds.csv"
CLIENTS_CSV = "clients.csv"
TESTS_CSV = "tests.csv"
SUMMARY_CSV = "summary.csv"
CHART_KINDS = ("curves", "seeds", "differences")
SIGNATURE = "Written by qrl-fed. Resuming the experiment replaces this file."

# The text with which each file that an experiment writes begins, by glob pattern.
_FILE_PREFIXES = {
    SUMMARY_FILE: '{\n "format": ',
    LATEX_FILE: f"% {SIGNATURE}",
    RUNS_CSV: "\ufeffarm,seed,error,",
    ROUNDS_CSV: "\ufeffarm,seed,",
    CLIENTS_CSV: "\ufeffarm,seed,",
    TESTS_CSV: "\ufeffarm,rival,",
    SUMMARY_CSV: "\ufeffarm,task,seeds",
    **{f"{CHARTS_DIRECTORY}/{kind}-[0-9]*.svg": f"<!-- {SIGNATURE}" for kind in CHART_KINDS},
}


def check_output_directory(output_directory: Path, resume: bool) -> None:
    """Raise InputError unless the directory is absent, is empty, or holds an experiment that may be resumed."""
    if not (output_directory.exists() and list_entries(output_directory)):
        return
    if not (output_directory / ARMS_DIRECTORY).is_dir():
        raise InputError(f"{output_directory} is not empty and holds no experiment: choose another --out")
    if not resume:
        raise InputError(f"{output_directory} already holds an experiment: choose another --out, or add --resume")
    if user_file := next(_iter_conflicting_files(output_directory), None):
        raise InputError(f"{user_file} is not from an experiment, so it is never replaced: move it, then resume")


def _iter_conflicting_files(output_directory: Path) -> Iterator[Path]:
    """Yield the files that have the name of an experiment's output but were not written by one."""
    for pattern, prefix in _FILE_PREFIXES.items():
        for file in output_directory.glob(pattern):
            if not _has_prefix(file, prefix.encode()):
                yield file
    for pattern in (REPORT_FILE, f"{RUN_DIRECTORY_PATTERN}/{POLICY_FILE}"):
        for file in output_directory.glob(pattern):
            if not has_file_signature(file, file.name):
                yield file
    for path in output_directory.glob(CHARTS_DIRECTORY):
        if not path.is_dir():
            yield path


def _has_prefix(file: Path, prefix: bytes) -> bool:
    if not file.is_file():
        return False
    with file.open("rb") as stream:
        return stream.read(len(prefix)) == prefix
