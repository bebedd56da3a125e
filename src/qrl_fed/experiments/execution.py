"""Execute planned runs in parallel, on threads or on Ray. A run that raises becomes a failed run."""

import json
import math
from collections.abc import Callable, Generator
from concurrent.futures import Future
from copy import deepcopy
from functools import partial
from queue import SimpleQueue

from qrl_fed.common.errors import InputError
from qrl_fed.common.records import RoundRecord
from qrl_fed.common.workers import open_thread_pool
from qrl_fed.config.fields import make_reference
from qrl_fed.config.registries import TASKS
from qrl_fed.experiments.fingerprint import get_data_digest
from qrl_fed.experiments.plan import FinishedRun, PlannedRun
from qrl_fed.runtime import simulation
from qrl_fed.runtime.ray_engine import map_on_ray
from qrl_fed.runtime.server_setup import RoundCallback, RunOutput, ignore_event

RunRoundCallback = Callable[[PlannedRun, RoundRecord], None]


def execute_runs(runs: list[PlannedRun], on_round: RunRoundCallback) -> Generator[FinishedRun]:
    """Execute runs in parallel, on the engine that they all share.

    Args:
        runs: The runs, in the order in which they should start.
        on_round: Called in the caller's thread with each round of each run. On Ray it is called when the run ends.

    Yields:
        Each run as it ends. Closing the generator stops the remaining runs.
    """
    if not runs:
        return
    if runs[0].config.engine == "ray":
        yield from _execute_on_ray(runs, on_round)
    else:
        yield from _execute_on_threads(runs, on_round)


def _execute_on_ray(runs: list[PlannedRun], on_round: RunRoundCallback) -> Generator[FinishedRun]:
    for run, outcome in map_on_ray(runs[0].config, _execute_run, runs):
        finished_run = _make_failed_run(run, outcome) if isinstance(outcome, Exception) else outcome
        if finished_run.result:
            for record in finished_run.result["rounds"]:
                on_round(run, record)
        yield finished_run


def _execute_on_threads(runs: list[PlannedRun], on_round: RunRoundCallback) -> Generator[FinishedRun]:
    """Give each thread a whole run. If there are more threads than runs, the runs' clients use the remainder."""
    events: SimpleQueue[tuple[PlannedRun, RoundRecord] | Future[FinishedRun]] = SimpleQueue()

    def enqueue_round(run: PlannedRun, record: RoundRecord) -> None:
        events.put((run, record))

    thread_count = runs[0].config.thread_count
    threads_per_run = math.ceil(thread_count / len(runs))
    with open_thread_pool(thread_count) as pool:
        for run in runs:
            future = pool.submit(_execute_run, run, threads_per_run, partial(enqueue_round, run))
            future.add_done_callback(events.put)
        for _ in runs:
            while not isinstance(event := events.get(), Future):
                on_round(*event)
            yield event.result()


def _execute_run(run: PlannedRun, thread_count: int = 1, on_round: RoundCallback = ignore_event) -> FinishedRun:
    config = run.config.model_copy(update={"engine": "local", "ray_address": None, "workers": thread_count})
    try:
        if config.strategy:  # a strategy is stateful, so each run needs a copy
            config = config.model_copy(update={"strategy": make_reference(deepcopy(config.strategy.target))})
        result, policy = simulate_run(run._replace(config=config), on_round)
        result["data"]["digest"] = run.digest
        # The JSON round trip gives the values that a resumed experiment reads, and rejects a non-finite score.
        return FinishedRun(run, json.loads(json.dumps(result, allow_nan=False)), policy.to_bytes())
    except Exception as error:
        return _make_failed_run(run, error)


def simulate_run(run: PlannedRun, on_round: RoundCallback) -> RunOutput:
    """Simulate one run in this process, on the data that its task shares between runs. Nothing is written."""
    is_trial = run.trial is not None
    task = TASKS[run.config.task]
    prepared_data = task.load_shared_data(run.config, run.dataframe, get_data_digest(run.digest), is_trial)
    return simulation.run_simulation(run.config, None, on_round, prepared_data, stored_spec=run.stored_spec)


def _make_failed_run(run: PlannedRun, error: Exception) -> FinishedRun:
    message = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
    return FinishedRun(run, error=" ".join(message.split()))
