"""Attribution of errors to the user's or Flower's strategy that caused them, and validation of what it returns."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from qrl_fed.common.errors import InputError, RunFailedError, describe_exception
from qrl_fed.common.records import RoundMetrics
from qrl_fed.config.groups import FederationSettings
from qrl_fed.protocol.messages import MAX_PARAMETER
from qrl_fed.server.network import Network
from qrl_fed.server.strategies import Assignment, ClientUpdate, FedAvg, StrategyState


class StrategyError(RunFailedError):
    """A strategy raised an exception, which is this error's `__cause__`, or returned an invalid value."""


class _StrategyGuard(FedAvg):
    """A mixin that precedes a strategy's class in the method resolution order, and wraps each call to it."""

    _guard_name: str
    _guard_round = 0

    def __init__(
        self, settings: FederationSettings, network: Network, initial_parameters: np.ndarray, *args: Any, **kwargs: Any
    ) -> None:
        self._guard_shape = initial_parameters.shape
        self._guard_client_count = network.client_count
        with self._attribute_errors("__init__"):
            super().__init__(settings, network, initial_parameters, *args, **kwargs)

    @contextmanager
    def _attribute_errors(self, method_name: str) -> Iterator[None]:
        try:
            yield
        except StrategyError:
            raise
        except (Exception, SystemExit) as error:
            if isinstance(error, InputError) and method_name == "__init__":  # the settings are unsuitable
                raise
            raise StrategyError(
                f"the strategy {self._guard_name} failed in round {self._guard_round}, "
                f"in {method_name}: {describe_exception(error)}"
            ) from error

    def _check_parameters(self, parameters: np.ndarray) -> None:
        is_array = isinstance(parameters, np.ndarray) and parameters.shape == self._guard_shape
        if not is_array or not (abs(parameters) <= MAX_PARAMETER).all():
            raise InputError(f"parameters must be an array of shape {self._guard_shape} within ±{MAX_PARAMETER:g}")

    def configure_train(self, server_round: int, busy_clients: Collection[int]) -> Assignment:
        self._guard_round = server_round
        with self._attribute_errors("configure_train"):
            assignment = super().configure_train(server_round, busy_clients)
            if not isinstance(assignment, Assignment):
                raise InputError(f"it must return an Assignment, not {type(assignment).__name__}")
            for client, job in assignment.jobs.items():
                if client not in range(self._guard_client_count):
                    raise InputError(f"the client {client!r} must be from 0 to {self._guard_client_count - 1}")
                self._check_parameters(job.parameters)
            return assignment

    def aggregate_train(self, server_round: int, updates: list[ClientUpdate]) -> None:
        with self._attribute_errors("aggregate_train"):
            super().aggregate_train(server_round, updates)

    def get_policy_parameters(self) -> list[np.ndarray]:
        with self._attribute_errors("get_policy_parameters"):
            policies = super().get_policy_parameters()
            if len(policies) == 0:
                raise InputError("it must return at least one array of parameters")
            for parameters in policies:
                self._check_parameters(parameters)
            return policies

    def redact_round_metrics(self, metrics: RoundMetrics) -> RoundMetrics:
        with self._attribute_errors("redact_round_metrics"):
            return super().redact_round_metrics(metrics).copy()

    def get_client_angles(self) -> list[list[float]]:
        with self._attribute_errors("get_client_angles"):
            return super().get_client_angles()

    def get_state(self) -> StrategyState:
        with self._attribute_errors("get_state"):
            return super().get_state().copy()


def guard_strategy_class(strategy_class: type[FedAvg], name: str) -> type[FedAvg]:
    """Return a subclass of `strategy_class` whose failures raise StrategyError.

    Args:
        strategy_class: FedAvg or a subclass.
        name: The strategy's name in error messages, which also give the round and the method.

    Returns:
        The subclass.
    """
    return type(strategy_class.__name__, (_StrategyGuard, strategy_class), {"_guard_name": str(name)})
