"""Send requests and collect replies. A reply is fully validated before any part of it is used."""

import math
from collections.abc import Callable, Container, Iterable, Set
from typing import Any, NamedTuple

import numpy as np
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid

from qrl_fed.protocol.messages import (
    COUNTER_FIELDS,
    MAX_PARAMETER,
    MEAN_FIELDS,
    RECORD_KEY,
    TRAIN_MESSAGE_TYPE,
    RecordFields,
    TrainReply,
)
from qrl_fed.rl.learner import ReplyCodec
from qrl_fed.server.network import FIRST_NODE_ID, Network

MAX_METRIC = 2**53  # float64 represents every smaller integer exactly
TTL_MARGIN_SECONDS = 12 * 3600  # Flower drops a message after its time to live, which must exceed the timeout


class DecodedReply(NamedTuple):
    """A valid TrainReply, with its parameters decoded as float32 of shape (parameter_count,)."""

    parameters: np.ndarray
    reply: TrainReply


class MessageExchange:
    """Sends messages through a Flower Grid, and tracks those that have no reply yet."""

    def __init__(self, grid: Grid, network: Network) -> None:
        self.grid = grid
        self.network = network
        self._pending_clients: dict[str, int] = {}  # by message id

    def send_requests(
        self, requests: list[dict[str, Any]], timeout_seconds: float, message_type: str = TRAIN_MESSAGE_TYPE
    ) -> None:
        """Send one message for each request.

        Args:
            requests: The fields of each message's record, which include `client` and `round`.
            timeout_seconds: How long the server may wait for the replies.
            message_type: One of the types in `protocol.messages`. It selects the ClientApp's handler.
        """
        if not requests:
            return
        messages = [
            Message(
                RecordDict({RECORD_KEY: ConfigRecord(request)}),
                dst_node_id=self.network.get_node_id(request["client"]),
                message_type=message_type,
                ttl=timeout_seconds + TTL_MARGIN_SECONDS,
                group_id=str(request["round"]),
            )
            for request in requests
        ]
        for message_id, request in zip(self.grid.push_messages(messages), requests, strict=True):
            if message_id:
                self._pending_clients[message_id] = request["client"]

    def collect_replies[T](
        self, min_reply_count: int, deadline: float, decode: Callable[[Message], T]
    ) -> tuple[dict[int, T], dict[int, str]]:
        """Wait until there are enough valid replies, no request is pending, or the deadline passes.

        Args:
            min_reply_count: The number of valid replies to wait for.
            deadline: A time on the network's clock, in seconds.
            decode: Validates and decodes a reply. It raises ValueError with the reason to reject one.

        Returns:
            The decoded replies, and the reasons for the rejected ones. Both are keyed and sorted by client.
        """
        return self.collect_client_replies(min_reply_count, deadline, lambda _, message: decode(message))

    def collect_client_replies[T](
        self, min_reply_count: int, deadline: float, decode: Callable[[int, Message], T]
    ) -> tuple[dict[int, T], dict[int, str]]:
        """Do as `collect_replies`, with a `decode` that also takes the index of the client."""
        replies = {}
        rejection_reasons = {}
        while self._pending_clients:
            for message in list(self.grid.pull_messages(self._pending_clients.keys())):
                # The SuperLink sends the error for a dead node, so src_node_id does not identify the client.
                client = self._pending_clients.pop(message.metadata.reply_to_message_id, None)
                if client is None or message.metadata.src_node_id < FIRST_NODE_ID:  # a dead node counts as late
                    continue
                self.network.record_reply(client)
                try:
                    replies[client] = decode(client, message)
                except ValueError as error:
                    rejection_reasons[client] = str(error)
            if len(replies) >= min_reply_count:
                break
            if self.network.get_time() >= deadline:
                self.expire_messages(set(self._pending_clients.values()))
            if not self._pending_clients or not self.network.wait_for_activity(deadline):
                break
        return dict(sorted(replies.items())), dict(sorted(rejection_reasons.items()))

    def expire_messages(self, clients: Set[int]) -> None:
        """Stop waiting for `clients`, and record a timeout for each one whose request was still pending."""
        pending_clients = set(self._pending_clients.values())
        for client in sorted(pending_clients & clients):
            self.network.record_timeout(client)
        self.cancel_all_except(pending_clients - clients)

    def cancel_all_except(self, clients: Container[int]) -> None:
        """Stop waiting for every client that is not in `clients`, and ignore its reply if one arrives."""
        self._pending_clients = {
            message_id: client for message_id, client in self._pending_clients.items() if client in clients
        }


def read_record(message: Message, expected_keys: Iterable[str]) -> RecordFields:
    """Return a reply's only ConfigRecord. Raises ValueError if the reply is an error, or has other keys."""
    if message.has_error():
        raise ValueError("failed")
    record = message.content.config_records.get(RECORD_KEY)
    if record is None or len(message.content) != 1 or set(record) != set(expected_keys):
        raise ValueError("malformed")
    return record


def decode_train_reply(message: Message, codec: ReplyCodec) -> DecodedReply:
    """Validate and decode the reply to a `train` message.

    Args:
        message: The client's reply.
        codec: The codec of the reply's parameters.

    Returns:
        The reply and its decoded parameters.

    Raises:
        ValueError: If the reply is invalid. The text is stored in the round's record, and quotes none of the reply.
    """
    record = read_record(message, TrainReply._fields)
    reply = TrainReply(**record)
    if not all(type(record[name]) is int and 0 <= record[name] < MAX_METRIC for name in COUNTER_FIELDS):
        raise ValueError("malformed")
    if not all(type(record[name]) is float for name in MEAN_FIELDS):
        raise ValueError("malformed")
    if type(reply.weight) not in (int, float) or not 0 < reply.weight < math.inf:
        raise ValueError("bad weight")
    parameters = codec.decode(reply.parameters)
    if np.abs(parameters).max() > MAX_PARAMETER or not all(abs(record[name]) < MAX_METRIC for name in MEAN_FIELDS):
        raise ValueError("out of range")
    return DecodedReply(parameters, reply)
