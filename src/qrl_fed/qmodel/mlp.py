"""Multilayer perceptrons with ReLU, for the classical controls and the critics.

The parameter vector holds each layer's weights, of shape (output_count, input_count), followed by its biases.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from qrl_fed.jit import inlined, kernel, struct
from qrl_fed.jit.lanes import LANE_COUNT, allocate_aligned, load_lanes, maximum, store_lanes
from qrl_fed.qmodel.interface import backward, forward


@struct
class Mlp(NamedTuple):
    """The `Runner` of a network. Its buffers have a row for each unit of each layer, including the input layer."""

    widths: np.ndarray  # int64 [layers]: the inputs, each hidden layer, and the outputs
    live_indices: np.ndarray  # int64 [parameters]: every index
    activations: np.ndarray  # float32 [units, lanes]
    gradients: np.ndarray  # float32 [units, lanes]
    outputs: np.ndarray  # a view of the last rows of `activations`
    execution_counts: np.ndarray  # int64 [2]: the states evaluated, and 0 shots


def count_parameters(widths: tuple[int, ...]) -> int:
    """Return the number of weights and biases of a network with these layer widths."""
    return sum((input_count + 1) * output_count for input_count, output_count in pairwise(widths))


def make_mlp(widths: tuple[int, ...], lane_count: int) -> Mlp:
    """Allocate a runner for up to `lane_count` evaluations at once."""
    activations = allocate_aligned(sum(widths), lane_count)
    return Mlp(
        widths=np.array(widths),
        live_indices=np.arange(count_parameters(widths)),
        activations=activations,
        gradients=allocate_aligned(sum(widths), lane_count),
        outputs=activations[-widths[-1] :],
        execution_counts=np.zeros(2, np.int64),
    )


@forward.register(Mlp)
def _run_forward(
    network: Mlp, parameters: np.ndarray, states: np.ndarray, state_count: int, rng: np.random.Generator
) -> None:
    network.execution_counts[0] += len(parameters) * state_count
    for vector_index in range(len(parameters)):
        for column in range(0, state_count, LANE_COUNT):
            lane = vector_index * state_count + column
            for feature in range(network.widths[0]):
                store_lanes(network.activations, feature, lane, load_lanes(states, feature, column))
            _propagate_block(network, parameters[vector_index], lane)


@inlined
def _propagate_block(network: Mlp, parameters: np.ndarray, lane: int) -> None:
    """Compute the activations of all layers for the SIMD block that starts at `lane`."""
    activations = network.activations
    layer_offset = 0  # of the layer's weights in `parameters`
    input_row = 0  # of the layer's first input in `activations`
    for layer in range(1, len(network.widths)):
        input_count = network.widths[layer - 1]
        output_count = network.widths[layer]
        output_row = input_row + input_count
        inputs = activations[input_row:output_row]
        outputs = activations[output_row : output_row + output_count]
        biases = parameters[layer_offset + output_count * input_count :]
        for unit in range(output_count):
            store_lanes(outputs, unit, lane, biases[unit])
        _add_matrix_product(parameters[layer_offset:], input_count, 1, inputs, outputs, lane)
        if layer < len(network.widths) - 1:  # the last layer has no ReLU
            for unit in range(output_count):
                store_lanes(outputs, unit, lane, maximum(load_lanes(outputs, unit, lane), 0.0))
        layer_offset += (input_count + 1) * output_count
        input_row = output_row


@kernel
def _add_matrix_product(
    matrix: np.ndarray, row_stride: int, column_stride: int, inputs: np.ndarray, outputs: np.ndarray, lane: int
) -> None:
    """Add M @ `inputs` to `outputs`, in the SIMD block of columns that starts at `lane`.

    M[row, column] is `matrix[row * row_stride + column * column_stride]`. Four rows are summed at once, since a single
    sum would wait for each multiply-add to finish. Unsigned indices need no check for a negative value.
    """
    blocked_row_count = len(outputs) - len(outputs) % 4
    for row in range(0, blocked_row_count, 4):
        total_0 = load_lanes(outputs, row, lane)
        total_1 = load_lanes(outputs, row + 1, lane)
        total_2 = load_lanes(outputs, row + 2, lane)
        total_3 = load_lanes(outputs, row + 3, lane)
        for column in range(len(inputs)):
            block = load_lanes(inputs, column, lane)
            index = row * row_stride + column * column_stride
            total_0 = total_0 + matrix[np.uintp(index)] * block
            total_1 = total_1 + matrix[np.uintp(index + row_stride)] * block
            total_2 = total_2 + matrix[np.uintp(index + 2 * row_stride)] * block
            total_3 = total_3 + matrix[np.uintp(index + 3 * row_stride)] * block
        store_lanes(outputs, row, lane, total_0)
        store_lanes(outputs, row + 1, lane, total_1)
        store_lanes(outputs, row + 2, lane, total_2)
        store_lanes(outputs, row + 3, lane, total_3)
    for row in range(blocked_row_count, len(outputs)):
        total = load_lanes(outputs, row, lane)
        for column in range(len(inputs)):
            index = row * row_stride + column * column_stride
            total = total + matrix[np.uintp(index)] * load_lanes(inputs, column, lane)
        store_lanes(outputs, row, lane, total)


@backward.register(Mlp)
def _backpropagate(
    network: Mlp,
    parameters: np.ndarray,
    states: np.ndarray,
    output_gradients: np.ndarray,
    gradient: np.ndarray,
    rng: np.random.Generator,
) -> None:
    batch_size = output_gradients.shape[1]
    activations = network.activations
    gradients = network.gradients
    output_row = len(activations) - len(network.outputs)  # of the layer's first output in both buffers
    layer_offset = len(gradient)  # of the layer's weights in `parameters`
    for row in range(output_row):
        for lane in range(0, batch_size, LANE_COUNT):
            store_lanes(gradients, row, lane, 0)
    for output in range(len(network.outputs)):
        for lane in range(batch_size):
            gradients[output_row + output, lane] = output_gradients[output, lane]

    for layer in range(len(network.widths) - 1, 0, -1):
        input_count = network.widths[layer - 1]
        output_count = network.widths[layer]
        layer_offset -= (input_count + 1) * output_count
        input_row = output_row - input_count
        deltas = gradients[output_row : output_row + output_count]
        is_last_layer = layer == len(network.widths) - 1
        for unit in range(output_count):
            delta = deltas[unit]
            activation = activations[output_row + unit]
            total = np.float32(0)
            for lane in range(batch_size):
                delta[lane] = delta[lane] if activation[lane] > 0 or is_last_layer else np.float32(0)
                total += delta[lane]
            gradient[layer_offset + output_count * input_count + unit] = total  # of the bias
            for source in range(input_count):
                total = np.float32(0)
                for lane in range(batch_size):
                    total += delta[lane] * activations[input_row + source, lane]
                gradient[layer_offset + unit * input_count + source] = total
        if layer > 1:  # the inputs need no gradient
            input_gradients = gradients[input_row:output_row]
            for lane in range(0, batch_size, LANE_COUNT):
                _add_matrix_product(parameters[0][layer_offset:], 1, input_count, deltas, input_gradients, lane)
        output_row = input_row
