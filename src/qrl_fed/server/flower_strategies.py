"""Adapters for Flower's strategies, and the selection of a run's strategy.

Flower's strategies are Euclidean, so the adapters unwrap the clients' angles around the global parameters.
"""

import gc
import logging
import random
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp import strategy as flower
from flwr.serverapp.exception import AggregationError, InconsistentMessageReplies

from qrl_fed.common.errors import InputError, make_unknown_name_error
from qrl_fed.common.records import RoundMetrics
from qrl_fed.common.rng import make_rng
from qrl_fed.config.fields import ObjectReference
from qrl_fed.config.groups import FederationSettings, LearnerSettings
from qrl_fed.config.registries import LEARNERS
from qrl_fed.protocol.messages import MAX_PARAMETER
from qrl_fed.rl.gradient_learner import GradientLearner
from qrl_fed.server.aggregate import COUNT_TOLERANCE, RULES, apply_delta, compute_delta, unwrap_deltas
from qrl_fed.server.network import Network
from qrl_fed.server.strategies import Assignment, ClientUpdate, FedAvg, FedBuff, LocalOnlyStrategy, StrategyState
from qrl_fed.server.strategy_guard import guard_strategy_class

ARRAY_KEY = "parameters"  # the name of an ArrayRecord's only array
MIN_BULYAN_CLIENTS = 3  # Bulyan needs 4f + 3 replies to tolerate f Byzantine clients
NODE_POLL_TIMEOUT_SECONDS = 5  # a strategy that polls `get_node_ids` for longer is waiting for more nodes
_MOMENT_NAMES = ("m_t", "v_t")  # the attributes that hold all of FedAdam's and FedYogi's state between rounds
_MIN_NODE_KWARGS: dict[str, Any] = {"min_train_nodes": 1, "min_available_nodes": 1}
_GLOBAL_RNG_LOCK = threading.Lock()


def _get_adaptive_kwargs(settings: FederationSettings) -> dict[str, Any]:
    kwargs = dict(_MIN_NODE_KWARGS)
    if settings.server_rate:
        kwargs["eta"] = settings.server_rate
    if isinstance(LEARNERS.get(cast(LearnerSettings, settings).learner), GradientLearner):
        kwargs["beta_1"] = 0.0  # the learner's step has momentum, and applying it twice makes the policy oscillate
    return kwargs


def _get_byzantine_kwargs(settings: FederationSettings, reply_count: int, replies_per_fault: int) -> dict[str, Any]:
    """Assume that a fraction `trim` of the clients is Byzantine, or as many as the rule tolerates if that is fewer.

    The rule needs `replies_per_fault` × f + 3 replies to tolerate f Byzantine clients.
    """
    assumed_count = int(settings.trim * reply_count + COUNT_TOLERANCE)
    tolerated_count = (reply_count - 3) // replies_per_fault
    return _MIN_NODE_KWARGS | {"num_malicious_nodes": max(min(assumed_count, tolerated_count), 0)}


def _make_multikrum(settings: FederationSettings, reply_count: int) -> flower.Strategy:
    kwargs = _get_byzantine_kwargs(settings, reply_count, 2)
    return flower.MultiKrum(**kwargs, num_nodes_to_select=reply_count - kwargs["num_malicious_nodes"])


# For each value of `aggregator`: (settings, the number of replies in the round) -> Flower's strategy
FLOWER_RULES: dict[str, Callable[[FederationSettings, int], flower.Strategy]] = {
    "fedadam": lambda settings, _: flower.FedAdam(**_get_adaptive_kwargs(settings)),
    "fedyogi": lambda settings, _: flower.FedYogi(**_get_adaptive_kwargs(settings)),
    "krum": lambda settings, reply_count: flower.Krum(**_get_byzantine_kwargs(settings, reply_count, 2)),
    "multikrum": _make_multikrum,
    "bulyan": lambda settings, reply_count: flower.Bulyan(**_get_byzantine_kwargs(settings, reply_count, 4)),
}


class _NodeListGrid:
    """The only part of a Grid that a Flower strategy may use: the ids of the round's nodes."""

    def __init__(self, node_ids: Iterable[int]) -> None:
        self._node_ids = list(node_ids)
        self._deadline = time.monotonic() + NODE_POLL_TIMEOUT_SECONDS

    def get_node_ids(self) -> list[int]:
        if time.monotonic() > self._deadline:
            raise InputError(f"the strategy waits for more clients than the {len(self._node_ids)} that this round has")
        return list(self._node_ids)


