"""The qubits on which a custom circuit takes its features and is observed, and a summary of how it was read."""

from collections.abc import Sequence

from qrl_fed.circuits.description import Circuit, Gate, QubitLayout, Readout, build_readouts
from qrl_fed.circuits.observables import make_z_label
from qrl_fed.common.errors import InputError
from qrl_fed.common.text import format_count

_MAX_LISTED_NAMES = 64  # of trainable parameters, in a run's summary


def build_feature_map(circuit: Circuit, feature_count: int) -> list[Gate]:
    """Encode every feature and use every logical qubit at least once, in alternating layers of RY and RZ.

    Raises:
        InputError: If the positions of the logical qubits at the start of `circuit` are unknown.
    """
    qubits = circuit.layout.initial_qubits if circuit.layout else range(circuit.qubits)
    if not qubits:
        raise InputError(
            "the circuit has physical qubits and no inputs, so the qubits that take the features are unknown: "
            "add inputs x0, x1, …, or export the circuit before transpiling it"
        )
    gates = []
    for index in range(max(len(qubits), feature_count)):
        layer, position = divmod(index, len(qubits))
        gates.append(Gate("rz" if layer % 2 else "ry", (qubits[position],), f"x{index % feature_count}"))
    return gates


def select_readouts(circuit: Circuit, observables: Sequence[str] | None, output_count: int) -> tuple[Readout, ...]:
    """Return the readouts of a custom circuit.

    Args:
        circuit: The circuit, with any readouts that its file declares.
        observables: The setting `observables`, which takes precedence.
        output_count: The number of outputs. Without observables, output i is Z on the qubit that is measured into
            the i-th bit or, in a circuit without measurements, on logical qubit i.

    Raises:
        InputError: If the qubits to observe are unknown, ambiguous or too few.
    """
    if observables:
        return map_readouts(build_readouts(observables), circuit.layout)
    if circuit.readouts:
        return circuit.readouts
    if 0 < len(circuit.measured_qubits) < output_count:
        raise InputError(
            f"the circuit measures {format_count(len(circuit.measured_qubits), 'qubit')}, and has {output_count} "
            "outputs: measure a qubit for each output, or set observables"
        )
    logical_qubits = circuit.layout.final_qubits if circuit.layout else range(circuit.qubits)
    qubits = circuit.measured_qubits or logical_qubits
    if not qubits:
        raise InputError(
            "the circuit has physical qubits and no measurements, so the qubits to observe are unknown: "
            "measure a qubit for each output, or set observables"
        )
    return build_readouts([make_z_label(circuit.qubits, 1 << qubit) for qubit in qubits[:output_count]])


def map_readouts(readouts: Sequence[Readout], layout: QubitLayout | None) -> tuple[Readout, ...]:
    """Convert readouts on logical or physical qubits to the circuit's qubits. Raise InputError if neither fits."""
    if layout is None:
        return tuple(readouts)
    mapped_readouts = []
    for readout in readouts:
        terms = tuple((_map_label(label, layout), coefficient) for label, coefficient in readout.terms)
        mapped_readouts.append(readout._replace(terms=terms))
    return tuple(mapped_readouts)


def _map_label(label: str, layout: QubitLayout) -> str:
    """Convert a Pauli string, whose length tells whether it is on the logical or the physical qubits."""
    paulis = label[::-1]
    candidates = set()
    if len(label) == len(layout.final_qubits):
        paulis_by_qubit = dict(zip(layout.final_qubits, paulis, strict=True))
        candidates.add("".join(paulis_by_qubit.get(qubit, "I") for qubit in range(len(layout.physical_qubits))))
    if len(label) >= layout.physical_qubit_count:
        for qubit, pauli in enumerate(paulis):
            if pauli != "I" and qubit not in layout.physical_qubits:
                raise InputError(
                    f"the observable {label} acts on physical qubit {qubit}, which the circuit does not use: "
                    "apply the circuit's layout to the observable"
                )
        candidates.add("".join(paulis[qubit] for qubit in layout.physical_qubits))
    if len(candidates) > 1:
        raise InputError(
            f"the observable {label} could be on the logical or the physical qubits, which the circuit's layout "
            "permutes: give the circuit and its observables as they were before transpiling"
        )
    if not candidates:
        logical_option = f", or of the {len(layout.final_qubits)} logical ones" if layout.final_qubits else ""
        raise InputError(
            f"the observable {label} needs one of I, X, Y and Z for each of the "
            f"{layout.physical_qubit_count} physical qubits{logical_option}"
        )
    return candidates.pop()[::-1]


def describe_custom_circuit(
    circuit: Circuit | None, features: Sequence[str], actions: Sequence[str]
) -> list[tuple[str, str]]:
    """Return a label and a text for the inputs, trainable parameters and observables. A built-in circuit has none."""
    if circuit is None or not circuit.name:
        return []
    inputs = ", ".join(f"{name} ({feature})" for name, feature in zip(circuit.inputs, features, strict=False))
    parameters = ", ".join(circuit.parameters[:_MAX_LISTED_NAMES]) or "none"
    if len(circuit.parameters) > _MAX_LISTED_NAMES:
        parameters += f" and {len(circuit.parameters) - _MAX_LISTED_NAMES:,} more"
    readouts = zip(circuit.readouts, actions, strict=False)
    observables = ", ".join(f"{readout.name} ({action})" for readout, action in readouts)
    rows = [("inputs", inputs), ("trained", parameters), ("observables", observables)]
    if circuit.layout:
        rows.append(("physical qubits", ", ".join(map(str, circuit.layout.physical_qubits))))
    return rows
