"""The output of `qrl-fed inspect`: a model as text or as OpenQASM 3, and which of its parts affect an output.

Throughout, `parameters` is the trained float32 array of shape (parameter_count,), or None for an untrained model.
"""

import re
from collections.abc import Iterator
from functools import cache

import numpy as np

from qrl_fed.circuits import angles
from qrl_fed.circuits.custom import describe_custom_circuit
from qrl_fed.circuits.input_names import has_input_stem
from qrl_fed.circuits.observables import format_terms
from qrl_fed.common.errors import InputError
from qrl_fed.common.text import format_count
from qrl_fed.qmodel.model import CircuitModel, Model
from qrl_fed.report.formatting import describe_routing
from qrl_fed.rl.rollout import SHADOW_GAIN

# Rewrites an encoding's formula with the functions that other languages have.
_STANDARD_FUNCTIONS = {"arctan(": "atan(", "clip(u)": "min(max(u, -1), 1)"}


def describe_model(
    name: str, model: Model, parameters: np.ndarray | None, terminal_width: int, value_network_parameters: int
) -> Iterator[str]:
    """Yield the lines that draw the model and list its live and dead features and parameters."""
    if isinstance(model, CircuitModel):
        circuit = model.circuit
        live_gates = f"{len(model.light_cone)} of its {len(circuit.gates)} gates"
        yield f"{name}: {circuit.qubits} qubits; {live_gates} reach an output\n"
        yield f"{_draw_circuit(model, parameters, terminal_width)}\n"
        yield from _iter_formulas(model, parameters)
        if model.spec.routed:
            yield describe_routing(model.spec.routed.summarise_routing())
    else:
        yield f"{name}: a network of {' → '.join(map(str, model.widths))} units"
    yield ""
    for label, text in _iter_model_properties(model, value_network_parameters):
        yield f"{label:<16} {text}"


def _iter_model_properties(model: Model, value_network_parameters: int) -> Iterator[tuple[str, str]]:
    features = model.spec.features
    yield from describe_custom_circuit(model.spec.circuit, features, model.spec.actions)
    dead_features = [name for index, name in enumerate(features) if index not in model.live_features]
    yield "live features", ", ".join(features[index] for index in model.live_features) or "none"
    yield "dead features", ", ".join(dead_features) or "none"

    live_indices = model.live_indices
    dead_indices = np.setdiff1d(np.arange(model.parameter_count), live_indices)
    yield "live parameters", f"{len(live_indices):,} of {model.parameter_count:,}: {_format_ranges(live_indices)}"
    yield "dead parameters", f"{len(dead_indices)}: {_format_ranges(dead_indices)}" if len(dead_indices) else "none"
    if isinstance(model, CircuitModel) and model.circuit.name:
        yield "live by name", _format_live_parameter_names(model)

    angle_text = f"{format_count(model.angle_count, 'angle')} of {model.codec.bits} bits"
    weight_text = f"{format_count(model.parameter_count - model.angle_count, 'weight')} of 32"
    yield "payload", f"{model.codec.payload_bytes:,} bytes: {angle_text} and {weight_text}"
    if value_network_parameters:
        yield "value network", f"{value_network_parameters:,} classical parameters on each client, for training only"


def _format_live_parameter_names(model: CircuitModel) -> str:
    names = model.circuit.parameters
    indices = [index for index in model.live_indices.tolist() if index < len(names)]  # the head's have no name
    text = ", ".join(names[index] if index < model.angle_count else f"{names[index]}*" for index in indices)
    if len(names) > model.angle_count:
        text += "  (* not periodic)"
    return text


def _format_ranges(indices: np.ndarray) -> str:
    """Format sorted indices as ranges: 0, 1, 2, 5 becomes "0-2, 5"."""
    groups = np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1)
    return ", ".join(f"{group[0]}-{group[-1]}" if len(group) > 1 else f"{group[0]}" for group in groups)


def to_qasm(model: Model, parameters: np.ndarray | None) -> str:
    """Export the circuit with `parameters` bound, or else as inputs. Comments define its inputs and outputs."""
    if not isinstance(model, CircuitModel):
        raise InputError("--qasm needs a circuit, and this model is a network")
    circuit = model.circuit
    input_names = [f"x{index}" for index in range(len(circuit.inputs))]
    if parameters is None:
        parameter_texts = _get_qasm_parameter_names(model)
        input_names += parameter_texts
    else:
        parameter_texts = [f"({value:.9g})" for value in parameters[: len(circuit.parameters)].tolist()]
    substitutions = _build_substitutions(parameter_texts)

    lines = [
        "OPENQASM 3.0;",
        *(f"// {formula}" for formula in _iter_formulas(model, parameters)),
        *(f"// observable: {observable}" for observable in _iter_observables(model, parameters)),
        'include "stdgates.inc";',
        *(f"input float[64] {name};" for name in input_names),
        f"qubit[{circuit.qubits}] q;",
    ]
    for gate in circuit.gates:
        argument = f"({angles.rename_variables(gate.angle, substitutions)})" if gate.angle else ""
        operands = ", ".join(f"q[{qubit}]" for qubit in gate.qubits)
        lines.append(f"{gate.name}{argument} {operands};")
    return "\n".join(lines)


