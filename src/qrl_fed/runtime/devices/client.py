"""`qrl-fed client`: runs the ClientApp on one device's local data and stored state."""

import time
from collections.abc import Mapping
from contextlib import closing

from flwr.app import Context, Message

from qrl_fed.client.client_app import ClientContext, ClientTaskFactory, get_record, make_client_app
from qrl_fed.client.store import ClientStateStore
from qrl_fed.config import select_default_task
from qrl_fed.config.groups.clients import OVERRIDE_KEYS, BackendOverrides
from qrl_fed.config.registries import TASKS
from qrl_fed.jit import notify_on_compile
from qrl_fed.protocol.task import ClientData, LocalSumsFunction, Logger
from qrl_fed.runtime.devices.fleet import FleetDirectory
from qrl_fed.runtime.devices.node import run_node

STATE_FILE = "state.sqlite"


def open_device_data(settings: Mapping[str, object], log: Logger) -> ClientData:
    """Load a device's local data, for the task that the device's `settings` select."""
    task_settings = {key: value for key, value in settings.items() if key not in OVERRIDE_KEYS}
    task_name = str(task_settings.pop("task", select_default_task(settings)))
    TASKS.check_name(task_name)
    return TASKS[task_name].open_device(task_settings, log)


def run_client(
    device_directory: FleetDirectory,
    open_task: ClientTaskFactory,
    log: Logger,
    compute_sums: LocalSumsFunction | None = None,
    backend_overrides: BackendOverrides | None = None,
) -> None:
    """Handle the server's requests on this device until the process is interrupted.

    Args:
        device_directory: The device's directory, which also stores its client state.
        open_task: Builds the client's side of the task for each training request.
        log: Receives progress messages.
        compute_sums: Computes the device's summands for refitting, or None if its owner does not share them.
        backend_overrides: The device's own noise, shots and mitigation, which replace the server's.

    Raises:
        InputError: If the server rejects the device's key, or another client is running on `device_directory`.
    """
    with closing(ClientStateStore(device_directory.path / STATE_FILE)) as store:
        client_context = ClientContext(open_task, store, compute_sums=compute_sums, backend_overrides=backend_overrides)
        client_app = make_client_app(lambda _: client_context)

        def handle_request(request: Message, context: Context) -> Message:
            start_time = time.perf_counter()
            with notify_on_compile(log):
                reply = client_app(request, context)
            store.commit()  # the state must be durable before the server can accept the reply
            _log_outcome(request, reply, time.perf_counter() - start_time, log)
            return reply

        run_node(device_directory, handle_request, log)


def _log_outcome(request: Message, reply: Message, elapsed_seconds: float, log: Logger) -> None:
    """Log the reason for an error reply, or the duration of training or of computing sums."""
    record = get_record(request)
    stage = record.get("stage", "train")
    if reply.has_error():
        outcome = reply.error.reason
    elif stage == "train":
        outcome = f"trained in {elapsed_seconds:.2f} s"
    elif stage == "sums":
        outcome = f"sums for the centres computed in {elapsed_seconds:.2f} s, to be sent masked"
    else:
        outcome = None  # the later stages of secure aggregation are not logged
    if outcome:
        round_label = "pass" if stage == "sums" else "round"
        log(f"{round_label} {record['round']!r}: {outcome}")
