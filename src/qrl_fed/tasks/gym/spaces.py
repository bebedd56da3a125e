"""An environment's observation and action spaces, as data that can be used without the environment."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from pydantic import ValidationError

from qrl_fed.common.errors import InputError
from qrl_fed.common.validation import MAX_INT64, MAX_MAGNITUDE, check_integer, describe_error, describe_value
from qrl_fed.qmodel.spec import ModelSpec
from qrl_fed.tasks.gym.structure import REAL_KINDS, Structure, extract_structure

if TYPE_CHECKING:
    import gymnasium

MAX_FEATURES = 64  # elements of a flattened observation; a circuit has too few rotations to encode an image
MAX_ACTIONS = 255  # the number of distinct Z parities on 8 qubits

_ENCODING_CACHE_SIZE = 4096  # hashable observations whose features are cached, since encoding one is slow


class Spaces(NamedTuple):
    """An observation space, and a Discrete action space."""

    shape: tuple[int, ...]  # of a Box or a flattened observation; () for a Discrete one
    state_count: int  # the number of Discrete observations; 0 for any other space
    first_state: int
    action_count: int  # the number of actions
    first_action: int
    structure: Structure | None = None  # of a Tuple, Dict or MultiDiscrete observation

    def to_fields(self) -> list[object]:
        """Return the fields that `decode_spaces` reads. They are also hashed, so an unset `structure` adds none."""
        *fields, _ = self
        return [*fields, self.structure.model_dump_json(exclude_defaults=True)] if self.structure else [*fields]

    @property
    def features(self) -> list[str]:
        """The feature names: an array's elements in order, or a Discrete state's bits from the least significant."""
        if self.state_count:
            bit_count = max((self.state_count - 1).bit_length(), 1)
            return [f"bit{index}" for index in range(bit_count)]
        return [f"obs{index}" for index in range(math.prod(self.shape))]

    def encode(self, observations: Any) -> np.ndarray:
        """Convert observations to features. A Discrete state's bits become -1 and 1.

        Args:
            observations: Shape (..., *shape). With a `structure`, one observation or a sequence of them.

        Returns:
            float64 of shape (..., feature_count).

        Raises:
            ValueError: If an observation is outside the space.
        """
        if self.structure:
            return _flatten_observations(self.structure.make_flattener(), observations)
        values = np.asarray(observations, float)
        batch_shape = values.shape[: max(values.ndim - len(self.shape), 0)]
        if values.shape != (*batch_shape, *self.shape):
            raise ValueError(self.describe_observation())
        if not self.state_count:
            if not (abs(values) <= MAX_MAGNITUDE).all():
                raise ValueError(self.describe_observation())
            return values.reshape(*batch_shape, math.prod(self.shape))
        indices = values - self.first_state
        if not ((indices >= 0) & (indices < self.state_count) & (indices == np.floor(indices))).all():
            raise ValueError(self.describe_observation())
        bits = (indices.astype(int)[..., None] >> np.arange(len(self.features))) & 1
        return 2.0 * bits - 1

    def check_spec(self, spec: ModelSpec) -> None:
        """Raise InputError unless the model of `spec` has an input for each feature and an output for each action."""
        expected = (len(self.features), self.action_count)
        actual = (len(spec.features), len(spec.actions))
        if actual != expected:
            raise InputError(f"the model has (features, actions) = {actual}, and the environment {expected}")
        if spec.recurrent:
            raise InputError("an environment's model cannot be recurrent")

    def describe_observation(self) -> str:
        """Describe a valid observation, for error messages."""
        if self.structure:
            return f"an element of {self.structure}"
        if self.state_count:
            return f"a whole number from {self.first_state} to {self.first_state + self.state_count - 1}"
        return f"an array of finite numbers within ±{MAX_MAGNITUDE:g} with the shape {self.shape}"

    def __str__(self) -> str:
        return f"{self.action_count} actions from {self.first_action}, and observes {self.describe_observation()}"


@lru_cache  # policy search makes a runner for each episode, and they share the encoded states
def make_encoder(spaces: Spaces) -> Callable[[Any], Sequence[float]]:
    """Return a fast function from one observation to its features, which raises InputError for an invalid one."""
    shape = spaces.shape
    flatten = spaces.structure.make_flattener() if spaces.structure else partial(_encode_one, spaces)

    def encode_slowly(observation: Any) -> Sequence[float]:
        try:
            return tuple(flatten(observation).tolist())
        except TypeError, ValueError:
            raise InputError(
                f"the environment gave an observation that is not {spaces.describe_observation()}: "
                f"{describe_value(observation)}"
            ) from None

    encode_cached = lru_cache(_ENCODING_CACHE_SIZE)(encode_slowly)

    def encode_state(observation: Any) -> Sequence[float]:
        try:
            return encode_cached(observation)
        except TypeError:  # it is not hashable
            return encode_slowly(observation)

    def encode_array(observation: Any) -> Sequence[float]:
        try:
            array = np.asarray(observation)
        except TypeError, ValueError:
            return encode_slowly(observation)
        if array.shape == shape and array.dtype.kind in REAL_KINDS:
            features: list[float] = array.ravel().tolist()
            if math.hypot(*features) <= MAX_MAGNITUDE:  # several times faster than NumPy on so few elements
                return features
        return encode_slowly(observation)

    return encode_state if spaces.state_count or spaces.structure else encode_array


def _encode_one(spaces: Spaces, observation: Any) -> np.ndarray:
    array = np.asarray(observation)
    if array.shape != spaces.shape or array.dtype.kind not in REAL_KINDS:
        raise ValueError(spaces.describe_observation())
    return spaces.encode(array)


def _flatten_observations(flatten: Callable[[object], np.ndarray], observations: Any) -> np.ndarray:
    """Flatten one observation, or else each in a sequence. Their depths differ, so no value is valid as both."""
    try:
        return flatten(observations)
    except TypeError, ValueError:
        return np.stack([flatten(observation) for observation in observations])


def decode_spaces(fields: object) -> Spaces:
    """Decode the spaces in a task payload. Raise InputError for any that `extract_spaces` cannot return."""
    match fields:
        case [*array_fields, str(structure_json)] if len(array_fields) == len(Spaces._fields) - 1:
            spaces = decode_spaces(array_fields)
            try:
                structure = Structure.model_validate_json(structure_json)
            except ValidationError as error:
                raise InputError(f"spaces.structure is invalid: {describe_error(error)}") from None
            if spaces.shape != (structure.count_features(),):
                raise InputError(f"spaces.structure must flatten to the shape {spaces.shape}")
            return spaces._replace(structure=structure)
        case [list(shape), states, first_state, actions, first_action] if len(shape) <= 2:
            spaces = Spaces(
                tuple(check_integer("a length in spaces.shape", length, 1, MAX_FEATURES) for length in shape),
                check_integer("spaces.states", states, 0, 0 if shape else MAX_INT64),
                check_integer("spaces.first_state", first_state, -MAX_INT64),
                check_integer("spaces.actions", actions, 2, MAX_ACTIONS),
                check_integer("spaces.first_action", first_action, -MAX_INT64, MAX_INT64 - MAX_ACTIONS),
            )
            check_integer("the size of spaces.shape", math.prod(spaces.shape), 1, MAX_FEATURES)
            return spaces
    raise InputError(f"spaces must be a list of {', '.join(Spaces._fields)}, not {describe_value(fields)}")


def extract_spaces(env: gymnasium.Env, name: str) -> Spaces:
    """Return the spaces of `env`, or raise an InputError that calls it `name` if they are unsupported."""
    from gymnasium.spaces import Box, Discrete, MultiBinary
    from gymnasium.utils.passive_env_checker import check_space

    for role in ("action", "observation"):
        space: Any = getattr(env, f"{role}_space", None)
        try:
            check_space(space, role, check_box_space_fn=lambda _: None)
        except (TypeError, AssertionError) as error:
            raise InputError(f"{name} has an invalid {role}_space: {error}") from None

    action_space = env.action_space
    if not isinstance(action_space, Discrete):
        kind = "continuous" if isinstance(action_space, Box) else type(action_space).__name__
        raise InputError(f"{name} has {kind} actions, and a DQN needs Discrete ones")
    action_count = int(action_space.n)
    first_action = int(action_space.start)
    if not 2 <= action_count <= MAX_ACTIONS:
        raise InputError(f"{name} has {action_count} actions, and a model takes 2 to {MAX_ACTIONS}")

    observation_space = env.observation_space
    if isinstance(observation_space, Discrete):
        return Spaces((), int(observation_space.n), int(observation_space.start), action_count, first_action)
    if not isinstance(observation_space, Box | MultiBinary):
        structure = _extract_flattenable_structure(observation_space, name)
        return Spaces((structure.count_features(),), 0, 0, action_count, first_action, structure)
    shape = tuple(map(int, observation_space.shape))
    if len(shape) > 2 or not 1 <= math.prod(shape) <= MAX_FEATURES:
        kind = "images" if len(shape) > 1 else "arrays"
        raise InputError(f"{name} observes {kind} of shape {shape}, and a model takes 1 to {MAX_FEATURES} numbers")
    return Spaces(shape, 0, 0, action_count, first_action)


def _extract_flattenable_structure(space: gymnasium.Space[Any], name: str) -> Structure:
    try:
        structure = extract_structure(space, name)
    except ValidationError as error:
        raise InputError(f"{name} has an observation_space that cannot be stored: {describe_error(error)}") from None
    if structure.count_features() > MAX_FEATURES:
        raise InputError(
            f"{name}'s observations flatten to {structure.count_features()} numbers, and a model takes at most "
            f"{MAX_FEATURES}: drop parts with gymnasium.wrappers.FilterObservation"
        )
    return structure
