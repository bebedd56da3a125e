"""The task interface: everything that the runtime, experiments and reports need to know about what is learned.

A `Task` is registered in `config.registries.TASKS`. It creates one `ServerTask` for a run, and a `ClientData` from
which each client gets a `ClientTask` for each training request.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import numpy as np

from qrl_fed.common.errors import InputError
from qrl_fed.common.records import LoadSummary, Participation, Result, Score, TaskResults
from qrl_fed.common.workers import MapFunction
from qrl_fed.config import Config
from qrl_fed.config.fields import Constraint
from qrl_fed.config.registries import TASKS
from qrl_fed.protocol.messages import RunSetup
from qrl_fed.protocol.presenter import TaskPresenter
from qrl_fed.protocol.scoring import ScoringOutcome, ScoringRequest
from qrl_fed.qmodel.backends.cost_estimate import JobGroup
from qrl_fed.qmodel.model import Model
from qrl_fed.qmodel.spec import ModelSpec
from qrl_fed.rl.environment import Environment
from qrl_fed.storage.policy import Policy
from qrl_fed.storage.stored_policy import StoredPolicy

Logger = Callable[[str], None]
# (client index, query) -> that client's summands, float64 [size]
LocalSumsFunction = Callable[[int, bytes], np.ndarray]
# (query, size) -> the clients' total, float64 [size], or None if the secure sum failed
SecureSumFunction = Callable[[bytes, int], np.ndarray | None]
# (model, parameters, round) -> the task's metric on one client's held-out data, or None if it is undefined there
ClientScorer = Callable[[Model, np.ndarray, int], float | None]


class ClientTask(Protocol):
    """One client's side of a task, built from the task payload and the client's local data."""

    @property
    def weight(self) -> float:
        """The amount of local data, which is the client's weight in the average."""

    @property
    def reward_scale(self) -> float:
        """The factor by which the environment multiplies its rewards before the learner sees them."""

    def make_environment(self, episodes: range, context: list[float]) -> tuple[Environment, int]:
        """Build the environment for one round.

        Args:
            episodes: The client's episode numbers, which continue across rounds.
            context: `ServerTask.context` at the start of the round.

        Returns:
            An environment that numbers those episodes from 0, and an upper bound on their total step count.
        """


class ClientData(Protocol):
    """The local data of one device, or of all the clients of a simulation."""

    def open_task(self, client: int, setup: RunSetup, model: Model) -> ClientTask:
        """Build a client's side of the task.

        Args:
            client: The client's index, from 0.
            setup: The run's setup, which holds the task payload.
            model: The model that the client trains.

        Returns:
            The client's side of the task.

        Raises:
            InputError: If the local data cannot serve this run.
        """

    def compute_sums(self, client: int, query: bytes) -> np.ndarray:
        """Compute a client's summands for a `RefittableTask`. They leave the client only masked.

        Args:
            client: The client's index, from 0.
            query: What `RefittableTask.refit` passed to its `compute_secure_sum`.

        Returns:
            float64 of shape (size,).

        Raises:
            InputError: If `query` is invalid, or the task cannot be refitted.
        """
        raise InputError("this task has no secure sums before the first round")


class Workload(NamedTuple):
    """A task's share of the estimate of an external back end's jobs."""

    evaluation_jobs: list[JobGroup]  # of the whole run, apart from training
    episode_steps: int  # of one training episode
    episode_basis: str  # what `episode_steps` is, such as "the mean"


class ServerTask(Protocol):
    """The server's side of a task, for one run.

    Attributes:
        model: The model to train. Its feature scales may have been fitted to the server's data.
        context: Numbers that are sent with each training request. `evaluate` may replace them, and checkpoints
            store them.
    """

    model: Model
    context: list[float]

    @property
    def task_payload(self) -> bytes:
        """A msgpack map that clients receive with the run's setup, and that the policy file stores."""

    @property
    def digest(self) -> str:
        """A digest of the data that determines the run, so that a checkpoint is never resumed on other data."""

    def evaluate(self, policies: list[np.ndarray], server_round: int) -> list[Score]:
        """Score greedy policies on the server's data.

        Args:
            policies: Parameters, each float32 of shape (parameter_count,). The run stores the first.
            server_round: The round that has just ended; 0 is before training.

        Returns:
            One score for each policy.
        """

    def build_results(self, parameters: np.ndarray, server_round: int) -> TaskResults:
        """Compute the task's part of result.json, such as its baselines.

        Args:
            parameters: The final parameters, float32 of shape (parameter_count,).
            server_round: The last round.

        Returns:
            The keys to add to the result.
        """

    def matches_digest(self, digest: str, initial_score: Score) -> bool:
        """Check that a checkpoint was made on this task's data.

        Args:
            digest: The digest that the checkpoint stores.
            initial_score: The checkpoint's score of round 0.

        Returns:
            Whether the run may be resumed.
        """
        return digest == self.digest

    def make_client_scorers(self, client_count: int) -> list[ClientScorer]:
        """Prepare to score a simulation's clients, each on data that is distributed as its own but is never trained on.

        Args:
            client_count: The number of clients.

        Returns:
            A function for each client, which evaluates with `model.settings.eval_shots`. Clients with the same data
            should share one function, so that they are scored once.

        Raises:
            InputError: If the task has no such data.
        """
        raise InputError("score_clients and personalise_episodes need a task that has held-out data for each client")

    def make_pretraining_task(self, setup: RunSetup, model: Model) -> ClientTask | None:
        """Build the task on which the server pretrains the clients' value network.

        Args:
            setup: The run's setup.
            model: The noiseless model to pretrain with.

        Returns:
            A task on data that is never used for scoring, or None to skip pretraining.
        """
        return None

    def build_artifacts(self, policy: StoredPolicy) -> dict[str, bytes]:
        """Build further files for the run directory.

        Args:
            policy: The final policy.

        Returns:
            Each file's contents, by name.
        """
        return {}

    def estimate_workload(self, policy_count: int, upper_bound: bool) -> Workload | None:
        """Estimate what a simulation of this task sends to an external back end.

        Args:
            policy_count: The number of policies that are scored in each trained round.
            upper_bound: Whether to assume the longest possible episodes, rather than typical ones.

        Returns:
            The estimate, or None if the task cannot give one.
        """
        return None


