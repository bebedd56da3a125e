"""The settings that every run has, whatever its task."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from qrl_fed.common.text import expand_user_path
from qrl_fed.config.fields import (
    Constraint,
    Seed,
    SettingsGroup,
)


class SeedSettings(SettingsGroup):
    seed: Seed = Field(
        default=0, description="seed of parameter initialisation, exploration, shots and client sampling"
    )


class RoundSettings(SeedSettings):
    rounds: int = Field(default=20, ge=0, le=100_000, description="number of rounds")


class SplitSeedSettings(SettingsGroup):
    split_seed: Seed = Field(default=0, description="seed of the split into reference, validation and client taxis")


class ClientCountSettings(SettingsGroup):
    clients: int = Field(default=10, ge=1, le=100_000, description="number of clients")


class TaskSettings(SettingsGroup):
    """Which entry of `TASKS` to run."""

    task: str = Field(default="trajectory", description="the task to learn: `trajectory`, or `gym` if `env` is set")


def _validate_run_path(path: object) -> object:
    if path == "":
        raise ValueError("it should name a run directory or a policy file")
    return str(expand_user_path(path).absolute()) if isinstance(path, str | Path) else path


class InitialPolicySettings(TaskSettings):
    """The stored policy from which a run starts."""

    init_from: Annotated[str | None, BeforeValidator(_validate_run_path)] = Field(
        default=None, description="a finished run whose model, parameters and feature scales this run starts from"
    )


class ReportSettings(SettingsGroup):
    """What a run's report shows. These settings do not affect its result."""

    show_trajectories: bool = Field(
        default=False, description="store and draw individual trajectories of real logs, not only aggregates"
    )


class EngineSettings(SettingsGroup):
    """Where a run's clients execute, and its limit on jobs. These settings do not affect its result."""

    engine: Literal["local", "ray"] = Field(default="local", description="threads of this process, or Ray actors")
    workers: int | None = Field(
        default=None, ge=1, le=4096, description="number of threads or actors; if unset, one for each core"
    )
    ray_address: str | None = Field(
        default=None, description="address of an existing Ray cluster; if unset, a local one is started"
    )
    max_jobs: int | None = Field(
        default=None, ge=1, description="stop, resumably, rather than send more jobs to an EstimatorV2 or SamplerV2"
    )

    @property
    def thread_count(self) -> int:
        """The number of worker threads or actors."""
        return self.workers or os.process_cpu_count() or 1

    def iter_constraints(self) -> Iterator[Constraint]:
        yield Constraint("ray_address", self.engine == "ray", "engine = 'ray'")
