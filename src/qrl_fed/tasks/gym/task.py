"""The Gymnasium task's entry in the task registry."""

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from qrl_fed.common.errors import InputError
from qrl_fed.common.workers import MapFunction
from qrl_fed.config import Config, build_env_settings
from qrl_fed.config.fields import Constraint
from qrl_fed.config.groups import EnvSettings, ModelSettings
from qrl_fed.config.registries import LEARNERS
from qrl_fed.presets import ENV_DEFAULTS, MODELS, VERSIONS
from qrl_fed.protocol.scoring import ScoringOutcome, ScoringRequest
from qrl_fed.protocol.task import ClientData, DataFrameReference, Logger, SimulatedTask, Task
from qrl_fed.qmodel.model import Model
from qrl_fed.qmodel.spec import ModelSpec
from qrl_fed.rl.replay_learner import ReplayLearner
from qrl_fed.storage.stored_policy import StoredPolicy
from qrl_fed.tasks.gym.held_out import make_eval_variants
from qrl_fed.tasks.gym.policy import GymPolicy
from qrl_fed.tasks.gym.presenter import GymPresenter
from qrl_fed.tasks.gym.rescore import SCORING_KEYS, score_gym_policy
from qrl_fed.tasks.gym.server import GymServerTask, build_gym_spec, uses_weighted_circuit
from qrl_fed.tasks.gym.variants import EnvVariants, decode_gym_payload

EXPLORATION_FRACTION = 0.2  # of the rounds, over which ε falls to its default minimum
_STEP_BUDGET_REQUIREMENT = "a learner with a replay buffer, backend = 'fast' and privacy_epsilon unset: set episodes"


class GymData(NamedTuple):
    variants: EnvVariants
    split_seed: int  # determines the evaluation episodes


class GymTask(Task[GymData]):
    """Maximise the return in a Gymnasium environment with discrete actions."""

    description = "a Gymnasium environment"
    device_option = "--env"
    setting_keys = (*EnvSettings.model_fields, "steps")
    scoring_keys = SCORING_KEYS
    metric = "return"
    blind_baselines = ("random",)
    presenter = GymPresenter()

    def get_defaults(self, config: Config, given_keys: Collection[str]) -> dict[str, object]:
        defaults = ENV_DEFAULTS | MODELS[config.model].defaults
        if uses_weighted_circuit(config):
            defaults["encoding"] = "none"  # the input weights are trained
        round_count = config.rounds if "rounds" in given_keys else defaults["rounds"]
        defaults["epsilon_decay"] = defaults["epsilon_min"] ** (1 / max(EXPLORATION_FRACTION * round_count, 1))
        if "episodes" in given_keys or not _supports_step_budget(config):
            defaults["steps"] = None
        if len(config.client_envs) > 1:
            defaults["clients"] = len(config.client_envs)
        if "shots" not in given_keys:
            defaults["shots"] = 0
        return defaults

    def iter_constraints(self, config: Config) -> Iterator[Constraint]:
        yield Constraint("env", bool(config.env), "a Gymnasium id", always=True)
        has_default_version = VERSIONS.get(config.version) == VERSIONS[ModelSettings().version]
        yield Constraint("version", has_default_version, "the task for GPS logs, not env", always=True)
        yield Constraint("steps", _supports_step_budget(config), _STEP_BUDGET_REQUIREMENT)
        yield Constraint("value_rms", config.reward_scale is None, "reward_scale unset")

    def build_spec(self, config: Config) -> ModelSpec:
        return build_gym_spec(config)

    def load_data(self, config: Config, map_function: MapFunction, dataframe: DataFrameReference | None) -> GymData:
        return GymData(self._make_variants(config), config.split_seed)

    def open_simulation(self, config: Config, model: Model, data: GymData) -> SimulatedTask:
        task = GymServerTask(config.model_copy(update={"split_seed": data.split_seed}), model, data.variants)
        client_count = 1 if config.mode == "centralised" else config.clients
        return SimulatedTask(task, client_count, data.variants)

    def open_server(self, config: Config, model: Model, log: Logger) -> GymServerTask:
        return GymServerTask(config, model, EnvVariants(config))

    def open_device(self, settings: Mapping[str, object], log: Logger) -> ClientData:
        return EnvVariants(build_env_settings(**settings))

    def open_simulated_clients(self, config: Config) -> ClientData:
        return self._make_variants(config)

    def load_policy(self, stored: StoredPolicy) -> GymPolicy:
        spaces = decode_gym_payload(stored.task_payload).spaces
        spaces.check_spec(stored.spec)
        return GymPolicy(stored, spaces)

    def score_policy(self, request: ScoringRequest) -> ScoringOutcome:
        return score_gym_policy(request)

    def check_data(self, config: Config, dataframe: DataFrameReference | None) -> str:
        variants = self._make_variants(config)
        if config.eval_envs:
            return variants.digest + make_eval_variants(config, variants.spaces).digest
        return variants.digest

    def load_shared_data(
        self, config: Config, dataframe: DataFrameReference | None, digest: str, is_trial: bool
    ) -> GymData:
        """A trial's seed is no reported run's, so it gives the trial separate evaluation episodes."""
        return GymData(self._make_variants(config), config.seed if is_trial else config.split_seed)

    def _make_variants(self, config: Config) -> EnvVariants:
        """Make the environments of a simulation, in which every variant needs a client."""
        is_centralised = config.mode == "centralised"
        if not is_centralised and config.clients < len(config.client_envs):
            raise InputError(f"client_envs has {len(config.client_envs)} entries, so it needs as many clients")
        return EnvVariants(config, is_centralised)


def _supports_step_budget(config: Config) -> bool:
    """Return whether the episodes of a round may vary.

    Under differential privacy no client reports its steps, and another back end's jobs are bounded in advance.
    """
    has_replay_buffer = config.learner in LEARNERS and isinstance(LEARNERS[config.learner], ReplayLearner)
    return has_replay_buffer and config.backend == "fast" and not config.privacy_epsilon