def _get_qasm_parameter_names(model: CircuitModel) -> list[str]:
    """Return the circuit's parameter names as OpenQASM identifiers, or theta0, theta1, … if any is unusable."""
    names = [re.sub(r"\[(\d+)\]$", r"_\1", name) for name in model.circuit.parameters]
    if len(set(names)) == len(names) and all(map(_is_safe_identifier, names)) and not any(map(has_input_stem, names)):
        return names
    return [f"theta{index}" for index in range(len(names))]


def _is_safe_identifier(name: str) -> bool:
    """Accept identifiers that end in a digit: no keyword does, and no standard gate but u1, u2 and u3."""
    return bool(re.fullmatch(r"[^\W\d]\w*\d", name)) and name not in ("u1", "u2", "u3")


def _build_substitutions(parameter_texts: list[str]) -> dict[str, str]:
    """Map the variables t0, t1, … of the gates' angle expressions to `parameter_texts`."""
    return {f"t{index}": text for index, text in enumerate(parameter_texts)}


def _draw_circuit(model: CircuitModel, parameters: np.ndarray | None, terminal_width: int) -> str:
    from qiskit import QuantumCircuit
    from qiskit.circuit import Parameter

    from qrl_fed.circuits.to_qiskit import append_gate

    names = model.circuit.parameters
    if parameters is None:
        parameter_texts = [name.replace("theta", "θ") for name in names]
    else:
        parameter_texts = [f"{value:.2f}" for value in parameters[: len(names)].tolist()]
    substitutions = _build_substitutions(parameter_texts)
    qiskit_circuit = QuantumCircuit(model.circuit.qubits)
    get_parameter = cache(Parameter)  # Qiskit rejects two Parameter objects with the same name
    for gate in model.circuit.gates:
        if angles.find_variables(gate.angle):
            label = get_parameter(angles.rename_variables(gate.angle, substitutions))
            getattr(qiskit_circuit, gate.name)(label, *gate.qubits)
        else:
            append_gate(qiskit_circuit, gate, {}, ())
    return str(qiskit_circuit.draw("text", fold=terminal_width))


def _get_head_coefficients(model: CircuitModel, parameters: np.ndarray | None) -> tuple[list[float], list[float]]:
    """Return the weight of each readout, and the bias of each output."""
    head = model.head
    coefficients = head.default_coefficients
    if parameters is not None:
        coefficients = np.where(
            head.parameter_indices < 0, head.default_coefficients, parameters[head.parameter_indices]
        )
    readout_count = len(model.circuit.readouts)
    return coefficients[:readout_count].tolist(), coefficients[readout_count:].tolist()


def _iter_observables(model: CircuitModel, parameters: np.ndarray | None) -> Iterator[str]:
    """Yield each output as one sum of Pauli strings, which includes the head's weights and bias."""
    weights, biases = _get_head_coefficients(model, parameters)
    for output_index, bias in enumerate(biases):
        terms = []
        for readout, weight in zip(model.circuit.readouts, weights, strict=True):
            if readout.output == output_index:
                terms += [(label, float(f"{coefficient * weight:.7g}")) for label, coefficient in readout.terms]
        if bias:
            terms.append(("I" * model.circuit.qubits, float(f"{bias:.7g}")))
        yield format_terms(tuple(terms))


def _iter_formulas(model: CircuitModel, parameters: np.ndarray | None) -> Iterator[str]:
    """Yield the formula of each input in terms of its feature, and of each output in terms of the readouts."""
    spec = model.spec
    encoding = angles.ENCODINGS[spec.encoding]
    for internal_text, standard_text in _STANDARD_FUNCTIONS.items():
        encoding = encoding.replace(internal_text, standard_text)
    for index, (name, scale) in enumerate(zip(spec.features, spec.scales, strict=True)):
        offset = spec.feature_offsets[index]
        centred_feature = f"({name} - {offset!r})".replace("- -", "+ ") if offset else name
        scaled_feature = centred_feature if scale == 1 else f"{scale:.7g}*{centred_feature}"
        if spec.bound and index >= spec.recurrent:
            scaled_feature = f"{spec.bound:g}*tanh({scaled_feature}/{spec.bound:g})"
        yield f"x{index} = {angles.rename_variables(encoding, {'u': scaled_feature})}"

    weights, biases = _get_head_coefficients(model, parameters)
    output_names = [*(f"Q({action})" for action in spec.actions), f"next shadow / {SHADOW_GAIN}"]
    for output_index, bias in enumerate(biases):
        terms = [
            f"{weight:.7g}*<{readout.name}>"
            for readout, weight in zip(model.circuit.readouts, weights, strict=True)
            if readout.output == output_index
        ]
        if bias:
            terms.append(f"{bias:.7g}")
        yield f"{output_names[output_index]} = {' + '.join(terms)}"