class FlowerStrategyAdapter(FedAvg):
    """The base class that calls a Flower strategy's `configure_train` and `aggregate_train`."""

    _is_model_unchanged = False  # whether `aggregate_train` returned no arrays in this round

    def _get_max_round_size(self) -> int:
        client_count = self.network.client_count
        return min(self.settings.per_round or client_count, client_count)

    def _call_configure_train(
        self, strategy: flower.Strategy, server_round: int, parameters: np.ndarray, clients: list[int]
    ) -> dict[int, Message]:
        """Return the strategy's message for each client that it selects from `clients`. The messages are not sent."""
        clients_by_node_id = {self.network.get_node_id(client): client for client in clients}
        arrays = ArrayRecord({ARRAY_KEY: Array(parameters)})
        grid = cast(Grid, _NodeListGrid(clients_by_node_id))
        with self._isolate_flower_call("configure", server_round):
            messages = list(strategy.configure_train(server_round, arrays, ConfigRecord(), grid))
        if not {message.metadata.dst_node_id for message in messages} <= clients_by_node_id.keys():
            raise InputError("the strategy addresses a node that is not among the Grid's `get_node_ids()`")
        return {clients_by_node_id[message.metadata.dst_node_id]: message for message in messages}

    def _call_aggregate_train(
        self,
        strategy: flower.Strategy,
        server_round: int,
        requests: dict[int, Message],
        updates: list[ClientUpdate],
        weights: np.ndarray,
    ) -> np.ndarray | None:
        """Pass `updates` to the strategy as replies to its `requests`. Return its parameters, if it gives any."""
        weight_key = _get_strategy_attribute(strategy, "weighted_by_key", "num-examples")
        deltas = unwrap_deltas(self.compute_deltas(updates), self.angle_count)
        replies = []
        for update, delta, weight in zip(updates, deltas, weights, strict=True):
            request = requests[update.client]
            [(record_name, request_arrays)] = request.content.array_records.items()
            reply_arrays = ArrayRecord({ARRAY_KEY: Array(self._extract_parameters(request_arrays) + delta)})
            content = RecordDict({record_name: reply_arrays, "metrics": MetricRecord({weight_key: float(weight)})})
            replies.append(Message(content, reply_to=request))
        with self._isolate_flower_call("aggregate", server_round), _freeze_gc():
            aggregated_arrays, _ = strategy.aggregate_train(server_round, replies)
        self._is_model_unchanged = aggregated_arrays is None
        self.record_client_angles(updates)
        return None if aggregated_arrays is None else self._extract_parameters(aggregated_arrays)

    def _extract_parameters(self, record: ArrayRecord) -> np.ndarray:
        """Validate the strategy's `record`, and return its array as float64 of shape (parameter_count,)."""
        arrays = record.to_numpy_ndarrays()
        has_expected_shape = len(arrays) == 1 and arrays[0].shape == self.parameters.shape
        if not has_expected_shape or not (abs(arrays[0]) <= MAX_PARAMETER).all():
            raise InputError(
                f"the strategy must return one array of {len(self.parameters)} parameters within ±{MAX_PARAMETER:g}"
            )
        return arrays[0].astype(float)

    @contextmanager
    def _isolate_flower_call(self, purpose: str, server_round: int) -> Iterator[None]:
        """Seed the global generators, from which Flower samples nodes and noise, and silence its log until exit."""
        logger = logging.getLogger("flwr")
        seed = int(make_rng(self.settings.seed, purpose, server_round).integers(2**32))
        with _GLOBAL_RNG_LOCK:
            log_level = logger.level
            python_rng_state = random.getstate()
            numpy_rng_state = np.random.get_state()
            logger.setLevel(max(log_level, logging.WARNING))
            random.seed(seed)
            np.random.seed(seed)
            try:
                yield
            except (AggregationError, InconsistentMessageReplies) as error:
                raise InputError(f"the strategy cannot use replies of only parameters and a weight: {error}") from None
            finally:
                logger.setLevel(log_level)
                random.setstate(python_rng_state)
                np.random.set_state(numpy_rng_state)

    def redact_round_metrics(self, metrics: RoundMetrics) -> RoundMetrics:
        if not self._is_model_unchanged:
            return metrics
        self._is_model_unchanged = False
        return metrics | {"kept_model": True}


