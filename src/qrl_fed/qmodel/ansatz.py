"""Builds a `ModelSpec` from the settings: for a custom circuit, a built-in ansatz or a classical network."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
from pydantic import ValidationError

from qrl_fed.circuits import angles
from qrl_fed.circuits.bases import decompose_into_z_strings, group_measurement_bases
from qrl_fed.circuits.custom import build_feature_map, select_readouts
from qrl_fed.circuits.description import Circuit, Gate, Readout
from qrl_fed.circuits.light_cone import find_light_cone
from qrl_fed.circuits.observables import make_z_label
from qrl_fed.common.errors import InputError
from qrl_fed.common.text import format_count
from qrl_fed.config.groups import ModelSettings
from qrl_fed.presets import MODELS, VERSIONS, Version
from qrl_fed.qmodel.spec import ModelSpec

MAX_QUBITS = 8  # of a built-in circuit

ParityWeights = dict[tuple[int, ...], float]  # one output: the weight of each Z parity, keyed by its qubits


def make_spec(
    settings: ModelSettings,
    features: Sequence[str],
    actions: Sequence[str],
    task_preset: Version | None = None,
    task_circuit: Circuit | None = None,
) -> ModelSpec:
    """Build the spec of the model that `settings` describes.

    A built-in circuit gains qubits if there are more features than qubits, and repeats features if there are fewer.
    The shadow qubit, which carries the recurrent state, is qubit 0.

    Args:
        settings: The model's settings.
        features: The names of the inputs, without the recurrent one.
        actions: The names of the outputs, without the recurrent one.
        task_preset: A circuit preset that replaces `settings.version`. With it, features that outnumber the qubits
            are encoded in successive layers.
        task_circuit: A complete circuit that replaces the built-in one.

    Raises:
        InputError: If the features or actions do not fit the model.
    """
    preset = task_preset or VERSIONS[settings.version]
    architecture = MODELS[settings.model]
    if not task_circuit:
        _check_feature_count(settings, len(features), has_task_preset=task_preset is not None)
    if settings.shadow and architecture.ansatz != "layered":
        raise InputError(f"model = {settings.model!r} cannot hold a shadow qubit: add shadow = false")
    recurrent_names = ("shadow",) if settings.shadow else ()
    features = (*recurrent_names, *features)
    circuit = task_circuit
    if settings.circuit:
        circuit = _complete_custom_circuit(settings.circuit, settings, features, (*actions, *recurrent_names))
    elif architecture.ansatz and not task_circuit:
        inputs = [f"x{qubit % len(features)}" for qubit in range(max(preset.qubits, len(features)))]
        circuit = ANSATZES[architecture.ansatz](settings, preset, inputs, len(actions))
    return ModelSpec(
        features=features,
        scales=tuple((settings.scales or {}).get(name, 1.0) for name in features),
        actions=tuple(actions),
        recurrent=settings.shadow,
        circuit=circuit,
        encoding=settings.encoding,
        head=settings.head,
        hidden=settings.hidden_widths if architecture.hidden is None else architecture.hidden,
        init_range=settings.init_range,
    )


def _check_feature_count(settings: ModelSettings, feature_count: int, has_task_preset: bool) -> None:
    ansatz = MODELS[settings.model].ansatz
    max_feature_count = MAX_QUBITS - 1 if settings.shadow else MAX_QUBITS
    if has_task_preset:
        if ansatz == "layered":
            max_feature_count *= settings.layer_count
        if ansatz and not settings.circuit and feature_count > max_feature_count:
            raise InputError(
                f"{feature_count} features are too many: "
                f"with layers = {settings.layer_count}, this circuit takes {max_feature_count}"
            )
    elif feature_count == 0 or (not settings.circuit and feature_count > max_feature_count):
        raise InputError(f"features has {feature_count}, and version {settings.version} takes 1 to {max_feature_count}")


def _complete_custom_circuit(
    circuit: Circuit, settings: ModelSettings, features: Sequence[str], outputs: Sequence[str]
) -> Circuit:
    """Add the observables to a user's circuit, and prepend a feature map if it has no inputs."""
    gates = circuit.gates
    inputs = circuit.inputs
    if not inputs:
        gates = (*build_feature_map(circuit, len(features)), *gates)
        inputs = tuple(f"x{index}" for index in range(len(features)))
    readouts = select_readouts(circuit, settings.observables, len(outputs))
    _check_circuit_arity(len(inputs), "input", features, "features")
    _check_circuit_arity(len(readouts), "observable", outputs, "outputs")
    try:
        circuit = circuit.replace_fields(gates=gates, inputs=inputs, readouts=readouts)
        group_measurement_bases(circuit)
    except ValidationError as error:
        raise InputError(error.errors()[0]["msg"].removeprefix("Value error, ")) from None
    except ValueError as error:
        raise InputError(str(error)) from None

    live_prefixes = {name[0] for gate in find_light_cone(circuit) for name in angles.find_variables(gate.angle)}
    if "x" not in live_prefixes:
        raise InputError("no input of the circuit can change its observables: measure other qubits, or other Paulis")
    if "t" not in live_prefixes and not settings.head:
        raise InputError("no parameter of the circuit can change its observables: measure others, or add head = true")
    return circuit


def _check_circuit_arity(count: int, noun: str, expected_names: Sequence[str], expected_noun: str) -> None:
    if count != len(expected_names):
        raise InputError(
            f"the circuit has {format_count(count, noun)}, "
            f"and needs one for each of the {len(expected_names)} {expected_noun}: {', '.join(expected_names)}"
        )


