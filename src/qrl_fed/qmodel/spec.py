"""The serialisable description of a model. Clients receive it, and a policy file stores it."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Annotated, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, model_validator

from qrl_fed.circuits.bases import group_measurement_bases
from qrl_fed.circuits.description import Circuit, Gate, check_gates
from qrl_fed.circuits.noise import RoutedCircuit
from qrl_fed.common.validation import MAX_MAGNITUDE, MIN_MAGNITUDE
from qrl_fed.config.groups import Encoding

MAX_WIDTH = 4096  # units in a network's layer
MAX_WEIGHTS = 20_000_000  # of a network: 80 MB
MAX_READOUT_WEIGHT = 1e6  # the variance of a readout must be finite in float32
RMS_MULTIPLE = 3.0  # a feature at this multiple of its root mean square is scaled to 1
FEATURE_BOUND = 0.8  # the asymptote of a scaled feature
DEFAULT_UPLOAD_COUNT = 2  # gates that encode each feature; the two constants above are for this count
STANDARD_DEVIATION = 0.5  # of a standardised feature, before it is bounded
STANDARD_BOUND = 2.0  # the asymptote of a standardised feature

Magnitude = Annotated[float, Field(ge=0, le=MAX_MAGNITUDE)]
Offset = Annotated[float, Field(ge=-MAX_MAGNITUDE, le=MAX_MAGNITUDE)]


class ModelSpec(BaseModel):
    """A circuit, or else a network, that maps named features to the values of named actions."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    features: tuple[str, ...]
    offsets: tuple[Offset, ...] = ()  # subtracted from each feature before it is scaled; empty if all are 0
    scales: tuple[Magnitude, ...]  # the multiplier of each feature
    bound: Magnitude = 0.0  # unless 0, a scaled feature x becomes bound × tanh(x / bound)
    actions: tuple[str, ...]
    recurrent: bool = False  # whether an extra, last output is fed back as the first feature of the next decision
    circuit: Circuit | None = None
    routed: RoutedCircuit | None = None  # the circuit as routed onto the device whose noise it was trained under
    encoding: Encoding = "arctan"  # the function from a feature to an angle
    head: bool = False  # whether the readouts' weights and the biases are trained
    hidden: tuple[int, ...] = ()  # the widths of a network's hidden layers
    discrete: bool = False  # whether the features are the binary digits of a Discrete observation
    init_range: Magnitude = 0.1  # initial parameters are uniform within ± this of their neutral values

    @property
    def feature_offsets(self) -> tuple[float, ...]:
        """The offset of each feature, even if `offsets` is empty."""
        return self.offsets or (0.0,) * len(self.features)

    def normalise_features(self, features: np.ndarray) -> np.ndarray:
        """Centre, scale and bound `features`, of shape (..., feature_count). The recurrent one is not bounded."""
        scaled = (features - self.feature_offsets) * self.scales
        if self.bound:
            first_bounded = 1 if self.recurrent else 0
            scaled[..., first_bounded:] = self.bound * np.tanh(scaled[..., first_bounded:] / self.bound)
        return scaled

    def fit_scales(self, rms: Mapping[str, float], upload_count: int = DEFAULT_UPLOAD_COUNT) -> Self:
        """Return a copy whose scales give every feature the same magnitude.

        Args:
            rms: The root mean square of each feature, by name. A feature that is missing or 0 gets the scale 1.
            upload_count: The number of gates that encode a feature. The scales are inversely proportional to it, which
                limits the total rotation of a qubit.
        """
        gain = DEFAULT_UPLOAD_COUNT / upload_count
        scales = tuple(gain / (RMS_MULTIPLE * rms[name]) if rms.get(name) else 1.0 for name in self.features)
        scales = tuple(min(scale, MAX_MAGNITUDE) for scale in scales)
        return self.model_copy(update={"scales": scales, "bound": gain * FEATURE_BOUND})

    def standardise_features(self, means: np.ndarray, deviations: np.ndarray) -> Self:
        """Return a copy that gives every feature the mean 0 and the deviation STANDARD_DEVIATION, and bounds it.

        Args:
            means: The mean of each feature, of shape (feature_count,).
            deviations: Their standard deviations. A feature whose deviation is 0 gets the scale 1.
        """
        scales = tuple(
            min(STANDARD_DEVIATION / deviation, MAX_MAGNITUDE) if deviation else 1.0
            for deviation in deviations.tolist()
        )
        return self.model_copy(update={"offsets": tuple(means.tolist()), "scales": scales, "bound": STANDARD_BOUND})

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        """Compiled code has no bounds checks, so a spec from a file or a server must be validated here."""
        feature_count = len(self.features)
        recurrent_count = 1 if self.recurrent else 0
        output_count = len(self.actions) + recurrent_count
        if not (feature_count == len(self.scales) > recurrent_count and len(self.actions) >= 2):
            raise ValueError(
                "a model needs features with a scale each, and at least two actions: "
                f"it has {feature_count} features, {len(self.scales)} scales and {len(self.actions)} actions"
            )
        if len(self.feature_offsets) != feature_count:
            raise ValueError(f"a model with {feature_count} features cannot have {len(self.offsets)} offsets")
        self._validate_network(feature_count, output_count)
        if 0 < self.bound < MIN_MAGNITUDE:
            raise ValueError(f"bound must be 0 or at least {MIN_MAGNITUDE:g}, not {self.bound:g}")
        if self.circuit:
            _validate_circuit(self.circuit, feature_count, output_count)
        if self.routed:
            _validate_routed_circuit(self.routed, self.circuit)
        return self

    def _validate_network(self, feature_count: int, output_count: int) -> None:
        for width in self.hidden:
            if not 1 <= width <= MAX_WIDTH:
                raise ValueError(f"each width in hidden must be from 1 to {MAX_WIDTH}, not {width}")
        if self.recurrent and not self.circuit:
            raise ValueError("recurrent = true needs a circuit: a network has no recurrent output")
        widths = (feature_count, *self.hidden, output_count)
        weight_count = sum(input_count * unit_count for input_count, unit_count in pairwise(widths))
        if weight_count > MAX_WEIGHTS:
            raise ValueError(f"a network has at most {MAX_WEIGHTS:,} weights, not {weight_count:,}")


def _validate_circuit(circuit: Circuit, feature_count: int, output_count: int) -> None:
    for readout in circuit.readouts:
        weights = (readout.weight, *(weight for _, weight in readout.terms))
        if not all(abs(weight) <= MAX_READOUT_WEIGHT for weight in weights):
            raise ValueError(f"the weights of the observable {readout.name} must lie within ±{MAX_READOUT_WEIGHT:g}")
    output_indices = {readout.output for readout in circuit.readouts}
    if len(circuit.inputs) != feature_count or output_indices != set(range(output_count)):
        raise ValueError(
            f"the circuit needs an input for each feature ({feature_count}), "
            f"and a readout for each output ({output_count})"
        )


def _validate_routed_circuit(routed: RoutedCircuit, circuit: Circuit | None) -> None:
    if not circuit:
        raise ValueError("routed is set, but circuit is not")
    actual = (len(routed.wires), len(routed.endings))
    expected = (circuit.qubits, len(group_measurement_bases(circuit)))
    if actual != expected:
        raise ValueError(f"the routed circuit has (qubits, bases) = {actual}, but the circuit has {expected}")
    gates = [step for step in routed.all_steps if isinstance(step, Gate)]
    check_gates(gates, len(routed.layout), circuit.variables)
