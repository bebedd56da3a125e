"""The back end interface, which everything that executes a circuit implements.

To add a back end:

1. Subclass `qrl_fed.qmodel.backends.external.ExternalRunner`, and implement `measure`.
2. Subclass `Backend`, and return that runner from `make_runner`.
3. Add an instance of the back end to `qrl_fed.config.registries.BACKENDS`.
"""

import sys
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Protocol

from qrl_fed.config import Config
from qrl_fed.config.fields import Constraint
from qrl_fed.config.groups import BackendSettings
from qrl_fed.qmodel.backends.cost_estimate import JobGroup, format_job_totals
from qrl_fed.qmodel.backends.job_log import JobLog
from qrl_fed.qmodel.interface import Runner, RunnerOptions
from qrl_fed.qmodel.model import CircuitModel


class Backend(Protocol):
    """A way to execute circuits. It is stateless: one object serves every model and thread.

    A subclass inherits defaults that suit an external simulator.

    Attributes:
        is_external: Whether circuits run outside the compiled simulator. A run then starts with a cost estimate.
        is_serialisable: Whether the back end's name is enough to recreate it, in another process or after a resume.
        estimates_upper_bound: Whether `estimate_cost` needs the maximum number of jobs rather than the expected one.
        runs_in_lockstep: Whether an evaluation runs all its episodes as one batch, which takes the fewest jobs.
            Otherwise it runs small batches, in parallel on the workers.
        enforces_max_jobs: Whether the runners record their jobs in the log that `attach_job_log` receives.
    """

    is_external: bool = True
    is_serialisable: bool = True
    estimates_upper_bound: bool = True
    runs_in_lockstep: bool = True
    enforces_max_jobs: bool = False

    @abstractmethod
    def make_runner(self, model: CircuitModel, options: RunnerOptions) -> Runner:
        """Make a runner for use by one thread. Each client makes new runners in each round.

        Args:
            model: The circuit, with the back end's settings in `model.settings`.
            options: The number of lanes and shots, and what the runner will be used for.

        Returns:
            A runner for which `forward` is registered, and `backward` too if `options.gradient` is set.

        Raises:
            InputError: If the back end cannot run this circuit with these settings.
        """

    def attach_job_log(self, config: Config, job_log: JobLog) -> Config:
        """Prepare the settings of a run or a scoring that is about to start. The default changes nothing.

        Args:
            config: The settings.
            job_log: The log in which to record the jobs.

        Returns:
            The settings from which to build the models.

        Raises:
            InputError: If no job may be sent under these settings.
        """
        return config

    def compute_job_capacity(self, model: CircuitModel, shots: int) -> int:
        """Return the largest number of evaluations that fit in one job. By default there is no limit.

        Args:
            model: The circuit.
            shots: The shots of each evaluation in each basis.
        """
        return sys.maxsize

    def needs_shots(self, settings: BackendSettings) -> bool:
        """Return whether the back end can only sample, and cannot compute exact expectation values.

        Args:
            settings: The run's settings.
        """
        return False

    def estimate_cost(self, model: CircuitModel, groups: Sequence[JobGroup]) -> str:
        """Describe the cost of a workload before it runs. The default counts the jobs, circuits and shots.

        Args:
            model: The circuit that the jobs evaluate.
            groups: The workload. Each group has at least one job.

        Returns:
            A sentence for the user.
        """
        return f"The back end will get up to {format_job_totals(model, groups)}."

    def iter_constraints(self, settings: BackendSettings) -> Iterator[Constraint]:
        """Yield the rules on `settings` that depend on the back end. By default there are none.

        Args:
            settings: The run's settings.
        """
        yield from ()