class RefittableTask(ServerTask, Protocol):
    """A server task that is refitted to the clients' data through secure sums, before the first round."""

    def refit(self, compute_secure_sum: SecureSumFunction) -> tuple[bytes, int]:
        """Query the clients.

        Args:
            compute_secure_sum: Runs one secure sum over the clients' `ClientData.compute_sums`.

        Returns:
            The refitted state, which checkpoints store, and the number of passes that changed it.
        """

    def apply_refit(self, state: bytes, participation: Participation) -> None:
        """Continue with a refitted state. The model, the task payload and the scores may all change.

        Args:
            state: What `refit` returned, possibly in an earlier process.
            participation: The number of clients and passes behind it.
        """


class SimulatedTask(NamedTuple):
    """Both sides of a task, for a simulation."""

    task: ServerTask
    client_count: int
    client_data: ClientData
    load_summary: LoadSummary | None = None  # of a user's data, to print
    online_intervals: list[np.ndarray] | None = None  # for each client, float64 [intervals, 2] in seconds


@dataclass(frozen=True, eq=False)
class DataFrameReference:
    """A caller's pandas DataFrame, hashed by identity so that it can be a cache key."""

    frame: object


class Task[Data](Protocol):
    """A kind of problem to learn. `Data` is its loaded data, which several runs may share.

    Subclass it to inherit the optional methods.

    Attributes:
        description: A noun phrase for error messages, such as "GPS logs".
        device_option: The option of `qrl-fed client` that selects this task.
        setting_keys: The settings that only this task uses, which other tasks refuse.
        scoring_keys: The settings, apart from the back end's, that a user may change for `score_policy`.
        metric: The key of the score that reports show. A score's `cost` is always minus its `return`.
        has_validation_split: Whether every round is scored on the same fixed data, so that the best one can be chosen.
        blind_baselines: The keys of a result's `baselines` whose policies ignore the observation. An experiment tests
            each arm against the best of them.
        tuned_baseline: The key of a tuned rule in a result's `baselines`, if there is one. An experiment tests each
            arm against it, and stores its cost as `threshold_cost`.
        presenter: The task's texts and page.
    """

    description: str
    device_option: str = "--set task=NAME"
    setting_keys: tuple[str, ...] = ()
    scoring_keys: tuple[str, ...] = ()
    metric: Literal["cost", "return"] = "cost"
    has_validation_split: bool = False
    blind_baselines: tuple[str, ...] = ()
    tuned_baseline: str | None = None
    presenter: TaskPresenter = TaskPresenter()

    def build_spec(self, config: Config) -> ModelSpec:
        """Describe the model for a run, without loading its data.

        Args:
            config: The run's settings.

        Returns:
            The model's features, actions and circuit.

        Raises:
            InputError: If the settings describe no valid model for this task.
        """

    def load_data(self, config: Config, map_function: MapFunction, dataframe: DataFrameReference | None) -> Data:
        """Load the server's and all clients' data for a simulation.

        Args:
            config: The run's settings.
            map_function: A `map` that uses the run's workers.
            dataframe: The caller's data, in place of the file that `config.data` names.

        Returns:
            The argument for `open_simulation`.

        Raises:
            InputError: If the data cannot be read, or cannot serve this run.
        """

    def open_simulation(self, config: Config, model: Model, data: Data) -> SimulatedTask:
        """Build both sides of a simulated run.

        Args:
            config: The run's settings.
            model: The model of `build_spec`.
            data: The result of `load_data` or `load_shared_data`. It must not be modified.

        Returns:
            The server's task and the clients' data.
        """

    def open_server(self, config: Config, model: Model, log: Logger) -> ServerTask:
        """Build the server's side of a deployment, which must read no client's data.

        Args:
            config: The run's settings.
            model: The model of `build_spec`.
            log: Receives progress messages.

        Returns:
            The server's task.
        """
        return self.open_simulation(config, model, self.load_data(config, map, None)).task

    def open_device(self, settings: Mapping[str, object], log: Logger) -> ClientData:
        """Load a real device's local data.

        Args:
            settings: What the device's owner gave, apart from `task`. Nothing in it comes from the server.
            log: Receives progress messages.

        Returns:
            The device's data.

        Raises:
            InputError: If a setting is invalid, the data cannot be read, or the task has no deployment.
        """
        raise InputError(f"the task for {self.description} runs only in a simulation")

    def open_simulated_clients(self, config: Config) -> ClientData:
        """Load the clients' data in a worker of Flower's simulation, which has no access to the server's objects.

        Args:
            config: The run's settings.

        Returns:
            The data that `open_simulation` gives the same clients.

        Raises:
            InputError: If the task cannot run under `flwr run`.
        """
        raise InputError(f"the task for {self.description} cannot run in Flower's simulation")

    def load_policy(self, stored: StoredPolicy) -> Policy:
        """Validate a stored policy's task payload, and wrap the policy for users.

        Args:
            stored: The contents of a policy file.

        Returns:
            What `qrl_fed.load_policy` returns.

        Raises:
            InputError: If the payload or the model does not suit this task.
        """
        return Policy(stored)

    def score_policy(self, request: ScoringRequest) -> ScoringOutcome:
        """Score a finished run's policy again, for `qrl-fed score`.

        Args:
            request: The policy, its model on the chosen back end, and the settings.

        Returns:
            The scores of the policy and the baselines. With the run's own settings, they equal the run's final ones.

        Raises:
            InputError: If the data cannot be read or does not suit the policy, or the task has no such scoring.
        """
        raise InputError(f"the task for {self.description} cannot score a stored policy: use `load_policy(...).act`")

    def get_defaults(self, config: Config, given_keys: Collection[str]) -> dict[str, object]:
        """Choose the defaults that replace those of the settings' definitions.

        Args:
            config: The user's settings, over the definitions' defaults.
            given_keys: The settings that the user gave.

        Returns:
            Default values, by setting.
        """
        return {}

    def iter_constraints(self, config: Config) -> Iterator[Constraint]:
        """List the task's rules on the settings.

        Args:
            config: The run's settings.

        Yields:
            Each rule, whether or not it is satisfied.
        """
        yield from ()

    def check_data(self, config: Config, dataframe: DataFrameReference | None) -> str:
        """Check an experiment arm's data, before any run starts.

        Args:
            config: The settings of the arm's first run.
            dataframe: As in `load_data`.

        Returns:
            A digest of the data. An experiment is resumed only if it is unchanged.

        Raises:
            InputError: If the data cannot serve this arm.
        """
        return ""

    def get_data_key(self, config: Config) -> tuple[str, ...]:
        """Identify a run's data. An experiment sorts its runs by this key, so that those that share data are adjacent.

        Args:
            config: The run's settings.

        Returns:
            A key that is equal for runs with the same data. If it is empty, `check_data` is called for every arm.
        """
        return ()

    def load_shared_data(
        self, config: Config, dataframe: DataFrameReference | None, digest: str, is_trial: bool
    ) -> Data:
        """Load the data for one run of an experiment, from a cache if the task has one.

        Args:
            config: The run's settings.
            dataframe: As in `load_data`.
            digest: The result of `check_data`.
            is_trial: Whether the run is a tuning trial, which must not be scored on the data that results report.

        Returns:
            The argument for `open_simulation`.

        Raises:
            InputError: If the data no longer has that digest, or the task has no separate data for a trial.
        """
        if is_trial:
            raise InputError(f"--tune needs separate scoring data, and the task for {self.description} has none")
        return self.load_data(config, map, dataframe)

    def identify_scoring_data(self, result: Result) -> str:
        """Identify the data on which a run was scored. Two runs' costs are compared only if this is equal.

        Args:
            result: A run's result, which may have been stored in an earlier format.

        Returns:
            An opaque key.
        """
        return result["data"].get("server_digest", result["data"]["source"])

    def clear_data_cache(self) -> None:
        """Free what `check_data` and `load_shared_data` cached. It is called when an experiment ends."""
        return


def require_task(setup: RunSetup, task_name: str) -> None:
    """Raise InputError unless the server trains on the task `task_name`, for which this client has data."""
    if setup.task == task_name:
        return
    TASKS.check_name(setup.task)
    expected = TASKS[setup.task]
    raise InputError(
        f"the server trains on {expected.description}: "
        f"start this client with {expected.device_option}, not {TASKS[task_name].device_option}"
    )