def _assemble_circuit(qubit_count: int, inputs: list[str], gates: list[Gate], readouts: list[Readout]) -> Circuit:
    """Make a built-in circuit, in which each parameter is the angle of exactly one gate."""
    parameter_count = sum(gate.angle.startswith("t") for gate in gates)
    return Circuit(
        qubits=qubit_count,
        gates=tuple(gates),
        inputs=tuple(dict.fromkeys(inputs)),
        parameters=tuple(f"theta{index}" for index in range(parameter_count)),
        angles=parameter_count,
        readouts=tuple(readouts),
    )


def _build_layered_circuit(settings: ModelSettings, preset: Version, inputs: list[str], action_count: int) -> Circuit:
    """Build a data re-uploading circuit. Each layer encodes the features, applies trained RY and RZ, and entangles."""
    qubit_count = min(len(inputs), MAX_QUBITS)
    gates = []
    for layer in range(settings.layer_count):
        for qubit in range(qubit_count):
            index = layer * qubit_count + qubit
            gates += [
                Gate("ry", (qubit,), inputs[index % len(inputs)]),
                Gate("ry", (qubit,), f"t{2 * index}"),
                Gate("rz", (qubit,), f"t{2 * index + 1}"),
            ]
        gates += build_entangling_layer(settings.entanglement, qubit_count)
    readouts = []
    for output, parity_weights in enumerate(_select_outputs(settings, preset, qubit_count, action_count)):
        for parity, weight in parity_weights.items():
            readouts.append(build_parity_readout(qubit_count, parity, output, weight))
    return _assemble_circuit(qubit_count, inputs, gates, readouts)


def build_parity_readout(qubit_count: int, parity: Sequence[int], output: int, weight: float = 1.0) -> Readout:
    """Return a readout that adds `weight` times the product of Z on the qubits in `parity` to an output."""
    name = "".join(f"Z{qubit}" for qubit in parity)
    label = make_z_label(qubit_count, sum(1 << qubit for qubit in parity))
    return Readout(name, ((label, 1.0),), output, weight)


def _select_outputs(
    settings: ModelSettings, preset: Version, qubit_count: int, action_count: int
) -> list[ParityWeights]:
    """Return the preset's first `action_count` outputs, followed by its last output if there is a shadow qubit."""
    preset_name = f"version {settings.version}"
    if not 2 <= qubit_count <= MAX_QUBITS:
        raise InputError(f"{preset_name} has {qubit_count} qubits, and a version takes 2 to {MAX_QUBITS}")
    output_count = action_count + 1 if settings.shadow else action_count
    if len(preset.outputs) < output_count:
        enabled_settings = [key for key in ("skip", "drop", "shadow") if getattr(settings, key)]
        subject = " and ".join(enabled_settings) or "a policy"
        raise InputError(f"{subject} needs {output_count} outputs, and {preset_name} has {len(preset.outputs)}")
    outputs = list(preset.outputs[:action_count])
    if settings.shadow:
        outputs.append(preset.outputs[-1])
    for parity_weights in outputs:
        for parity in parity_weights or [()]:  # an output with no terms is reported as an empty parity
            if not parity or len(set(parity)) < len(parity) or not set(parity) <= set(range(qubit_count)):
                raise InputError(
                    f"{preset_name} reads the qubits {parity}: name some of 0 to {qubit_count - 1}, each once"
                )
    return outputs


def _build_dina_circuit(settings: ModelSettings, _: Version, inputs: list[str], action_count: int) -> Circuit:
    """Build RX encoding, a ZZ feature map and RealAmplitudes. The outputs are the first outcomes' probabilities."""
    qubit_count = len(inputs)
    gates = []
    for qubit in range(qubit_count):
        phase = Gate("rz", (qubit,), inputs[qubit])
        gates += [Gate("rx", (qubit,), inputs[qubit]), Gate("h", (qubit,)), phase, phase]
    for control, target in combinations(range(qubit_count), 2):
        angle = f"2*(pi - {inputs[control]})*(pi - {inputs[target]})"
        gates += [Gate("cx", (control, target)), Gate("rz", (target,), angle), Gate("cx", (control, target))]
    for layer in range(settings.layer_count + 1):
        if layer:
            gates += build_entangling_layer(settings.entanglement, qubit_count)
        gates += [Gate("ry", (qubit,), f"t{layer * qubit_count + qubit}") for qubit in range(qubit_count)]

    # A probability is about 2^-qubit_count, which is too small for a Q-value. This weight makes its mean one half.
    weight = 2 ** (qubit_count - 1)
    readouts = []
    for output, z_strings in enumerate(decompose_into_z_strings(np.eye(action_count, 2**qubit_count))):
        terms = tuple((make_z_label(qubit_count, mask), coefficient) for mask, coefficient in z_strings.items())
        readouts.append(Readout(f"P({output:0{qubit_count}b})", terms, output, weight))
    return _assemble_circuit(qubit_count, inputs, gates, readouts)


def build_entangling_layer(entanglement: str, qubit_count: int) -> list[Gate]:
    """Return the CNOTs of one layer, for a value of the setting `entanglement`."""
    gate_count = {"none": 0, "linear": qubit_count - 1, "ring": qubit_count}[entanglement]
    return [Gate("cx", (qubit, (qubit + 1) % qubit_count)) for qubit in range(gate_count)]


ANSATZES = {"layered": _build_layered_circuit, "dina": _build_dina_circuit}
