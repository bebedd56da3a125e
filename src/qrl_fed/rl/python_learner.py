"""Learners in plain Python and NumPy: the public protocol, and its adapter to the registry's interface."""

from collections.abc import Iterator
from concurrent.futures import CancelledError
from statistics import fmean
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from qrl_fed.common.errors import InputError, RunFailedError, describe_exception
from qrl_fed.common.validation import attribute_errors_to, check_array, check_mapping, describe_value
from qrl_fed.config.fields import Constraint, ObjectReference
from qrl_fed.config.groups import LearnerSettings, ModelSettings, RoundSettings
from qrl_fed.rl.learner import BaseLearner, TrainingJob, TrainMetrics, TrainResult
from qrl_fed.rl.model_function import ModelFunction
from qrl_fed.rl.state import State
from qrl_fed.rl.training_env import TrainingEnv

_STATE_KEY_PREFIX = "learner."  # separates the user's keys from the client's own
_NUMERIC_KINDS = "biufc"  # NumPy's codes for the dtypes that a state may hold
_BUILT_IN_KEYS = LearnerSettings.model_fields.keys() - {"learner", *RoundSettings.model_fields}


class Job(NamedTuple):
    """One client's work in one round.

    Attributes:
        env: The client's environment.
        model: The model, as a function of parameters and states.
        parameters: A copy of the global parameters, float64 of shape (model.parameter_count,).
        state: What this client stored in its earlier rounds, and empty in its first. Add numbers or NumPy arrays of
            numbers to it, with strings as keys. Checkpoints store it.
        episode_count: The number of times that `env.reset` may be called.
        server_round: The round, counted from 1.
        round_count: The run's `rounds`.
        rng: The generator for this client and round. A run is reproducible if the learner uses no other.
    """

    env: TrainingEnv
    model: ModelFunction
    parameters: np.ndarray
    state: dict[str, Any]
    episode_count: int
    server_round: int
    round_count: int
    rng: np.random.Generator


class Learner(Protocol):
    """A reinforcement learning algorithm in plain Python, for `simulate(learner=...)`. It need not subclass this.

    One object serves every client, on several threads. Keep hyperparameters in its attributes, and everything that
    changes in `job.state`.
    """

    def train(self, job: Job) -> ArrayLike:
        """Train on one client for one round.

        Args:
            job: The environment, the model, the global parameters and the client's state.

        Returns:
            The trained parameters, of shape (job.model.parameter_count,). The server aggregates them.
        """


class PythonLearnerAdapter(BaseLearner):
    """Runs a `Learner`, and counts its steps and circuits.

    Args:
        name: The value of the setting `learner`. It holds the object only if the user passed it to this process.
    """

    def __init__(self, name: str) -> None:
        self.name = name

    def _get_learner(self) -> Learner:
        """Return the user's object. Raise InputError if a file, a flag or a message supplied only its name."""
        if not isinstance(self.name, ObjectReference):
            raise InputError(
                f"learner={self.name!r} names a Python object, which no file or flag can hold: "
                "give it again from Python, as learner="
            )
        return self.name.target

    def adapt_to_clients(self, settings: LearnerSettings, client_count: int) -> LearnerSettings:
        self._get_learner()  # so that the server fails before the first round
        return settings

    def train(self, job: TrainingJob) -> TrainResult:
        learner = self._get_learner()
        first_episode, learner_state = _decode_state(job.state)
        episodes = range(first_episode, first_episode + job.episode_count)
        env = TrainingEnv(job.make_environment(episodes)[0], job.model.spec, len(episodes), job.reward_scale, job.rng)
        model = ModelFunction(job.model, job.rng)
        learner_job = Job(
            env=env,
            model=model,
            parameters=job.parameters.astype(float),
            state=learner_state,
            episode_count=job.episode_count,
            server_round=job.server_round,
            round_count=job.settings.rounds,
            rng=job.rng,
        )
        try:
            parameters = _check_parameters(learner.train(learner_job), model.parameter_count)
            state = _encode_state(episodes.stop, learner_state)
        except CancelledError, RunFailedError:
            raise
        except Exception as error:
            raise RunFailedError(
                f"the learner {self.name} failed in round {job.server_round}: {describe_exception(error)}"
            ) from error
        circuit_count, shot_count = model.count_executions()
        metrics = TrainMetrics(
            steps=env.step_count,
            updates=0,
            circuits=circuit_count,
            shots=shot_count,
            episode_return=job.reward_scale * fmean(env.returns or [0.0]),
            loss=0.0,
        )
        return TrainResult(parameters, state, metrics)

    def iter_constraints(self, settings: LearnerSettings) -> Iterator[Constraint]:
        yield Constraint(
            " ".join(sorted(_BUILT_IN_KEYS)), False, "a built-in learner: pass it to your learner's constructor"
        )
        yield Constraint("reward_scale value_rms", False, "a built-in learner: yours receives unscaled rewards")
        yield Constraint("adaptive_shots", False, "a built-in learner: yours selects its own actions")
        # FedProx and version C change the defaults of these two.
        yield Constraint("proximal", not settings.proximal, "a built-in learner", always=True)
        is_recurrent = isinstance(settings, ModelSettings) and settings.shadow
        yield Constraint("shadow", not is_recurrent, "a built-in learner", always=True)


def _check_parameters(parameters: object, parameter_count: int) -> np.ndarray:
    array = np.asarray(parameters)
    if array.dtype.kind not in "iuf":
        raise InputError(f"train must return the parameters, not {describe_value(parameters)}")
    check_array("the result of train", array.astype(float), np.floating, (parameter_count,))
    return array.astype(np.float32)


def _encode_state(episode_count: int, learner_state: dict[str, Any]) -> State:
    state = {"episodes": np.array([episode_count])}
    for key, value in learner_state.items():
        array = np.asarray(value)
        if not isinstance(key, str) or isinstance(value, list | tuple) or array.dtype.kind not in _NUMERIC_KINDS:
            raise InputError(
                f"job.state must map strings to numbers or NumPy arrays of numbers, not {key!r} to "
                f"{describe_value(value)}"
            )
        state[_STATE_KEY_PREFIX + key] = array
    return state


def _decode_state(state: State | None) -> tuple[int, dict[str, Any]]:
    """Return the number of episodes that the client has run, and the `Job.state` that it stored."""
    if state is None:
        return 0, {}
    learner_state = {}
    with attribute_errors_to("the client's stored state"):
        arrays = check_mapping("state", state, ("episodes",))
        episode_count = int(check_array("episodes", arrays["episodes"], np.int64, (1,), 0)[0])
    for key, value in arrays.items():
        if str(key).startswith(_STATE_KEY_PREFIX):
            array = np.array(value)
            learner_state[key.removeprefix(_STATE_KEY_PREFIX)] = array if array.ndim else array.item()
    return episode_count, learner_state
