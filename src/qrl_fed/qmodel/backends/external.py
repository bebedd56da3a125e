"""The base of runners on external back ends. Each batch is one job, with a row of gate angles for each evaluation."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from qrl_fed.circuits import angles
from qrl_fed.circuits.to_qiskit import index_variable_angles
from qrl_fed.common.errors import InputError
from qrl_fed.qmodel.interface import RunnerOptions, backward, forward, forward_pairwise
from qrl_fed.qmodel.model import CircuitModel
from qrl_fed.qmodel.simulator.angle_codegen import SHIFTED_STEP_OFFSET
from qrl_fed.qmodel.simulator.runner import (
    NON_FINITE_ANGLE_MESSAGE,
    SimulatorRunner,
    apply_head,
    compute_gradient,
    is_near_tie,
)


class ExternalRunner(ABC):
    """A `Runner` that needs only `measure`. It provides the encoding, the head, adaptive shots and gradients.

    Attributes:
        model: The circuit.
        steps: The gates and noise channels to execute, before the rotation into a measurement basis.
        angle_columns: The column, in a row of angles, of each angle expression in `steps` that is not constant.
        workspace: The buffers, the counters and the compiled head.
    """

    def __init__(self, model: CircuitModel, options: RunnerOptions) -> None:
        workspace, steps = model.make_simulator(options, is_external=True)
        self.model = model
        self.steps = steps
        self.angle_columns = index_variable_angles(steps)
        self.workspace: SimulatorRunner = workspace
        self.outputs = workspace.outputs
        self.live_indices = workspace.live_indices
        self.execution_counts = workspace.execution_counts

    def __getattr__(self, name: str) -> Any:
        """Expose the workspace's fields, which the simulator's `compute_gradient` reads from its runner."""
        return getattr(self.workspace, name)

    @abstractmethod
    def measure(self, angle_rows: np.ndarray, shots: int, rng: np.random.Generator) -> np.ndarray:
        """Run one job.

        Args:
            angle_rows: Gate angles in radians, of shape (evaluation_count, len(angle_columns)).
            shots: The shots of each evaluation in each basis, or 0 for exact values.
            rng: The generator from which to seed the shots.

        Returns:
            The expectation of each part of each of `model.bases`, of shape (part_count, evaluation_count).
        """

    def compute_angle_rows(self, parameters: np.ndarray, states: np.ndarray) -> np.ndarray:
        """Compute the gate angles for each parameter vector on each state.

        Args:
            parameters: Shape (vector_count, parameter_count).
            states: Shape (feature_count, state_count), or (feature_count, vector_count, state_count) if each vector
                has its own.

        Returns:
            Shape (vector_count × state_count, len(angle_columns)).

        Raises:
            InputError: If an angle is not finite.
        """
        inputs = angles.evaluate_angle(angles.ENCODINGS[self.model.spec.encoding], lambda _: states.astype(float))
        shifts = np.pi / 2 - np.pi * np.arange(len(parameters))[:, None]  # +π/2 for the first vector, −π/2 for the next

        def get_variable(name: str) -> np.ndarray:
            index = int(name[1:])
            if name[0] == "s":
                return shifts if self.workspace.scratch[0, SHIFTED_STEP_OFFSET] == index else 0 * shifts
            if name[0] == "x":
                return inputs[index]
            return parameters[:, index, None].astype(float)

        angle_rows = np.empty((len(parameters), states.shape[-1], len(self.angle_columns)))
        for angle, column in self.angle_columns.items():
            angle_rows[:, :, column] = angles.evaluate_angle(angle, get_variable)
        if not np.isfinite(angle_rows).all():
            raise InputError(NON_FINITE_ANGLE_MESSAGE)
        return angle_rows.reshape(-1, len(self.angle_columns))


@forward.register(ExternalRunner)
def _run_forward(
    runner: ExternalRunner, parameters: np.ndarray, states: np.ndarray, state_count: int, rng: np.random.Generator
) -> None:
    _evaluate_states(runner, parameters, states[:, :state_count], rng)


@forward_pairwise.register(ExternalRunner)
def _run_pairwise(runner: ExternalRunner, parameters: np.ndarray, states: np.ndarray, rng: np.random.Generator) -> None:
    _evaluate_states(runner, parameters, states[:, : len(parameters), None], rng)


def _evaluate_states(
    runner: ExternalRunner, parameters: np.ndarray, states: np.ndarray, rng: np.random.Generator
) -> None:
    """Run one job. With adaptive shots, run a second job for the lanes whose best actions are nearly tied."""
    workspace = runner.workspace
    state_count = states.shape[-1]
    angle_rows = runner.compute_angle_rows(parameters, states)
    basis_count = len(runner.model.bases)
    runner.execution_counts[0] += len(angle_rows) * basis_count
    lanes = list(range(len(angle_rows)))
    previous_shots = 0
    for total_shots in dict.fromkeys((workspace.initial_shots, workspace.shots)):
        if lanes:
            job_shots = total_shots - previous_shots
            previous_weight = previous_shots / total_shots if previous_shots else 0
            means = runner.measure(angle_rows[lanes], job_shots, rng)
            readouts = workspace.readouts
            readouts[:, lanes] = previous_weight * readouts[:, lanes] + (1 - previous_weight) * means
            runner.execution_counts[1] += job_shots * len(lanes) * basis_count
        apply_head(workspace, parameters, state_count)
        lanes = [lane for lane in lanes if is_near_tie(workspace, lane)]
        previous_shots = total_shots


backward.register(ExternalRunner, compute_gradient)