class NamedFlowerStrategy(FlowerStrategyAdapter):
    """Runs an aggregator of `FLOWER_RULES`. Flower's object is rebuilt in each round, so its moments are its state."""

    def __init__(
        self, settings: FederationSettings, network: Network, initial_parameters: np.ndarray, angle_count: int
    ) -> None:
        super().__init__(settings, network, initial_parameters, angle_count)
        self.moments: StrategyState = {}
        round_size = settings.buffer or self._get_max_round_size()
        if settings.aggregator == "bulyan" and round_size < MIN_BULYAN_CLIENTS:
            raise InputError(f"aggregator = 'bulyan' needs {MIN_BULYAN_CLIENTS} clients in a round, not {round_size}")

    def aggregate_train(self, server_round: int, updates: list[ClientUpdate]) -> None:
        if not updates:
            return
        strategy = FLOWER_RULES[self.settings.aggregator](self.settings, len(updates))
        for name, moment in self.moments.items():
            setattr(strategy, name, {ARRAY_KEY: moment})
        clients = [update.client for update in updates]
        requests = self._call_configure_train(strategy, server_round, self.parameters.astype(float), clients)
        is_adaptive = hasattr(strategy, _MOMENT_NAMES[0])
        # The other rules are Byzantine-robust, so they must not trust the clients' weights.
        weights = self.get_weights(updates) if is_adaptive else np.ones(len(updates))
        aggregated = self._call_aggregate_train(strategy, server_round, requests, updates, weights)
        if aggregated is None:
            return
        self.apply_server_update(compute_delta(aggregated, self.parameters, self.angle_count))
        self.moments = {name: getattr(strategy, name)[ARRAY_KEY] for name in _MOMENT_NAMES} if is_adaptive else {}

    def get_state(self) -> StrategyState:
        return super().get_state() | self.moments

    def restore_state(self, state: StrategyState) -> None:
        super().restore_state(state)
        self.moments = {name: state[name] for name in _MOMENT_NAMES if name in state}


class BufferedFlowerStrategy(NamedFlowerStrategy, FedBuff):
    """Runs an aggregator of `FLOWER_RULES` in FedBuff's asynchronous rounds."""


class CustomFlowerStrategy(FlowerStrategyAdapter):
    """Runs the user's Flower Strategy object, which also selects among the round's sampled clients.

    The object may store parameters between rounds, so the angles that it receives are never wrapped.
    """

    def __init__(
        self, settings: FederationSettings, network: Network, initial_parameters: np.ndarray, angle_count: int
    ) -> None:
        super().__init__(settings, network, initial_parameters, angle_count)
        self.strategy = cast(ObjectReference, settings.strategy).target
        self.unwrapped_parameters = initial_parameters.astype(float)
        self._min_client_count = max(_get_strategy_attribute(self.strategy, name, 1) for name in _MIN_NODE_KWARGS)
        self._requests: dict[int, Message] = {}  # the current round's, by client
        round_size = self._get_max_round_size()
        if round_size < self._min_client_count:
            raise InputError(f"the strategy waits for {self._min_client_count} clients, and a round has {round_size}")
        if isinstance(self.strategy, flower.FedXgbBagging | flower.FedXgbCyclic):
            raise InputError(f"{type(self.strategy).__name__} aggregates XGBoost trees, and clients send parameters")
        if not _get_strategy_attribute(self.strategy, "fraction_train", 1):
            raise InputError("the strategy has fraction_train = 0, so no client would train")

    def configure_train(self, server_round: int, busy_clients: Collection[int]) -> Assignment:
        clients = self.sample_clients(server_round, busy_clients)
        self._requests = {}
        if len(clients) >= self._min_client_count:
            self._requests = self._call_configure_train(self.strategy, server_round, self.unwrapped_parameters, clients)
        assignment = self.assign_episodes(sorted(self._requests))
        jobs = {
            client: job._replace(parameters=self._read_request_parameters(self._requests[client]))
            for client, job in assignment.jobs.items()
        }
        return Assignment(jobs, assignment.min_reply_count)

    def _read_request_parameters(self, request: Message) -> np.ndarray:
        """Return the wrapped parameters in the strategy's `request`.

        Raises InputError if the request has configuration that clients would ignore, such as a clipping norm.
        """
        proximal_mu = cast(LearnerSettings, self.settings).proximal
        supported_values = {"server-round": None, "proximal-mu": proximal_mu}  # None allows any value
        for record in request.content.config_records.values():
            for key, value in record.items():
                if key not in supported_values or supported_values[key] not in (None, value):
                    raise InputError(f"the strategy sends clients {key} = {value!r}, which they would ignore")
        array_records = list(request.content.array_records.values())
        if len(array_records) != 1:
            raise InputError(f"the strategy must send each client one ArrayRecord, not {len(array_records)}")
        return apply_delta(self._extract_parameters(array_records[0]), 0, self.angle_count)

    def aggregate_train(self, server_round: int, updates: list[ClientUpdate]) -> None:
        if not updates:
            return
        weights = self.get_weights(updates)
        aggregated = self._call_aggregate_train(self.strategy, server_round, self._requests, updates, weights)
        if aggregated is not None:
            self.unwrapped_parameters = aggregated
            self.parameters = apply_delta(aggregated, 0, self.angle_count)


