"""The variants of a run's environment, one for each entry of `client_envs`, and the client's side of the task."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from copy import copy
from functools import partial
from importlib import import_module
from itertools import islice
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from qrl_fed.common.errors import InputError, make_unknown_name_error, require_extra
from qrl_fed.common.rng import make_rng
from qrl_fed.common.serialisation import pack_value, unpack_value
from qrl_fed.common.validation import check_fields, check_integer, check_mapping, check_number
from qrl_fed.config.fields import ObjectReference
from qrl_fed.config.groups import EnvSettings
from qrl_fed.protocol.messages import RunSetup
from qrl_fed.protocol.task import ClientData, require_task
from qrl_fed.qmodel.model import Model
from qrl_fed.rl.trainer import get_learner
from qrl_fed.tasks.gym.cartpole import CARTPOLE_ENTRY_POINT, make_cartpole
from qrl_fed.tasks.gym.env_checks import check_env_type, close_env
from qrl_fed.tasks.gym.python_env import DONE, EpisodeRunner, MaskMode, PythonEnv
from qrl_fed.tasks.gym.seeds import SEED_RANGES
from qrl_fed.tasks.gym.spaces import Spaces, decode_spaces, extract_spaces
from qrl_fed.tasks.gym.structure import compute_half_widths

if TYPE_CHECKING:
    import gymnasium

CHECK_STEP_COUNT = 20  # the most random steps that check a variant before it is used
DIGEST_EPISODE_COUNT = 20  # random episodes of each variant, whose transitions identify an environment factory
MIN_REWARD_SCALE = 1e-30  # a client divides its reported return by the scale


class GymPayload(NamedTuple):
    """The task's data in a `RunSetup` and in a policy file. It does not name the environment."""

    spaces: Spaces
    reward_scale: float
    max_episode_steps: int | None = None
    action_masks: bool = True
    seed_bits: Literal[32, 64] = 32

    def to_bytes(self) -> bytes:
        return pack_value(self._asdict() | {"spaces": self.spaces.to_fields()})


def decode_gym_payload(data: bytes) -> GymPayload:
    """Decode and validate a payload from a server or a policy file."""
    raw_fields = check_mapping("task_payload", unpack_value(data))
    fields = check_fields("task_payload", raw_fields, GymPayload, unchecked=("spaces",))
    fields["spaces"] = decode_spaces(fields["spaces"])
    task_payload = GymPayload(**fields)
    check_number("task_payload.reward_scale", task_payload.reward_scale, MIN_REWARD_SCALE)
    if task_payload.max_episode_steps is not None:
        check_integer("task_payload.max_episode_steps", task_payload.max_episode_steps, 1)
    return task_payload


class EnvVariants(ClientData):
    """Creates the environment for each entry of `client_envs`. Client n trains on variant n modulo their count.

    Args:
        settings: The environment, and each variant's keyword arguments.
        is_centralised: Whether a client cycles through all the variants instead.

    Attributes:
        spaces: The observation and action spaces, which all variants share.
        feature_half_widths: Half of the widest range that each element of an observation has in any variant.
        seed_ranges: The ranges of the seeds for training and for evaluation.

    Raises:
        InputError: If a variant cannot be created, its spaces are unsupported or differ from the first's, or it fails
            in a few random steps.
    """

    def __init__(self, settings: EnvSettings, is_centralised: bool = False) -> None:
        self.name = str(settings.env)
        self.variant_kwargs = settings.client_envs or ({},)
        self.variant_count = len(self.variant_kwargs)
        self.max_episode_steps = settings.max_episode_steps
        self.seed_ranges = SEED_RANGES[settings.seed_bits]
        self._is_centralised = is_centralised
        self._env_factory = _resolve_env_factory(settings.env)
        # Variant 0 is created twice, to detect a factory that always returns the same object.
        envs = [self.make_env(variant) for variant in (*range(self.variant_count), 0)]
        self.spaces, *other_spaces = (extract_spaces(env, self.name) for env in envs)
        observation_spaces = [env.observation_space for env in envs]
        for env in envs:
            close_env(env)
        if len({id(env.unwrapped) for env in envs}) < len(envs):
            raise InputError(f"{self.name} must make a new environment at each call, since clients train concurrently")
        for kwargs, spaces in zip(self.variant_kwargs[1:], other_spaces, strict=False):
            if spaces != self.spaces:
                raise InputError(
                    f"client_envs must share one model: {kwargs} has {spaces}; the first has {self.spaces}"
                )
        self.feature_half_widths = np.max([compute_half_widths(space) for space in observation_spaces], axis=0)
        self._mask_mode = MaskMode.FOLLOW if settings.action_masks else MaskMode.IGNORE
        has_masks = self._check_variants()
        if settings.action_masks and not has_masks:
            self._mask_mode = MaskMode.REJECT

    def _check_variants(self) -> bool:
        """Take a few random steps in each variant, which the runner validates. Return whether any had a mask."""
        plan = [(variant, 0) for variant in range(self.variant_count)]
        runner, _ = self.make_episode_runner(plan, self.max_episode_steps)
        rng = make_rng(0, "check")
        with closing(runner):
            for episode in range(len(plan)):
                for _ in islice(_iter_random_steps(runner, episode, rng), CHECK_STEP_COUNT):
                    pass
        return runner.has_seen_mask

    @property
    def digest(self) -> str:
        """A digest of the variants. Factories may share a name, so theirs also covers reproducible transitions."""
        fields: list[object] = [self.name, self.variant_kwargs, self.spaces.to_fields()]
        if self.name.endswith("()"):
            transition_digest = self._hash_random_episodes()
            if transition_digest == self._hash_random_episodes():
                fields.append(transition_digest)
        return hashlib.sha256(pack_value(tuple(fields))).hexdigest()

    def _hash_random_episodes(self) -> bytes:
        plan = [(variant, seed) for variant in range(self.variant_count) for seed in range(DIGEST_EPISODE_COUNT)]
        runner, _ = self.make_episode_runner(plan, self.max_episode_steps)
        rng = make_rng(0, "probe")
        hasher = hashlib.sha256()
        for episode in range(len(plan)):
            for _ in _iter_random_steps(runner, episode, rng):
                transition = np.concatenate([runner.observations[episode], runner.outcomes[episode]], dtype=np.float32)
                hasher.update(transition.tobytes())
        return hasher.digest()

    def make_env(self, variant: int) -> gymnasium.Env:
        """Create a new environment of the variant with this index."""
        kwargs = self.variant_kwargs[variant]
        try:
            env = self._env_factory(**kwargs)
        except Exception as error:
            cause = f"{type(error).__name__}: {error}".splitlines()[0].split(" was raised from")[0]
            description = f"{self.name} with {kwargs}" if kwargs else self.name
            raise InputError(f"cannot make {description}: {cause}") from error
        return check_env_type(env, self.name)

    def make_episode_runner(
        self, plan: Sequence[tuple[int, int]], max_episode_steps: int | None
    ) -> tuple[EpisodeRunner, int]:
        """Create a runner on new environments, so that no state carries over from earlier episodes.

        Args:
            plan: Each episode's variant index and seed.
            max_episode_steps: The step limit, or None for the environment's.

        Returns:
            The runner, and an upper bound on the episodes' total step count.
        """
        runner = EpisodeRunner(plan, self.make_env, self.spaces, max_episode_steps, self._mask_mode)
        return runner, runner.max_step_count

    def open_task(self, client: int, setup: RunSetup, model: Model) -> GymClientTask:
        require_task(setup, "gym")
        task_payload = decode_gym_payload(setup.task_payload)
        if task_payload.spaces != self.spaces:
            raise InputError(f"{self.name} has {self.spaces}; the server's environment has {task_payload.spaces}")
        self.spaces.check_spec(model.spec)
        variant_indices = range(self.variant_count) if self._is_centralised else [client % self.variant_count]
        variants = copy(self)  # with the server's settings, which a device does not have
        variants.seed_ranges = SEED_RANGES[task_payload.seed_bits]
        if not task_payload.action_masks:
            variants._mask_mode = MaskMode.IGNORE
        return GymClientTask(
            variants, variant_indices, client, setup, task_payload.reward_scale, task_payload.max_episode_steps
        )


