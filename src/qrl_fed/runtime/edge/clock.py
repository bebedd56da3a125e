"""A discrete-event simulation of the network. Clients train immediately, and replies are queued by arrival time."""

import heapq
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import Any, NamedTuple

import msgpack
import numpy as np
from flwr.app import Message

from qrl_fed.client.client_app import get_record
from qrl_fed.common.errors import make_unknown_name_error
from qrl_fed.common.records import RoundMetrics
from qrl_fed.common.rng import make_rng
from qrl_fed.config import Config
from qrl_fed.config.groups import EdgeSettings
from qrl_fed.protocol.messages import TRAINING_MESSAGE_TYPES, RecordFields
from qrl_fed.runtime.edge import hardware
from qrl_fed.runtime.edge.availability import Availability
from qrl_fed.runtime.edge.evaluation_cost import EvaluationCost
from qrl_fed.runtime.edge.hardware import Cost, assign_by_share, get_compute_cost, sample_transfer_cost
from qrl_fed.runtime.grid import Engine, LocalGrid
from qrl_fed.server.network import Network


def check_hardware_names(settings: EdgeSettings) -> None:
    """Raise InputError if `settings.devices` or `settings.links` has a name that is not in `DEVICES` or `LINKS`."""
    for name in settings.devices:
        if name not in hardware.DEVICES:
            raise make_unknown_name_error("device class", name, hardware.DEVICES)
    for name in settings.links:
        if name not in hardware.LINKS:
            raise make_unknown_name_error("link", name, hardware.LINKS)


class _DeliveredRequest(NamedTuple):
    message: Message
    download_seconds: float
    rng: np.random.Generator  # also samples the reply's retransmissions


class _InFlightReply(NamedTuple):
    arrival_time: float
    request_id: str  # is unique, so the heap never compares two messages
    reply: Message