def _get_strategy_attribute(strategy: object, name: str, default: Any) -> Any:
    """Get an attribute of a Flower strategy or, through its `strategy` attribute, of the one that it wraps."""
    while not hasattr(strategy, name) and hasattr(strategy, "strategy"):
        strategy = strategy.strategy
    return getattr(strategy, name, default)


def select_strategy_class(settings: FederationSettings) -> type[FedAvg]:
    """Select the class that implements the settings `strategy`, `aggregator`, `mode` and `buffer`.

    Args:
        settings: The run's settings.

    Returns:
        FedAvg or a subclass.

    Raises:
        InputError: If `aggregator` is unknown, or `strategy` is neither a Flower Strategy object nor such a class.
    """
    if settings.strategy:
        return guard_strategy_class(_select_custom_strategy_class(settings.strategy), settings.strategy)
    if settings.aggregator in RULES:
        if settings.mode == "local":
            return LocalOnlyStrategy
        return FedBuff if settings.buffer else FedAvg
    if settings.aggregator in FLOWER_RULES:
        adapter_class = BufferedFlowerStrategy if settings.buffer else NamedFlowerStrategy
        return guard_strategy_class(adapter_class, settings.aggregator)
    raise make_unknown_name_error("aggregator", settings.aggregator, [*RULES, *FLOWER_RULES])


def _select_custom_strategy_class(reference: str) -> type[FedAvg]:
    target = reference.target if isinstance(reference, ObjectReference) else None
    _reject_legacy_strategy(target)
    if isinstance(target, flower.Strategy):
        return CustomFlowerStrategy
    if isinstance(target, FedAvg):
        raise InputError(f"strategy takes the class {type(target).__name__}, not an instance: each run creates one")
    if isinstance(target, type):
        if issubclass(target, flower.Strategy):
            raise InputError(f"strategy takes an instance of a Flower Strategy, such as {reference}, not its class")
        # An adapter needs a Flower strategy to call, which these settings cannot then name.
        if issubclass(target, FedAvg) and not issubclass(target, FlowerStrategyAdapter):
            return target
    raise InputError(
        f"strategy = {reference!r} is not a strategy: from Python, give an object of flwr.serverapp.strategy.Strategy, "
        "or the class qrl_fed.server.strategies.FedAvg or a subclass of it; otherwise set aggregator"
    )


def _reject_legacy_strategy(target: object) -> None:
    """Raise InputError if `target`, or a strategy that it wraps, is a class or an object of Flower's legacy API."""
    target_class = target if isinstance(target, type) else type(target)
    legacy_names = [base.__name__ for base in target_class.__mro__ if base.__module__.startswith("flwr.server.")]
    if legacy_names:
        name = next((name for name in legacy_names if hasattr(flower, name)), "Strategy")
        raise InputError(
            f"the strategy {target_class.__name__} uses Flower's legacy API, flwr.server.strategy: "
            f"use `from flwr.serverapp.strategy import {name}`, whose methods are configure_train and aggregate_train"
        )
    if isinstance(target, flower.Strategy):
        _reject_legacy_strategy(getattr(target, "strategy", None))


@contextmanager
def _freeze_gc() -> Iterator[None]:
    """Exempt existing objects from garbage collection, which Flower's Bulyan runs in full once for each reply."""
    gc.collect(1)
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
