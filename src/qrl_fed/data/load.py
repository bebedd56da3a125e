"""Load the logs that a run's settings specify."""

import math
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import psutil

from qrl_fed.common.errors import InputError
from qrl_fed.config.groups import DataSettings
from qrl_fed.data.logs import Limits, Logs
from qrl_fed.data.synthetic import generate_synthetic_fleet

DEFAULT_TAXI_COUNT = 600  # of a synthetic fleet
BYTES_PER_TAXI = 60_000  # the peak memory that one synthetic taxi adds to a run


def load_logs(settings: DataSettings, inherited_keys: Collection[str] = ()) -> Logs:
    """Read `settings.data`, or generate a synthetic fleet if it is None. `inherited_keys` is as for `read_logs`.

    Raises:
        InputError: If the logs cannot be read, or the synthetic fleet would not fit in memory.
    """
    if settings.data is None:
        taxi_count = count_synthetic_taxis(settings)
        required_bytes = taxi_count * BYTES_PER_TAXI
        available_bytes = get_available_memory()
        if required_bytes > available_bytes:
            raise InputError(
                f"a synthetic fleet of {taxi_count:,} taxis needs about {required_bytes / 1e9:.1f} GB of memory, and "
                f"{available_bytes / 1e9:.1f} GB are free: use fewer clients or taxis"
            )
        return generate_synthetic_fleet(taxi_count, first=settings.skip_taxis, limits=Limits.from_settings(settings))
    from qrl_fed.data.read import read_logs  # DuckDB is slow to import

    return read_logs(settings.data, settings, inherited_keys)


def count_synthetic_taxis(settings: DataSettings) -> int:
    """Return `settings.taxis` if it is set, or else enough for the clients' 80% to give each client a taxi."""
    return settings.taxis or max(DEFAULT_TAXI_COUNT, math.ceil(settings.clients * 5 / 4))


def get_available_memory() -> float:
    """Return the bytes that this process can still allocate, given the machine, `ulimit -v` and the cgroup limit."""
    process = psutil.Process()
    usage = process.memory_info()
    limits = [psutil.virtual_memory().available]
    if hasattr(psutil, "RLIMIT_AS"):
        address_space_limit = process.rlimit(psutil.RLIMIT_AS)[0]
        if address_space_limit != psutil.RLIM_INFINITY:
            limits.append(address_space_limit - usage.vms)
    with suppress(OSError, ValueError):  # the file does not exist, or contains "max"
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_bytes()) - usage.rss)
    return max(min(limits), 0)
