"""The settings of a run, in groups. A function declares the group that it needs, and `Config` inherits them all."""

from qrl_fed.config.groups.backend import BURST_SHOTS, PRIMITIVE_BACKENDS, BackendSettings
from qrl_fed.config.groups.clients import ClientBackendSettings
from qrl_fed.config.groups.env import EnvSettings
from qrl_fed.config.groups.federation import (
    MIN_REFIT_CLIENTS,
    MIN_SECAGG_CLIENTS,
    EdgeSettings,
    FederationSettings,
    PrivacySettings,
)
from qrl_fed.config.groups.learner import LearnerSettings
from qrl_fed.config.groups.model import DEFAULT_MODEL, Encoding, ModelSettings
from qrl_fed.config.groups.run import (
    ClientCountSettings,
    EngineSettings,
    InitialPolicySettings,
    ReportSettings,
    RoundSettings,
    SeedSettings,
    SplitSeedSettings,
    TaskSettings,
)
from qrl_fed.config.groups.trajectory import (
    DEFAULT_GRID_KM,
    MAX_LOOKAHEAD,
    MIN_LOOKAHEAD,
    DataSettings,
    ObjectiveSettings,
    PartitionSettings,
    SplitSettings,
)

__all__ = [
    "BURST_SHOTS",
    "DEFAULT_GRID_KM",
    "DEFAULT_MODEL",
    "MAX_LOOKAHEAD",
    "MIN_LOOKAHEAD",
    "MIN_REFIT_CLIENTS",
    "MIN_SECAGG_CLIENTS",
    "PRIMITIVE_BACKENDS",
    "BackendSettings",
    "ClientBackendSettings",
    "ClientCountSettings",
    "DataSettings",
    "EdgeSettings",
    "Encoding",
    "EngineSettings",
    "EnvSettings",
    "FederationSettings",
    "InitialPolicySettings",
    "LearnerSettings",
    "ModelSettings",
    "ObjectiveSettings",
    "PartitionSettings",
    "PrivacySettings",
    "ReportSettings",
    "RoundSettings",
    "SeedSettings",
    "SplitSeedSettings",
    "SplitSettings",
    "TaskSettings",
]
