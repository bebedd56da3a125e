"""Federated quantum reinforcement learning that cuts GPS trajectories into sub-trajectories."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from qrl_fed.common.errors import InputError

# Flower reads these variables when it is imported, and child processes inherit them.
os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
os.environ["FLWR_DISABLE_UPDATE_CHECK"] = "1"
os.environ["FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION"] = "1"

if TYPE_CHECKING:
    from qrl_fed.api import circular_mean, experiment, load_policy, score, simulate, write_segments
    from qrl_fed.rl.python_learner import Job, Learner

__all__ = [
    "InputError",
    "Job",
    "Learner",
    "circular_mean",
    "experiment",
    "load_policy",
    "score",
    "simulate",
    "write_segments",
]
_MODULE_NAMES = {
    "Job": "qrl_fed.rl.python_learner",
    "Learner": "qrl_fed.rl.python_learner",
    "circular_mean": "qrl_fed.server.aggregate",
}


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    """Import the API on first use, so that `qrl-fed --help` does not load Flower or Numba."""
    if name not in __all__:
        raise AttributeError(f"module 'qrl_fed' has no attribute {name!r}")
    return getattr(import_module(_MODULE_NAMES.get(name, "qrl_fed.api")), name)
