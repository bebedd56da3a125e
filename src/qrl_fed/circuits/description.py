"""The serialisable description of a circuit, from which every back end builds its implementation.

A description is validated when it is constructed, because the generated native code does no bounds checking.
"""

from collections.abc import Sequence
from operator import not_
from typing import Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from qrl_fed.circuits import angles
from qrl_fed.circuits.observables import MAX_TERMS, Terms, parse_terms

# These limits bound the time and memory that a circuit from a file or a server can demand.
MAX_QUBITS = 16
MAX_GATES = 5000  # after reduction to the gates of `GATE_QUBIT_COUNTS`; also the limit on parameters
MAX_READOUTS = 64

ROTATIONS = ("rx", "ry", "rz")
GATE_QUBIT_COUNTS = {"rx": 1, "ry": 1, "rz": 1, "h": 1, "cx": 2, "cz": 2}


class Gate(NamedTuple):
    """A gate and the qubits that it acts on. The control qubit is first."""

    name: Literal["rx", "ry", "rz", "h", "cx", "cz"]
    qubits: tuple[int, ...]
    angle: str = ""  # an angle expression for a rotation, and empty for any other gate


class Readout(NamedTuple):
    """An observable whose expectation value, multiplied by `weight`, is added to one output of the model."""

    name: str
    terms: Terms
    output: int  # index of the output
    weight: float = 1.0


class FrozenModel(BaseModel):
    """Base class of immutable descriptions. It rejects unknown fields and non-finite numbers."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


class QubitLayout(FrozenModel):
    """How a circuit's qubits relate to the physical and logical qubits of the transpiled circuit that it came from."""

    physical_qubit_count: int  # including the idle ones, which the circuit omits
    physical_qubits: tuple[int, ...]  # for each of the circuit's qubits
    initial_qubits: tuple[int, ...]  # the circuit's qubit on which each logical qubit starts; empty if unknown
    final_qubits: tuple[int, ...]  # the circuit's qubit on which each logical qubit ends; empty if unknown


class Circuit(FrozenModel):
    """A parameterised circuit and its readouts. The field names are keys in stored files."""

    name: str = ""  # empty for a built-in circuit
    qubits: int  # number of qubits
    gates: tuple[Gate, ...]
    inputs: tuple[str, ...]  # the user's names for x0, x1, …
    parameters: tuple[str, ...]  # the user's names for t0, t1, …
    angles: int  # number of 2π-periodic parameters, which come first in `parameters`
    readouts: tuple[Readout, ...] = ()
    # These are stored only if they are set, so that other circuits keep their digests.
    layout: QubitLayout | None = Field(default=None, exclude_if=not_)
    measured_qubits: tuple[int, ...] = Field(default=(), exclude_if=not_)  # by classical bit; empty if all, in order
    has_delay: bool = Field(default=False, exclude_if=not_)

    def __repr__(self) -> str:
        return repr(self.name)

    @property
    def variables(self) -> set[str]:
        """The variable names that an angle expression in this circuit may use."""
        input_names = {f"x{index}" for index in range(len(self.inputs))}
        parameter_names = {f"t{index}" for index in range(len(self.parameters))}
        return input_names | parameter_names

    def replace_fields(self, **fields: object) -> Circuit:
        """Return a validated copy with `fields` replaced."""
        return Circuit.model_validate(dict(self) | fields)

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        check_size(self.qubits, max(len(self.gates), len(self.parameters)))
        if not 0 <= self.angles <= len(self.parameters):
            raise ValueError(
                f"angles={self.angles} must be between 0 and the number of parameters, {len(self.parameters)}"
            )
        check_gates(self.gates, self.qubits, self.variables)
        check_readouts(self.readouts, self.qubits)
        self._check_qubit_indices()
        return self

    def _check_qubit_indices(self) -> None:
        qubits = set(self.measured_qubits)
        if layout := self.layout:
            qubits.update(layout.initial_qubits, layout.final_qubits)
            valid_qubits = {qubit for qubit in layout.physical_qubits if 0 <= qubit < layout.physical_qubit_count}
            if not len(valid_qubits) == len(layout.physical_qubits) == self.qubits:
                raise ValueError(f"layout needs a distinct physical qubit for each of {self.qubits} qubits")
        if not qubits <= set(range(self.qubits)):
            raise ValueError(f"layout and measured_qubits must have indices from 0 to {self.qubits - 1}")


def check_size(qubit_count: int = 1, gate_count: int = 0) -> None:
    """Raise ValueError if `qubit_count` or `gate_count` is outside the limits of a circuit."""
    if not 1 <= qubit_count <= MAX_QUBITS:
        raise ValueError(f"it has {qubit_count:,} qubits, and the limit is 1 to {MAX_QUBITS}")
    if gate_count > MAX_GATES:
        raise ValueError(f"it has over {MAX_GATES:,} gates or parameters, which is the limit")


def check_gates(gates: Sequence[Gate], qubit_count: int, variables: set[str]) -> None:
    """Raise ValueError unless each gate has distinct qubits below `qubit_count`, and a valid angle in `variables`."""
    for gate in gates:
        valid_qubits = {qubit for qubit in gate.qubits if 0 <= qubit < qubit_count}
        expected_count = GATE_QUBIT_COUNTS[gate.name]
        if not len(valid_qubits) == len(gate.qubits) == expected_count:
            raise ValueError(
                f"the gate {gate.name} has qubits={gate.qubits}, "
                f"and needs {expected_count} distinct indices from 0 to {qubit_count - 1}"
            )
        if bool(gate.angle) != (gate.name in ROTATIONS):
            requirement = "needs an angle" if gate.name in ROTATIONS else "takes no angle"
            raise ValueError(f"the gate {gate.name} on qubits={gate.qubits} {requirement}")
    for angle in {gate.angle for gate in gates} - {""}:
        angles.validate_angle(angle, variables)


def check_readouts(readouts: Sequence[Readout], qubit_count: int) -> None:
    """Raise ValueError unless `readouts` are within the limits, and are Pauli strings on `qubit_count` qubits."""
    labels = [label for readout in readouts for label, _ in readout.terms]
    if len(readouts) > MAX_READOUTS or len(labels) > MAX_TERMS:
        raise ValueError(
            f"it has {len(readouts):,} observables with {len(labels):,} Pauli strings in all, "
            f"and the limits are {MAX_READOUTS} and {MAX_TERMS:,}"
        )
    for index, readout in enumerate(readouts):
        if not readout.terms:
            raise ValueError(f"readouts[{index}] has no Pauli strings")
    for label in labels:
        if len(label) != qubit_count or set(label) - set("IXYZ"):
            raise ValueError(f"the observable {label} needs one of I, X, Y and Z for each of {qubit_count} qubits")


def build_readouts(observables: Sequence[str]) -> tuple[Readout, ...]:
    """Parse `observables` into readouts, so that observable i is output i."""
    return tuple(Readout(text, parse_terms(text), output) for output, text in enumerate(observables))
