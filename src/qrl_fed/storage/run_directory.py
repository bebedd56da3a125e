"""A run's output directory: its lock, its checkpoint, and the rules on which files a run may replace."""

import os
import zlib
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgpack
from filelock import FileLock, Timeout

from qrl_fed.common.errors import InputError
from qrl_fed.common.records import RoundRecord, Score
from qrl_fed.common.serialisation import encode_envelope, write_atomically
from qrl_fed.config import Config, merge_resume_config
from qrl_fed.qmodel.spec import ModelSpec
from qrl_fed.storage.checkpoint import Checkpoint, PendingRequest
from qrl_fed.storage.checkpoint_validation import read_checkpoint
from qrl_fed.storage.migrations import load_stored_config, require_version

RESULT_FILE = "result.json"
POLICY_FILE = "policy.msgpack"
REPORT_FILE = "report.html"
LOCK_FILE = ".qrl-fed.lock"

_SERVER_STATE_FILE = "checkpoint/server.msgpack"
_ROUND_LOG_FILE = "checkpoint/rounds.msgpack"
_CLIENT_STATE_FILE = "checkpoint/clients.sqlite"
_JOB_LOG_FILE = "checkpoint/jobs.msgpack"
_CHECKPOINT_FILES = (
    _SERVER_STATE_FILE,
    f"{_SERVER_STATE_FILE}.partial",
    _ROUND_LOG_FILE,
    _JOB_LOG_FILE,
    _CLIENT_STATE_FILE,
    f"{_CLIENT_STATE_FILE}-journal",
    f"{_CLIENT_STATE_FILE}-wal",
)
# Bytes near the start of each file that a run writes, which distinguish it from a user's file of the same name.
_FILE_SIGNATURES = {
    RESULT_FILE: b'"config": {',
    POLICY_FILE: b"\xa4kind\xa6policy",
    "sample.msgpack": b"\xa4kind\xa6sample",
    REPORT_FILE: "· qrl-fed</title>".encode(),
    _SERVER_STATE_FILE: b"\xa4kind\xaacheckpoint",
}
_SIGNATURE_SEARCH_BYTES = 2048  # reaches the title of a report


def find_run_file(path: Path, name: str) -> Path:
    """Return the file `name` in the run directory `path`, or `path` itself if it is a file."""
    file = path if path.is_file() else path / name
    if not file.is_file():
        raise InputError(f"there is no {name} in {path}: give the output directory of a finished run")
    return file


def has_file_signature(file: Path, name: str) -> bool:
    """Return whether `file` starts like the file that a run writes under `name`."""
    if not file.is_file():
        return False
    with file.open("rb") as stream:
        header = stream.read(_SIGNATURE_SEARCH_BYTES)
    if name == RESULT_FILE and not header.startswith(b'{\n "format": '):
        return False
    return _FILE_SIGNATURES[name] in header


@contextmanager
def lock_directory(path: Path) -> Iterator[None]:
    """Create `path` and lock it against other runs. On exit, remove the directories created here that are empty."""
    directories = (path, *path.parents)
    if any(directory.exists() and not directory.is_dir() for directory in directories):
        raise InputError(f"{path} cannot be an output directory: it is a file, or one of its parents is")
    created_directories = [directory for directory in directories if not directory.exists()]
    path.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(path / LOCK_FILE).acquire(blocking=False)
    except Timeout:
        raise InputError(f"another run is using {path}: wait for it to end, or choose another --out") from None
    try:
        with lock:
            try:
                yield
            finally:
                with suppress(OSError):  # Windows deletes the lock file only on release
                    (path / LOCK_FILE).unlink()
    finally:
        with suppress(OSError):
            for directory in created_directories:
                directory.rmdir()


def list_entries(path: Path) -> list[Path]:
    """Return the entries of the directory `path`, except for its lock file."""
    return [entry for entry in path.iterdir() if entry.name != LOCK_FILE]


@contextmanager
def open_run(path: Path, *, resume: bool = False, overwrite: bool = False) -> Iterator[RunDirectory]:
    """Lock and open a run directory.

    The checkpoint is deleted only after the block has succeeded, so a run that stops at any point can be resumed.

    Args:
        path: The directory, which is created if it does not exist.
        resume: Whether to continue from its checkpoint.
        overwrite: Whether to replace an earlier run's files.

    Yields:
        The open directory.

    Raises:
        InputError: If the directory is locked, or its contents do not suit `resume` and `overwrite`.
    """
    if resume and overwrite:
        raise InputError("--resume and --overwrite cannot be used together")
    with lock_directory(path):
        run_directory = RunDirectory(path, resume, overwrite)
        yield run_directory
        run_directory.delete_checkpoint()


