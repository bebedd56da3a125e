"""The arguments and results of `Task.score_policy`, which scores a finished run's policy again."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from qrl_fed.common.records import Result, Score
from qrl_fed.config import Config
from qrl_fed.config.registries import BACKENDS
from qrl_fed.qmodel.backends.cost_estimate import JobGroup, estimate_backend_cost
from qrl_fed.qmodel.model import Model
from qrl_fed.storage.stored_policy import StoredPolicy


class ScoringRequest(NamedTuple):
    """A policy to score, and the settings under which to score it."""

    config: Config  # the run's settings, with the user's overrides
    overridden_keys: Collection[str]
    model: Model  # on the back end of `config`, with the policy's feature scales
    policy: StoredPolicy
    result: Result  # of the run
    log: Callable[[str], None]

    def log_cost_estimate(self, groups: Sequence[JobGroup]) -> None:
        """Report what the jobs in `groups` will cost, if the back end is external."""
        if BACKENDS[str(self.config.backend)].is_external:
            self.log(estimate_backend_cost(self.model, groups))


class ScoringOutcome(NamedTuple):
    """A task's answer to a `ScoringRequest`."""

    description: str  # of the data, to complete "The policy of RUN on ..."
    score: Score
    baselines: dict[str, Score]  # on the same data
    is_run_data: bool  # whether the run's final score was on the same data


class ScoreReport(NamedTuple):
    """What `qrl-fed score` prints."""

    task: str
    heading: str
    policies: dict[str, Score]  # by label: the new score, then the run's final score if it was on the same data
    baselines: dict[str, Score]