class GymClientTask(NamedTuple):
    """Implements `ClientTask` on one client's variants."""

    variants: EnvVariants
    variant_indices: Sequence[int]  # the client's episodes cycle through these
    client: int
    setup: RunSetup
    reward_scale: float
    max_episode_steps: int | None  # the server's setting
    weight: float = 1.0

    def make_environment(self, episodes: range, context: list[float]) -> tuple[PythonEnv, int]:
        learner = self.setup.learner
        client = 0 if get_learner(learner).shares_episodes else self.client
        rng = make_rng(learner.seed, "episodes", client, episodes[0])
        seeds = self.variants.seed_ranges.draw_training_seeds(rng, len(episodes))
        episode_variants = [self.variant_indices[episode % len(self.variant_indices)] for episode in episodes]
        plan = list(zip(episode_variants, seeds, strict=True))
        runner, max_step_count = self.variants.make_episode_runner(plan, self.max_episode_steps)
        return runner.make_compiled_env(self.reward_scale, learner.discount), max_step_count


def _iter_random_steps(runner: EpisodeRunner, episode: int, rng: np.random.Generator) -> Iterator[None]:
    """Run an episode with uniformly random allowed actions, and yield after each step."""
    runner.reset(episode)
    while not runner.outcomes[episode, DONE]:
        actions = runner.get_allowed_actions(episode)
        runner.step(episode, actions[int(rng.integers(len(actions)))])
        yield


def _resolve_env_factory(env: object) -> Callable[..., object]:
    """Return the factory for the setting `env`. An id is resolved here, so a Ray worker need not register it."""
    require_extra("gym", "env")
    import gymnasium

    target = env.target if isinstance(env, ObjectReference) else env
    if callable(target):
        return target
    if not isinstance(target, str):
        raise InputError(f"env takes a Gymnasium id or a function that makes an environment, not a {env}")
    module_name, _, env_id = target.rpartition(":")
    if target.endswith("()"):
        raise InputError(f"env = {target} was a function and is not stored with the run: give it again from Python")
    if module_name and not isinstance(env, ObjectReference):
        raise InputError(f"env = {target!r} would import {module_name}, which a file may not do: give it with --env")
    try:
        if module_name:
            import_module(module_name)
    except (ImportError, TypeError) as error:
        raise InputError(f"env cannot be {target!r}: {error}".splitlines()[0]) from None
    if env_id not in gymnasium.registry:
        raise make_unknown_name_error("Gymnasium id", env_id, gymnasium.registry)
    env_spec = gymnasium.registry[env_id]
    make_env = partial(gymnasium.make, env_spec, disable_env_checker=True)
    return partial(make_cartpole, make_env) if env_spec.entry_point == CARTPOLE_ENTRY_POINT else make_env
