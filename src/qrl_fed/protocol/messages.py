"""The messages between the server and a client. No reply contains a position or a timestamp.

A message has one ConfigRecord, whose keys are the fields of a named tuple below. Flower routes it by its type:

    message_type    request                              reply
    train           TrainRequest                         TrainReply
    train.secure    TrainRequest, `stage` and `body`     `body`: two public keys
    query.sums      SecAggRequest                        `body`: two public keys
    query.secagg    SecAggRequest                        `body`: the result of the stage
"""

import operator
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from qrl_fed.common.errors import InputError
from qrl_fed.common.serialisation import decode_envelope, encode_envelope, unpack_value
from qrl_fed.common.validation import (
    attribute_errors_to,
    check_array,
    check_fields,
    check_integer,
    check_mapping,
    check_number,
    describe_error,
    describe_value,
)
from qrl_fed.config.groups import BackendSettings, LearnerSettings
from qrl_fed.protocol.client_backends import ClientBackend
from qrl_fed.qmodel.codec import Codec, wrap_angles
from qrl_fed.qmodel.spec import ModelSpec

RECORD_KEY = "qrl"  # the name of a message's only ConfigRecord
VERSION = version("qrl-fed")
MAX_PARAMETER = 1e6  # a larger magnitude could overflow the policy's arithmetic
MAX_EPISODES = 1_000_000  # in one request; it equals the upper bound of the `episodes` setting
_VERSION_MISMATCH = "the server runs qrl-fed {} and this client {}: install the same version on both"

SECURE_ACTION = "secure"  # train, and start a secure sum of the reply
SUMS_ACTION = "sums"  # compute a task's local sums, and start a secure sum of them
SECAGG_ACTION = "secagg"  # run one stage of the secure sum in progress

# "train" and "query" are the values of Flower's `MessageType`. It is not imported, since policies need no Flower.
TRAIN_MESSAGE_TYPE = "train"
SECURE_TRAIN_MESSAGE_TYPE = f"train.{SECURE_ACTION}"
TRAINING_MESSAGE_TYPES = (TRAIN_MESSAGE_TYPE, SECURE_TRAIN_MESSAGE_TYPE)
SUMS_MESSAGE_TYPE = f"query.{SUMS_ACTION}"
SECAGG_MESSAGE_TYPE = f"query.{SECAGG_ACTION}"

RecordFields = Mapping[str, Any]  # the contents of a ConfigRecord, before validation


class RunSetup(BaseModel):
    """The run configuration, sent with a client's first training request and again after a client error."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    task: str  # a name in TASKS
    spec: ModelSpec
    backend: BackendSettings
    learner: LearnerSettings
    task_payload: bytes  # `ServerTask.task_payload`
    critic: bytes = b""  # the output of `pretrain_critic`: a client's initial critic and gradient scale
    counts: bool  # whether a reply may contain a weight and metrics as well as the parameters
    # These two are sent only if they are set. Client n has the back end at index n modulo their count.
    client_backends: tuple[ClientBackend, ...] = Field(default=(), exclude_if=operator.not_)
    personalisation_rounds: int = Field(default=0, ge=0, le=MAX_EPISODES, exclude_if=operator.not_)

    def to_bytes(self) -> bytes:
        return encode_envelope("setup", self.model_dump() | {"version": VERSION})


def decode_setup(data: bytes, origin: object) -> RunSetup:
    """Decode and validate the output of `RunSetup.to_bytes`.

    Args:
        data: The encoded setup.
        origin: The source of `data`, for error messages.

    Returns:
        The run's setup.

    Raises:
        InputError: If `data` is invalid, or comes from another version of qrl-fed.
    """
    raw_setup = decode_envelope("setup", data, origin, any_format=True)
    with attribute_errors_to(origin):
        fields = check_mapping("setup", raw_setup)
        server_version = fields.pop("version", None)
        if not (isinstance(server_version, str) and server_version.isprintable()):
            raise InputError(f"version must be a string, not {describe_value(server_version)}")
    if server_version != VERSION:
        raise InputError(_VERSION_MISMATCH.format(server_version, VERSION))
    try:
        return RunSetup.model_validate(fields)
    except ValidationError as error:
        if any(detail["type"] == "extra_forbidden" for detail in error.errors()):
            raise InputError(_VERSION_MISMATCH.format(f"{server_version} of another commit", VERSION)) from None
        raise InputError(f"{origin} is damaged: {describe_error(error)}") from None


class TrainRequest(NamedTuple):
    """A request that one client train for one round. The field names are the record's keys."""

    run: str  # the run's id, under which the client stores its state
    client: int  # the client's index, from 0
    round: int
    after: int  # the last round whose reply the server accepted, or 0; the client continues from that round's state
    episodes: int  # the number of episodes to train for
    context: list[float]  # `ServerTask.context`, then the learner's `TrainingJob.context`
    parameters: bytes  # encoded by the model's Codec
    setup: bytes  # an encoded RunSetup, or empty if the client already has it