class RunDirectory:
    """A run's output directory. The constructor checks that it may be used; nothing changes until a checkpoint."""

    def __init__(self, path: Path, resume: bool, overwrite: bool) -> None:
        self.path = path
        self._state_file = path / _SERVER_STATE_FILE
        self._log_file = path / _ROUND_LOG_FILE
        self.job_log_path = path / _JOB_LOG_FILE
        self._has_saved = False
        self._stored: dict[str, Any] = {}  # the checkpoint's contents, if the run is resumed
        self._log_extent = {"rounds": 0, "bytes": 0, "crc32": 0}  # the prefix of the round log that is committed
        if resume and self._state_file.exists():
            self._load_checkpoint()
            self._check_replaceable(REPORT_FILE, RESULT_FILE)
        elif overwrite:
            self._check_replaceable(*_FILE_SIGNATURES, *_CHECKPOINT_FILES)
        elif list_entries(path):
            if not resume:
                raise InputError(f"{path} is not empty: choose another --out, or add --resume or --overwrite")
            self._check_restartable()

    def _check_replaceable(self, *names: str) -> None:
        """Raise InputError if any of these files exists and was not written by a run.

        Other programs also write a report.html or a result.json, so those need their signature unless they are empty.
        The other files may be corrupt, provided that some file shows that the directory held a run.
        """
        has_run = any(has_file_signature(self.path / name, name) for name in _FILE_SIGNATURES if name != REPORT_FILE)
        for name in names:
            file = self.path / name
            if not file.exists():
                continue
            needs_signature = name in (REPORT_FILE, RESULT_FILE) and file.stat().st_size > 0
            is_replaceable = has_file_signature(file, name) if needs_signature else has_run
            if not is_replaceable:
                raise InputError(f"{file} is not from a run, so it is never replaced: move it, or choose another --out")

    def _check_restartable(self) -> None:
        """Raise InputError unless the directory holds only what a run leaves if it is killed in its first save."""
        if (self.path / RESULT_FILE).exists():
            raise InputError(f"the run in {self.path} has finished, so there is nothing to resume")
        first_save_names = (LOCK_FILE, "checkpoint", _ROUND_LOG_FILE, f"{_SERVER_STATE_FILE}.partial")
        first_save_paths = {self.path / name for name in first_save_names}
        has_later_rounds = self._log_file.is_file() and len(_parse_round_log(self._log_file.read_bytes())) > 1
        if has_later_rounds or any(entry not in first_save_paths for entry in self.path.rglob("*")):
            raise InputError(f"{self.path} has nothing to resume from: {self._state_file} is missing")

    def _load_checkpoint(self) -> None:
        self._stored = read_checkpoint(self._state_file)
        self._log_extent = self._stored["logged"]
        byte_count = self._log_extent["bytes"]
        log_bytes = self._log_file.read_bytes()[:byte_count] if self._log_file.exists() else b""
        if zlib.crc32(log_bytes) != self._log_extent["crc32"] or len(log_bytes) != byte_count:
            raise InputError(f"{self._log_file} is damaged")
        self._stored["progress"]["rounds"] = _parse_round_log(log_bytes)

    @property
    def is_resumed(self) -> bool:
        """Whether the run continues from a checkpoint."""
        return bool(self._stored)

    @property
    def spec(self) -> ModelSpec | None:
        """The model in the checkpoint. It is None for a new run, and for format 1."""
        return ModelSpec(**self._stored["spec"]) if self._stored.get("spec") else None

    @property
    def initial_parameters(self) -> list[float] | None:
        """The parameters that a resumed run took from `init_from`, if it had that setting."""
        return self._stored["progress"].get("initial_parameters") if self.is_resumed else None

    def restore_config(self, overrides: Mapping[str, Any]) -> Config:
        """Build a resumed run's settings. Those not in `overrides` come from the checkpoint."""
        stored_config = load_stored_config(self._stored["config"], self._state_file)
        if not self._stored["spec"]:
            require_version(stored_config, self._state_file)
        return merge_resume_config(stored_config, overrides, f"the checkpoint in {self.path}")

    def get_client_state_path(self) -> Path:
        """Return the path of the database in which simulated clients store their state."""
        path = self.path / _CLIENT_STATE_FILE
        has_trained_clients = self.is_resumed and self._stored["progress"]["used"]
        if has_trained_clients and not (path.exists() and path.stat().st_size):
            raise InputError(f"the checkpoint is damaged: {path} is missing or empty")
        return path

    def check_data(self, matches_digest: Callable[[str, Score], bool]) -> None:
        """Raise InputError if a resumed run has other data. The argument is `ServerTask.matches_digest`."""
        rounds = self._stored["progress"]["rounds"] if self.is_resumed else []
        if not rounds or matches_digest(self._stored["data"], rounds[0]):
            return
        if load_stored_config(self._stored["config"], self._state_file).env:
            raise InputError(f"the checkpoint in {self.path} was made with another environment: give the same env")
        advice = "give the same --data"
        if not self._stored["spec"]:  # format 1 identified a taxi by its file
            advice += ", and --set id_column=path if each of its files was a taxi"
        raise InputError(f"the checkpoint in {self.path} was made with other data: {advice}")

    def restore_checkpoint(self) -> Checkpoint:
        """Return the stored checkpoint, or an empty one for a new run."""
        checkpoint = Checkpoint(**self._stored.get("progress", {}))
        checkpoint.pending = {client: PendingRequest(*values) for client, values in checkpoint.pending.items()}
        return checkpoint

    def save_checkpoint(self, config: Config, spec: ModelSpec, digest: str, checkpoint: Checkpoint) -> None:
        """Write a checkpoint.

        Round records are appended to a log, so the cost does not grow with the number of rounds. The state file is
        then replaced atomically, which commits the new extent of the log.
        """
        if not (self.is_resumed or self._has_saved):
            self.delete_checkpoint()
            self._state_file.parent.mkdir(exist_ok=True)
        self._has_saved = True
        self._append_new_rounds(checkpoint.rounds)
        settings = config.dump_result_settings() | {
            "data": str(config.data.absolute()) if config.data else None,
            "show_trajectories": config.show_trajectories,
            "max_jobs": config.max_jobs,
        }
        contents = {
            "config": settings,
            "spec": spec.model_dump(),
            "data": digest,
            "logged": self._log_extent,
            "progress": vars(checkpoint) | {"rounds": []},
        }
        write_atomically(self._state_file, encode_envelope("checkpoint", contents))

    def _append_new_rounds(self, rounds: list[RoundRecord]) -> None:
        new_bytes = b"".join(map(msgpack.packb, rounds[self._log_extent["rounds"] :]))
        with self._log_file.open("ab") as stream:
            stream.truncate(self._log_extent["bytes"])  # discards what a killed run wrote and did not commit
            stream.write(new_bytes)
            stream.flush()
            os.fsync(stream.fileno())
        self._log_extent = {
            "rounds": len(rounds),
            "bytes": self._log_extent["bytes"] + len(new_bytes),
            "crc32": zlib.crc32(new_bytes, self._log_extent["crc32"]),
        }

    def write_files(self, files: Mapping[str, bytes]) -> None:
        """Write a finished run's files, and delete those of an earlier run that they do not replace."""
        self._delete_stale_files(files.keys())
        for name, data in files.items():
            write_atomically(self.path / name, data)

    def _delete_stale_files(self, new_names: Set[str]) -> None:
        # Files are identified by signature and not by the `overwrite` flag, which a resumed run no longer has.
        for name in _FILE_SIGNATURES.keys() - new_names - {_SERVER_STATE_FILE}:
            for file in (self.path / name, self.path / f"{name}.partial"):
                if has_file_signature(file, name):
                    file.unlink()

    def delete_checkpoint(self) -> None:
        """Delete the checkpoint's files, and their subdirectory unless the user has other files in it."""
        for name in _CHECKPOINT_FILES:
            (self.path / name).unlink(missing_ok=True)
        with suppress(OSError):
            self._state_file.parent.rmdir()


def _parse_round_log(log_bytes: bytes) -> list[RoundRecord]:
    unpacker = msgpack.Unpacker(max_buffer_size=0)
    unpacker.feed(log_bytes)
    try:
        return list(unpacker)
    except ValueError:
        raise InputError(f"the checkpoint's {_ROUND_LOG_FILE} is damaged") from None
