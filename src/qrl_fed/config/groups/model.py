"""The settings of the model's architecture."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from qrl_fed.circuits.description import Circuit
from qrl_fed.config import validators
from qrl_fed.config.fields import (
    Constraint,
    Positive,
    SettingsGroup,
)

Encoding = Literal["arctan", "linear", "sigmoid", "reciprocal", "none"]

DEFAULT_MODEL = "circuit"
DEFAULT_LAYER_COUNT = 2


class ModelSettings(SettingsGroup):
    """The model's architecture, features and actions."""

    version: str = Field(default="A", description="circuit preset, with its features and actions: A, B, C or D")
    model: str = Field(
        default=DEFAULT_MODEL, description="the version's circuit, or a control model from docs/models.md"
    )
    hidden_widths: tuple[Annotated[int, Field(ge=1, le=1024)], ...] = Field(
        default=(8,), max_length=8, description="width of each hidden layer of the model `mlp`"
    )
    circuit: Annotated[Circuit | None, BeforeValidator(validators.load_circuit)] = Field(
        default=None, description="a custom circuit: an OpenQASM 3 file, or a QuantumCircuit"
    )
    observables: Annotated[tuple[str, ...] | None, BeforeValidator(validators.validate_observables)] = Field(
        default=None, description="for `circuit`, a sum of Pauli strings for each action"
    )
    features: str | tuple[str, ...] = Field(
        default="lookahead", description="a feature set's name, or a list of features"
    )
    scales: dict[str, Positive] | None = Field(
        default=None, description="factor on each named feature; if unset, fitted to the data"
    )
    layers: int | None = Field(
        default=DEFAULT_LAYER_COUNT,
        ge=1,
        le=8,
        description="number of circuit layers; with `env`, by default as many as fit in 56 parameters",
    )
    head: bool = Field(default=False, description="also train the readout's weights and biases")
    entanglement: Literal["linear", "ring", "none"] = Field(
        default="linear", description="pattern of CNOTs in each layer"
    )
    encoding: Encoding = Field(default="arctan", description="function that maps a feature to an angle")
    skip: bool = Field(default=False, description="add the action SKIP(5), if the version has an output for it")
    drop: bool = Field(default=False, description="add the action DROP, if the version has an output for it")
    shadow: bool = Field(default=False, description="feed the version's last output back to qubit 0")
    init_range: float = Field(
        default=0.1, ge=0, le=10, description="initial parameters are uniform within ± this value"
    )

    @property
    def layer_count(self) -> int:
        """The number of layers of a circuit that does not select its own when `layers` is unset."""
        return self.layers or DEFAULT_LAYER_COUNT

    def iter_constraints(self) -> Iterator[Constraint]:
        yield Constraint("skip", not self.drop, "drop = false")
        yield Constraint("layers entanglement", self.circuit is None, "a built-in circuit")
        yield Constraint("observables", self.circuit is not None, "circuit")
