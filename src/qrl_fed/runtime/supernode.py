"""The ClientApp of an unmodified `flower-supernode`, which trains only on the data that its `--node-config` names.

Flower starts a process for each message, so the data is loaded only for a message that needs it.
"""

import shlex
import sys
import traceback
from collections.abc import MutableMapping
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
from flwr.app import ConfigRecord, Context, Error, Message, UserConfig

from qrl_fed.client.client_app import ClientContext, make_client_app
from qrl_fed.client.store import ClientStateStore
from qrl_fed.common.errors import InputError
from qrl_fed.config import build_backend_overrides, mark_user_settings, parse_assignments
from qrl_fed.protocol.messages import RECORD_KEY, RunSetup
from qrl_fed.protocol.task import ClientData, ClientTask
from qrl_fed.qmodel.model import Model
from qrl_fed.runtime.devices.client import open_device_data
from qrl_fed.runtime.engines import MappingStore

FAILURE_REASON = "see the SuperNode's output"  # sent instead of the cause, which may quote the node's files


class SuperNodeStore(MappingStore):
    """Stores the client's state in Flower's Context, and its contributions in a file that survives a restart."""

    def get_contributions(self, client: int) -> list[bytes]:
        with closing(_open_contribution_store()) as store:
            return store.get_contributions(client)

    def add_contribution(self, client: int, record: bytes) -> None:
        with closing(_open_contribution_store()) as store:
            store.add_contribution(client, record)
            store.commit()


def _open_contribution_store() -> ClientStateStore:
    return ClientStateStore(platformdirs.user_state_path("qrl-fed", ensure_exists=True) / "contributions.sqlite")


def get_node_state(context: Context) -> MutableMapping[str, Any]:
    """Return the record in Flower's Context that holds the client's state, creating it if necessary."""
    return context.state.config_records.setdefault(RECORD_KEY, ConfigRecord())


def parse_settings(text: str) -> dict[str, Any]:
    """Parse space-separated KEY=VALUE pairs, with shell quoting. Raise InputError if `text` is malformed."""
    try:
        assignments = shlex.split(text)
    except ValueError as error:
        raise InputError(f"settings = {text!r} is not a list of KEY=VALUE pairs: {error}") from None
    return parse_assignments(assignments)


def handle_supernode_message(message: Message, context: Context) -> Message:
    """Run the ClientApp. Exceptions are caught and printed locally, or Flower would send their text to the server."""
    try:
        reply = make_client_app(_build_client_context)(message, context)
    except InputError as error:
        _print_to_stderr(f"error: {error}")
    except Exception:
        traceback.print_exc()
    else:
        if reply.has_error():
            _print_to_stderr(str(reply.error.reason))
        return reply
    return Message(Error(0, FAILURE_REASON), reply_to=message)


def _build_client_context(context: Context) -> ClientContext:
    node_config = context.node_config
    _check_node_config(node_config)
    settings = parse_settings(str(node_config.get("settings", "")))
    settings |= {key: node_config[key] for key in ("data", "env") if node_config.get(key)}

    def load_client_data() -> ClientData:
        return open_device_data(mark_user_settings(settings), _print_to_stderr)

    def open_task(client: int, setup: RunSetup, model: Model) -> ClientTask:
        return load_client_data().open_task(client, setup, model)

    def compute_sums(client: int, query: bytes) -> np.ndarray:
        return load_client_data().compute_sums(client, query)

    store = SuperNodeStore(get_node_state(context))
    return ClientContext(
        open_task,
        store,
        compute_sums=compute_sums if node_config.get("share-centres") else None,
        backend_overrides=build_backend_overrides(settings),
    )


def _check_node_config(node_config: UserConfig) -> None:
    """Validate `data`, `env` and `share-centres`. Unknown keys are ignored, since a SuperNode may run other apps."""
    data = node_config.get("data")
    share_centres = node_config.get("share-centres", False)
    if bool(data) == bool(node_config.get("env")):
        raise InputError("""--node-config takes either data="PATH", this node's GPS logs, or env="ID\"""")
    if data and not Path(str(data)).is_absolute():
        raise InputError(f"data in --node-config must be an absolute path, not {data!r}")
    if not isinstance(share_centres, bool):
        raise InputError(f"share-centres in --node-config must be true or false, without quotes, not {share_centres!r}")
    if share_centres and not data:
        raise InputError("share-centres in --node-config needs data: a Gymnasium environment has no centres")


def _print_to_stderr(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
