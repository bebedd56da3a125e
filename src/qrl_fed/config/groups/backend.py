"""The settings of a circuit's execution."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainValidator

from qrl_fed.config import validators
from qrl_fed.config.fields import (
    SERIALISE_AS_NAME,
    Constraint,
    SettingsGroup,
    make_reference,
)
from qrl_fed.config.registries import BACKENDS

BURST_SHOTS = 32  # shots of the first estimate under `adaptive_shots`
# The values of `backend` that files store for a Qiskit primitive.
ESTIMATOR_BACKEND = "EstimatorV2"
SAMPLER_BACKEND = "SamplerV2"
PRIMITIVE_BACKENDS = (ESTIMATOR_BACKEND, SAMPLER_BACKEND)

Shots = Annotated[int, Field(ge=0, le=10_000_000)]


def _validate_backend(value: object) -> str:
    if isinstance(value, str):
        if value in BACKENDS:
            return value
    else:
        from qiskit.primitives import BaseEstimatorV2, BaseSamplerV2

        if isinstance(value, BaseEstimatorV2):
            return make_reference(value, ESTIMATOR_BACKEND)
        if isinstance(value, BaseSamplerV2):
            return make_reference(value, SAMPLER_BACKEND)
    names = ", ".join(repr(name) for name in BACKENDS if name not in PRIMITIVE_BACKENDS)
    raise ValueError(f"it should be {names}, or from Python an EstimatorV2 or a SamplerV2")


BackendSetting = Annotated[Any, PlainValidator(_validate_backend), *SERIALISE_AS_NAME]
NoiseSetting = Annotated[Any, PlainValidator(validators.validate_noise), *SERIALISE_AS_NAME]


class BackendSettings(SettingsGroup):
    """How a circuit is executed, and how its parameters are encoded in messages."""

    backend: BackendSetting = Field(
        default="fast",
        description="`fast`, the compiled simulator; `aer`, Qiskit Aer; or from Python an EstimatorV2 or a SamplerV2",
    )
    shots: Shots = Field(default=512, description="shots per circuit in training; 0 gives exact expectation values")
    eval_shots: Shots = Field(
        default=4096, description="shots per circuit in evaluation; 0 by default when `shots` is 0"
    )
    adaptive_shots: bool = Field(
        default=False, description="select an action from 32 shots, unless the Q-values are close"
    )
    noise: NoiseSetting = Field(
        default=None, description="`eagle`, `heron`, a fake back end such as `fake_torino`, a BackendV2 or a NoiseModel"
    )
    mitigation: bool = Field(default=False, description="mitigate the readout error of `noise`")
    bits: Annotated[Literal[8, 16, 32], BeforeValidator(validators.parse_integer)] = Field(
        default=32, description="bits per angle in messages"
    )

    def iter_constraints(self) -> Iterator[Constraint]:
        has_enough_shots = not self.adaptive_shots or self.shots > BURST_SHOTS
        yield Constraint("adaptive_shots", has_enough_shots, f"shots above {BURST_SHOTS}", always=True)
        yield Constraint("mitigation", self.noise is not None, "a noise model")
