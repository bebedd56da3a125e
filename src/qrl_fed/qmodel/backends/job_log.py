"""Counts the jobs that one run sends to a primitive, and stores their results so that a resumed run resends none."""

import threading
import zlib
from collections import defaultdict, deque
from pathlib import Path

import msgpack
import numpy as np

from qrl_fed.common.errors import RunFailedError
from qrl_fed.common.text import format_count


class JobLog:
    """The jobs of one run or one scoring. All its threads share one log.

    The file is a sequence of MessagePack records: nil for a submission, and [key, values, CRC-32] for a result.

    Args:
        max_jobs: The limit on submissions, including those of earlier processes. None means no limit.
        file: The file to append to, or None to store nothing.

    Attributes:
        submission_count: The number of jobs that were submitted, whether or not they succeeded.
    """

    def __init__(self, max_jobs: int | None = None, file: Path | None = None) -> None:
        self.max_jobs = max_jobs
        self.file = file
        self.submission_count = 0
        self._stored_results: defaultdict[bytes, deque[bytes]] = defaultdict(deque)
        self._lock = threading.Lock()

    def restore_state(self) -> None:
        """Load the file's records, if it exists. Anything after the last valid record is discarded."""
        if not (self.file and self.file.is_file()):
            return
        valid_byte_count = 0
        with self.file.open("r+b") as stream:
            unpacker = msgpack.Unpacker(stream)
            try:
                for record in unpacker:
                    self._restore_record(record)
                    valid_byte_count = unpacker.tell()
            except ValueError, msgpack.UnpackException:
                pass  # a killed process may leave a partial record
            stream.truncate(valid_byte_count)

    def _restore_record(self, record: object) -> None:
        match record:
            case None:
                self.submission_count += 1
            case [bytes(key), bytes(values), int(checksum)] if checksum == zlib.crc32(values):
                self._stored_results[key].append(values)
            case _:
                raise ValueError("the record is neither a submission nor a result")

    def pop_result(self, key: bytes, shape: tuple[int, int]) -> np.ndarray | None:
        """Remove and return the earliest restored result of the job `key`, or return None if there is none."""
        with self._lock:
            results = self._stored_results.get(key)
            if not results or len(results[0]) != np.empty(shape).nbytes:
                return None
            return np.frombuffer(results.popleft(), "<f8").reshape(shape)

    def record_submission(self) -> None:
        """Count a job that is about to be submitted.

        Raises:
            RunFailedError: If the job would exceed `max_jobs`.
        """
        with self._lock:
            if self.max_jobs is not None and self.submission_count >= self.max_jobs:
                raise self.make_stop_error(
                    f"stopped after {format_count(self.submission_count, 'job')}, since max_jobs = {self.max_jobs:,}",
                    "raise max_jobs",
                )
            self._append_record(None)
            self.submission_count += 1

    def record_result(self, key: bytes, values: np.ndarray) -> None:
        """Store the expectation values of the finished job `key`."""
        data = values.astype("<f8").tobytes()
        with self._lock:
            self._append_record([key, data, zlib.crc32(data)])

    def _append_record(self, record: object) -> None:
        if self.file:
            with self.file.open("ab") as stream:
                stream.write(msgpack.packb(record))

    def make_stop_error(self, cause: str, remedy: str) -> RunFailedError:
        """Return the error that stops the run because of `cause`. It says whether the run can continue."""
        if self.file:
            return RunFailedError(f"{cause}: {remedy}, then resume the run or repeat the scoring to reuse its results")
        return RunFailedError(f"{cause}: {remedy}, then start again; only a run with an output directory can resume")
