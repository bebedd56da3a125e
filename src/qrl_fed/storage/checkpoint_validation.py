"""Validation of a stored checkpoint: its structure when it is read, and its arrays once the model is known."""

from pathlib import Path
from typing import Any

import numpy as np

from qrl_fed.common.errors import InputError
from qrl_fed.common.serialisation import decode_envelope
from qrl_fed.common.validation import attribute_errors_to, check_array, check_fields, check_integer, check_mapping
from qrl_fed.qmodel.spec import ModelSpec
from qrl_fed.storage.checkpoint import OPTIMISER_PREFIX, Checkpoint, PendingRequest
from qrl_fed.storage.migrations import upgrade_checkpoint


def read_checkpoint(file: Path) -> dict[str, Any]:
    """Read and validate `file`, and return its contents in the current format."""
    contents = decode_envelope("checkpoint", file.read_bytes(), file)
    with attribute_errors_to(file):
        try:
            upgraded = upgrade_checkpoint(contents)
        except LookupError, TypeError, ValueError, AttributeError:
            raise InputError("the field 'progress' is not valid") from None
        stored = check_mapping("checkpoint", upgraded, ("config", "spec", "data", "logged"))
        check_mapping("config", stored["config"])
        if not isinstance(stored["data"], str):
            raise InputError("the field 'data' must be a digest string")
        if stored["spec"] is not None:
            ModelSpec.model_validate(stored["spec"])
        logged = check_mapping("logged", stored["logged"], ("rounds", "bytes", "crc32"))
        check_integer("logged.bytes", logged["bytes"], 0)
        check_integer("logged.rounds", logged["rounds"], 1 if logged["bytes"] else 0)  # 0 before round 0 is scored
        check_integer("logged.crc32", logged["crc32"])
        return stored | {"progress": _validate_progress(stored["progress"])}


def _validate_progress(contents: object) -> dict[str, Any]:
    mapping = check_mapping("progress", contents, ("run", "used", "pending", "context", "strategy"))
    progress = check_fields("progress", mapping, Checkpoint, unchecked=("pending", "network", "refit", "rounds"))
    for client, values in check_mapping("progress.pending", progress["pending"]).items():
        check_integer("a client in progress.pending", client)
        _validate_pending_request(f"progress.pending[{client}]", values)
    match progress.get("refit"):
        case None | [bytes(), {"passes": int(), "asked": int(), "clients": int()}]:
            return progress
    raise InputError("progress.refit must be the refitted state and the counts of its clients and passes")


def _validate_pending_request(name: str, values: object) -> None:
    field_names = PendingRequest._fields
    if not isinstance(values, list) or len(values) != len(field_names):
        raise InputError(f"{name} must have the fields {', '.join(field_names)}")
    request = PendingRequest(**check_fields(name, dict(zip(field_names, values, strict=True)), PendingRequest))
    check_integer(f"{name}.round", request.server_round, 1)


def validate_resumed_state(
    checkpoint: Checkpoint,
    initial_state: dict[str, np.ndarray],
    parameter_count: int,
    context_length: int,
    learner_context_length: int = 0,
) -> None:
    """Raise InputError unless `checkpoint` matches the model, the task and a new strategy's `initial_state`."""
    with attribute_errors_to("the checkpoint"):
        state = check_mapping("strategy", checkpoint.strategy, initial_state)
        for name in state.keys() - {"replies", "clients", "own"}:
            if not name.startswith(OPTIMISER_PREFIX):  # the strategy validates those when it restores them
                check_array(f"strategy.{name}", state[name], np.floating, (parameter_count,))
        if "own" in initial_state:
            client_count = len(check_array("strategy.clients", state["clients"], np.int64, (None,), 0))
            shape = (client_count, parameter_count) if client_count else (0,)
            check_array("strategy.own", state["own"], np.floating, shape)
        if "replies" in initial_state and state["replies"].size:
            check_array("strategy.replies", state["replies"], np.floating, (None, initial_state["replies"].shape[1]))
        for client, request in checkpoint.pending.items():
            check_array(f"pending[{client}].vector", request.parameters, np.floating, (parameter_count,))
        task_lengths = [len(request.context) - learner_context_length for request in checkpoint.pending.values()]
        for length in (len(checkpoint.context), *task_lengths):
            if length != context_length:
                raise InputError(f"the task's context must have length {context_length}, not {length}")
