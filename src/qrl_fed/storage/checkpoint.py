"""The server's state between rounds, from which a run can be resumed."""

import secrets
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from qrl_fed.common.records import Participation, RoundMetrics, RoundRecord

OPTIMISER_PREFIX = "optimiser."  # of the keys in a strategy's state that hold a server optimiser's arrays


class PendingRequest(NamedTuple):
    """A training request that has no reply yet. Checkpoints store its fields by position."""

    server_round: int
    episode_count: int
    parameters: np.ndarray
    context: list[float]
    deadline: float  # in seconds on the network's clock


@dataclass
class Checkpoint:
    """The server's state after a round. The field names are the keys in the checkpoint file.

    Attributes:
        run: A random identifier of the run.
        used: By client, the last round whose reply was aggregated.
        lost: The clients that may not have the run's setup, such as after an error.
        pending: By client, the request that awaits a reply.
        context: `ServerTask.context`.
        strategy: The strategy's state, which includes the global parameters.
        network: The network's state, such as a simulated clock's.
        refit: The state that `RefittableTask.refit` returned before round 0, and the participation in it.
        initial_parameters: The parameters that `init_from` gave, so that the run no longer needs that file.
        client_routings: For each entry of `client_settings`, its `RoutedCircuit` as a mapping, if it has one.
        personalisation_state: The clients' parameters during personalisation.
        personalisation_rounds: The metrics of each finished round of personalisation.
        train_seconds: The time spent in training so far.
        total_seconds: The run's elapsed time so far.
        rounds: The record of each finished round, from round 0.
    """

    run: str = field(default_factory=lambda: secrets.token_hex(8))
    used: dict[int, int] = field(default_factory=dict)
    lost: list[int] = field(default_factory=list)
    pending: dict[int, PendingRequest] = field(default_factory=dict)
    context: list[float] = field(default_factory=list)
    strategy: dict[str, np.ndarray] = field(default_factory=dict)
    network: object = None
    refit: tuple[bytes, Participation] | None = None
    initial_parameters: list[float] | None = None
    client_routings: list[dict[str, Any] | None] = field(default_factory=list)
    personalisation_state: dict[str, np.ndarray] = field(default_factory=dict)
    personalisation_rounds: list[RoundMetrics] = field(default_factory=list)
    train_seconds: float = 0.0
    total_seconds: float = 0.0
    rounds: list[RoundRecord] = field(default_factory=list)
