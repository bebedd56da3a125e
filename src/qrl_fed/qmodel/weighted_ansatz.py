"""The default circuit for an environment: data re-uploading with a trained weight on each input."""

import math
from collections.abc import Collection
from itertools import combinations, islice

from qrl_fed.circuits.description import Circuit, Gate, Readout
from qrl_fed.common.errors import InputError
from qrl_fed.config.groups import ModelSettings
from qrl_fed.qmodel.ansatz import MAX_QUBITS, build_entangling_layer, build_parity_readout

PARAMETER_BUDGET = 56  # 224 bytes of float32; it determines the default number of layers
BASE_QUBIT_COUNT = 4  # more features than this take turns by layer
MAX_FEATURES_PER_QUBIT = 4  # beyond this the circuit gains qubits, up to MAX_QUBITS
# An input weight is its parameter plus one of these, since parameters start near 0.
WEIGHT_OFFSET = "0.5"
BINARY_WEIGHT_OFFSET = "pi/2"  # of a binary feature's first gate, which then maps -1 and 1 to orthogonal states


def build_weighted_circuit(
    settings: ModelSettings, feature_count: int, action_count: int, binary_indices: Collection[int] = ()
) -> Circuit:
    """Build layers of RY(w·x + θ) and RZ(θ′) on each qubit, each followed by CNOTs.

    The last layer has no RZ, which would not change a measurement of Z. It has CNOTs only if it encodes a feature
    that no earlier layer does, which could otherwise reach no output.

    Args:
        settings: The model's settings. If `layers` is unset, there are as many as PARAMETER_BUDGET allows.
        feature_count: The number of inputs.
        action_count: The number of outputs.
        binary_indices: The indices of the features whose values are -1 and 1.

    Returns:
        The circuit. Its parameters are the angles θ and θ′, and then the input weights.

    Raises:
        InputError: If `settings.layers` is too small for the features.
    """
    qubit_count, layer_count = _select_shape(settings.layers, feature_count, action_count)
    angle_count = (2 * layer_count - 1) * qubit_count
    weight_count = layer_count * qubit_count
    angle_indices = iter(range(angle_count))
    weight_indices = iter(range(angle_count, angle_count + weight_count))
    feature_stride = qubit_count if feature_count > qubit_count else 1  # from one layer to the next
    pending_binary_indices = set(binary_indices)
    gates = []
    for layer in range(layer_count):
        is_last_layer = layer == layer_count - 1
        for qubit in range(qubit_count):
            feature = (layer * feature_stride + qubit) % feature_count
            offset = BINARY_WEIGHT_OFFSET if feature in pending_binary_indices else WEIGHT_OFFSET
            pending_binary_indices.discard(feature)
            gates.append(
                Gate("ry", (qubit,), f"(t{next(weight_indices)} + {offset})*x{feature} + t{next(angle_indices)}")
            )
            if not is_last_layer:
                gates.append(Gate("rz", (qubit,), f"t{next(angle_indices)}"))
        if not is_last_layer or feature_count > layer * qubit_count:
            gates += build_entangling_layer(settings.entanglement, qubit_count)
    return Circuit(
        qubits=qubit_count,
        gates=tuple(gates),
        inputs=tuple(f"x{index}" for index in range(feature_count)),
        parameters=(
            *(f"theta{index}" for index in range(angle_count)),
            *(f"w{index}" for index in range(weight_count)),
        ),
        angles=angle_count,
        readouts=_build_readouts(qubit_count, action_count),
    )


def _select_shape(layer_count: int | None, feature_count: int, action_count: int) -> tuple[int, int]:
    """Return the numbers of qubits and layers. `layer_count` is the user's setting."""
    features_per_qubit = min(layer_count or MAX_FEATURES_PER_QUBIT, MAX_FEATURES_PER_QUBIT)
    qubit_count = max(min(feature_count, BASE_QUBIT_COUNT), action_count, math.ceil(feature_count / features_per_qubit))
    qubit_count = min(qubit_count, MAX_QUBITS)
    min_layer_count = math.ceil(feature_count / qubit_count)
    if layer_count is None:
        # A layer has three parameters on each qubit, and the last layer has two.
        return qubit_count, max((PARAMETER_BUDGET + qubit_count) // (3 * qubit_count), min_layer_count + 1)
    if layer_count < min_layer_count:
        raise InputError(f"{feature_count} features need layers = {min_layer_count} or more, not {layer_count}")
    return qubit_count, layer_count


def _build_readouts(qubit_count: int, action_count: int) -> tuple[Readout, ...]:
    """Read Z on one qubit for each action or, when there are more actions than qubits, a parity of several."""
    parities = (parity for size in range(1, qubit_count + 1) for parity in combinations(range(qubit_count), size))
    return tuple(
        build_parity_readout(qubit_count, parity, action)
        for action, parity in enumerate(islice(parities, action_count))
    )