class EdgeNetwork(Network):
    """Simulates the time, bytes and energy of each request, and which replies are lost or late.

    A request's outcome depends only on the seed, its client, its round and that round's start time.
    """

    def __init__(
        self,
        config: Config,
        client_count: int,
        evaluation_costs: Sequence[EvaluationCost],
        count_evaluations: Callable[[RecordFields], int],
        max_request_age_seconds: float,
        availability: Availability | None,
    ) -> None:
        """Assign a device class and a link to each client.

        Args:
            config: The run's settings.
            client_count: The number of clients.
            evaluation_costs: The cost of one evaluation of the model. Client n has index n modulo their count.
            count_evaluations: Returns the model evaluations that a client made for a training request. It is called
                only if the reply has no such count.
            max_request_age_seconds: For how long after its round's start a request can remain pending, once the
                round has closed. It is 0 if rounds are synchronous.
            availability: When each client is online, or None if all always are.

        Raises:
            InputError: If `config` names an unknown device class or link.
        """
        super().__init__(client_count)
        check_hardware_names(config)
        self._config = config
        self._evaluation_costs = evaluation_costs
        self._count_evaluations = count_evaluations
        self._max_request_age_seconds = max_request_age_seconds
        self._availability = availability

        self._device_names = _assign_hardware_names(config.devices, client_count, make_rng(config.seed, "devices"))
        self._link_names = _assign_hardware_names(config.links, client_count, make_rng(config.seed, "links"))
        self._devices = [hardware.DEVICES[name] if name else hardware.INSTANT_DEVICE for name in self._device_names]
        self._links = [hardware.LINKS[name] if name else hardware.INSTANT_LINK for name in self._link_names]

        self._time = 0.0
        self._last_closed_round = 0
        self._round_start_times: dict[int, float] = {}  # of the rounds that may still have pending requests
        self._in_flight_replies: list[_InFlightReply] = []  # a min-heap
        self._late_reasons: dict[int, str] = {}  # by client, what to report if its latest reply is missing
        self._round_bytes = 0
        self._round_joules = 0.0

    def get_online_clients(self, wait: bool = True) -> Iterable[int]:
        """Start a round: advance the clock until `interval` has passed and, with `wait`, a client is online."""
        if self._last_closed_round:
            previous_start_time = self._round_start_times[self._last_closed_round]
            self._time = max(self._time, previous_start_time + self._config.interval)
        clients: Iterable[int] = super().get_online_clients()
        if self._availability:
            self._time, clients = self._availability.find_online_clients(self._time, wait)
        self._round_start_times[self._last_closed_round + 1] = self._time
        return clients

    def get_time(self) -> float:
        return self._time

    def wait_for_activity(self, until: float) -> bool:
        if self._in_flight_replies:
            self._time = min(self._in_flight_replies[0].arrival_time, until)
        else:
            self._time = until
        return True

    def sleep_until(self, until: float) -> None:
        self._time = max(self._time, until)

    def transmit_messages(self, messages: list[Message], engine: Engine) -> None:
        """Deliver the requests, run `engine` on those whose clients do not drop out, and schedule the replies."""
        deliveries = [delivery for message in messages if (delivery := self._deliver_request(message))]
        replies = engine([delivery.message for delivery in deliveries])
        for delivery, reply in zip(deliveries, replies, strict=True):
            self._schedule_reply(delivery, reply)

    def _deliver_request(self, message: Message) -> _DeliveredRequest | None:
        """Record the cost of downloading `message`. Return None if its client drops out."""
        request = get_record(message)
        client = request["client"]
        stage = request.get("stage", "train")
        purpose = "edge" if stage == "train" else f"edge {stage}"
        rng = make_rng(self._config.seed, purpose, client, request["round"])
        # A client can drop out only in a secure sum's first stage, so that `dropout` is the probability per sum.
        drops_out = rng.random() < self._config.dropout and stage in ("train", "sums")
        link = self._links[client]
        download_cost = sample_transfer_cost(link, link.downlink, _count_payload_bytes(request), rng)
        self._record_cost(request, download_cost)
        if drops_out:
            self._late_reasons[client] = "dropped out"
            return None
        return _DeliveredRequest(message, download_cost.seconds, rng)

    def _schedule_reply(self, delivery: _DeliveredRequest, reply: Message) -> None:
        """Queue `reply` for its arrival time, unless its client goes offline before then."""
        request = get_record(delivery.message)
        client = request["client"]
        reply_record = {} if reply.has_error() else get_record(reply)
        round_trip_seconds = delivery.download_seconds + self._simulate_reply(
            delivery.message, reply_record, delivery.rng
        )
        if "stage" in request:
            # Each stage of a secure sum is sent when the previous one ends.
            round_start_time = self._round_start_times[self._last_closed_round + 1]
            send_time = self._time
        else:
            round_start_time = self._round_start_times[request["round"]]
            send_time = round_start_time
        if self._availability:
            online_seconds = self._availability.get_remaining_online_seconds(client, round_start_time)
            if send_time - round_start_time + round_trip_seconds > online_seconds:
                self._late_reasons[client] = "went offline"
                return
        request_id = delivery.message.metadata.message_id
        heapq.heappush(self._in_flight_replies, _InFlightReply(send_time + round_trip_seconds, request_id, reply))
        self._late_reasons[client] = "too slow" if round_trip_seconds > self._config.deadline else "not waited for"

    def _simulate_reply(self, message: Message, reply_record: RecordFields, rng: np.random.Generator) -> float:
        """Record the costs of training and of uploading the reply, and return their total duration in seconds."""
        request = get_record(message)
        client = request["client"]
        evaluation_count = 0
        if message.metadata.message_type in TRAINING_MESSAGE_TYPES:
            # A reply has no counts under differential privacy or secure aggregation.
            evaluation_count = reply_record.get("circuits") or self._count_evaluations(request)
        evaluation_cost = self._evaluation_costs[client % len(self._evaluation_costs)]
        shot_count = reply_record.get("shots") or evaluation_count * evaluation_cost.shot_count
        flop_count = evaluation_count * evaluation_cost.state_flops + shot_count * evaluation_cost.shot_flops
        compute_cost = get_compute_cost(self._devices[client], flop_count)
        link = self._links[client]
        upload_cost = sample_transfer_cost(link, link.uplink, _count_payload_bytes(reply_record), rng)
        self._record_cost(request, compute_cost)
        self._record_cost(request, upload_cost)
        return compute_cost.seconds + upload_cost.seconds

    def _record_cost(self, request: RecordFields, cost: Cost) -> None:
        # A resumed run resends the pending requests of closed rounds, whose costs are already recorded.
        if request["round"] > self._last_closed_round:
            self._round_bytes += cost.bytes
            self._round_joules += cost.joules

    def pop_arrived_replies(self) -> list[Message]:
        """Remove and return the replies that have arrived by the current time, in order of arrival."""
        replies = []
        while self._in_flight_replies and self._in_flight_replies[0].arrival_time <= self._time:
            replies.append(heapq.heappop(self._in_flight_replies).reply)
        return replies

    def explain_late_clients(self, late: list[int]) -> RoundMetrics:
        return {"why_late": [[self._describe_hardware(client), self._late_reasons[client]] for client in late]}

    def _describe_hardware(self, client: int) -> str:
        """Return a label such as "pi-4 on lte". A device class or link that the run does not set is omitted."""
        names = (self._device_names[client], self._link_names[client])
        return " on ".join(name for name in names if name)

    def close_round(self) -> RoundMetrics:
        metrics: RoundMetrics = {"clock_seconds": self._time, "bytes": self._round_bytes, "joules": self._round_joules}
        self._last_closed_round += 1
        self._round_bytes = 0
        self._round_joules = 0.0
        self._round_start_times = {
            server_round: start_time
            for server_round, start_time in self._round_start_times.items()
            if server_round == self._last_closed_round or start_time + self._max_request_age_seconds > self._time
        }
        return metrics

    def get_state(self) -> object:
        # The costs are nonzero only in the checkpoint of round 0, because those of a refit count towards round 1.
        return self._time, self._last_closed_round, self._round_start_times, self._round_bytes, self._round_joules

    def restore_state(self, state: Any) -> None:
        self._time, self._last_closed_round, self._round_start_times, *costs = state
        self._round_bytes, self._round_joules = costs or (0, 0.0)  # older checkpoints store no costs


class EdgeGrid(LocalGrid):
    """A `LocalGrid` whose replies become available at their simulated arrival times."""

    network: EdgeNetwork

    def _deliver_messages(self, messages: list[Message]) -> None:
        self.network.transmit_messages(messages, self.engine)

    def _pop_replies(self, message_ids: Iterable[str]) -> list[Message]:
        """Return the replies to `message_ids` that have arrived. Any other reply that has arrived is discarded."""
        pending_ids = message_ids if isinstance(message_ids, Set) else set(message_ids)
        replies = self.network.pop_arrived_replies()
        return [reply for reply in replies if reply.metadata.reply_to_message_id in pending_ids]


def _assign_hardware_names(shares: Mapping[str, float], client_count: int, rng: np.random.Generator) -> list[str]:
    """Assign each client one of the names in `shares`, or "" if there are none."""
    sorted_shares = sorted(shares.items())  # so that the order in which the user wrote them has no effect
    return assign_by_share(sorted_shares or [("", 1)], client_count, rng)


def _count_payload_bytes(record: RecordFields) -> int:
    """Return the size of a record's values as a msgpack array. The fields have a fixed order, so need no names."""
    return len(msgpack.packb(list(record.values())))