def validate_setup_fields(fields: RecordFields) -> None:
    """Raise InputError unless `run` and `setup` are valid. Every version of qrl-fed sends these two fields."""
    if not isinstance(fields.get("run"), str):
        raise InputError(f"request.run must be a string, not {describe_value(fields.get('run'))}")
    if not isinstance(fields.get("setup"), bytes):
        raise InputError(f"request.setup must be bytes, not {describe_value(fields.get('setup'))}")


def decode_train_request(fields: RecordFields, codec: Codec) -> TrainRequest:
    """Validate the record of a `train` or `train.secure` message.

    Args:
        fields: The record. Keys that are not fields of TrainRequest are ignored.
        codec: The codec of the run's model.

    Returns:
        The request.

    Raises:
        InputError: If a field is missing or invalid, or the parameters do not fit `codec`.
    """
    request_fields = {name: fields[name] for name in TrainRequest._fields if name in fields}
    request = TrainRequest(**check_fields("request", request_fields, TrainRequest))
    check_integer("request.client", request.client)
    check_integer("request.round", request.round, 1)
    check_integer("request.after", request.after)
    check_integer("request.episodes", request.episodes, 1, MAX_EPISODES)
    try:
        parameters = codec.decode(request.parameters)
    except ValueError as error:
        raise InputError(f"request.parameters must encode {codec.parameter_count} finite parameters: {error}") from None
    check_array("request.parameters", parameters, np.float32, (codec.parameter_count,))
    return request


def decode_max_weight(fields: RecordFields) -> float:
    """Return the `max_weight` setting from the `body` of a `train.secure` message, or raise InputError."""
    max_weight = unpack_value(fields.get("body", b""))
    check_number("a secure request's max_weight", max_weight, 0)
    return max_weight


class TrainReply(NamedTuple):
    """A client's reply to a `train` message. The field names are the record's keys."""

    parameters: bytes  # encoded by the model's Codec, or by the learner's ReplyCodec
    weight: float = 1.0  # the amount of local data
    steps: int = 0  # environment steps
    updates: int = 0  # optimiser steps
    circuits: int = 0  # evaluations of the model
    shots: int = 0
    episode_return: float = 0.0  # the mean over the episodes
    loss: float = 0.0  # the mean over the updates


COUNTER_FIELDS = ("steps", "updates", "circuits", "shots")  # the metrics that the server sums over clients
MEAN_FIELDS = ("episode_return", "loss")  # the metrics that the server averages over clients
METRIC_FIELDS = (*COUNTER_FIELDS, *MEAN_FIELDS)


class SecAggRequest(NamedTuple):
    """A request for one stage of a secure sum. The field names are the record's keys."""

    run: str
    client: int
    round: int  # before the first round, the number of the attempt at a refit pass
    stage: str  # "sums" starts a sum; "share", "mask" and "unmask" follow in that order; "keys" restarts it
    body: bytes


def decode_secagg_request(fields: RecordFields) -> SecAggRequest:
    """Validate the record of a `query.sums` or `query.secagg` message. Raises InputError if it is invalid."""
    request = SecAggRequest(**check_fields("request", fields, SecAggRequest))
    check_integer("request.client", request.client)
    return request


def to_summands(reply: TrainReply, received_parameters: np.ndarray, codec: Codec, max_weight: float) -> np.ndarray:
    """Convert a reply to values that can be summed over clients.

    Args:
        reply: The client's reply.
        received_parameters: The parameters that the client started from, float32 of shape (parameter_count,).
        codec: The codec of the run's model.
        max_weight: The upper bound on the client's weight.

    Returns:
        float64 of shape (7 + angle_count + parameter_count,): the weight, the `METRIC_FIELDS`, the weighted cosine and
        sine of each angle's delta, and the weighted deltas of the other parameters.

    Raises:
        ValueError: If the server would reject the reply's parameters.
    """
    parameters = codec.decode(reply.parameters)
    if abs(parameters).max() > MAX_PARAMETER:
        raise ValueError("out of range")
    # Round the wrapped angles to float32, as a run without secure aggregation does, so that both give the same bits.
    parameters[: codec.angle_count] = wrap_angles(parameters[: codec.angle_count].astype(float))
    angle_deltas, linear_deltas = np.split(parameters.astype(float) - received_parameters, [codec.angle_count])
    # A max_weight below 1 makes all weights equal, as 1 does, but would lose precision in fixed point.
    weight = max(min(reply.weight, max_weight), 1)
    metrics = [getattr(reply, name) for name in METRIC_FIELDS]
    cosines_and_sines = np.exp(1j * angle_deltas).view(float)
    return np.concatenate([[weight, *metrics], weight * cosines_and_sines, weight * linear_deltas])
