"""The back end that runs a circuit on Qiskit Aer."""

import time
from collections.abc import Sequence
from datetime import timedelta
from functools import cache

import numpy as np
from qiskit import QuantumCircuit
from qiskit.quantum_info import PTM, Kraus
from qiskit_aer import AerSimulator
from qiskit_aer.noise import NoiseModel, ReadoutError

from qrl_fed.circuits.bases import apply_to_each_bit
from qrl_fed.circuits.noise import NoiseStep, SparseTransferMatrix, Step, to_qiskit_order
from qrl_fed.circuits.to_qiskit import append_gate, make_placeholder_parameters
from qrl_fed.qmodel.backends.backend import Backend
from qrl_fed.qmodel.backends.cost_estimate import JobGroup
from qrl_fed.qmodel.backends.external import ExternalRunner
from qrl_fed.qmodel.interface import RunnerOptions
from qrl_fed.qmodel.model import CircuitModel, evaluate_model

TIMING_REPEATS = 3  # the fastest of this many jobs gives the estimate, which excludes warm-up
MAX_TIMED_EVALUATIONS = 64  # in one timed job; a larger batch is estimated as several such jobs


class AerBackend(Backend):
    """Runs each batch as one Aer job, and estimates a workload's duration by timing sample jobs."""

    estimates_upper_bound = False
    runs_in_lockstep = False

    def make_runner(self, model: CircuitModel, options: RunnerOptions) -> AerRunner:
        return AerRunner(model, options)

    def estimate_cost(self, model: CircuitModel, groups: Sequence[JobGroup]) -> str:
        seconds = 0.0
        for group in groups:
            evaluations_per_job = min(round(group.evaluation_count / group.job_count), MAX_TIMED_EVALUATIONS)
            job_count = group.evaluation_count / evaluations_per_job
            seconds += job_count * _measure_job_seconds(model, evaluations_per_job, group.shots)
        return f"On Aer this should take about {timedelta(seconds=round(seconds))} (h:mm:ss) on one core."


def _measure_job_seconds(model: CircuitModel, evaluation_count: int, shots: int) -> float:
    rng = np.random.default_rng(0)
    runner = model.make_runner(evaluation_count, shots)
    states = rng.random((evaluation_count, len(model.spec.features)))
    durations = []
    for _ in range(TIMING_REPEATS):
        start_time = time.perf_counter()
        evaluate_model(runner, model.init_parameters(rng)[None], states, rng)
        durations.append(time.perf_counter() - start_time)
    return min(durations)


@cache
def to_kraus_channel(transfer: SparseTransferMatrix, qubit_count: int) -> Kraus:
    """Convert a sparse Pauli transfer matrix to a Qiskit channel."""
    matrix = np.zeros((4**qubit_count, 4**qubit_count))
    for row, column, value in transfer:
        matrix[row, column] = value
    return Kraus(PTM(to_qiskit_order(matrix)))


class AerRunner(ExternalRunner):
    """Holds a parameterised Qiskit circuit for each measurement basis, and an `AerSimulator`."""

    def __init__(self, model: CircuitModel, options: RunnerOptions) -> None:
        super().__init__(model, options)
        routed = model.routed
        self.placeholders = make_placeholder_parameters(self.angle_columns)
        self.circuits = [self._build_circuit(basis_rotation, options.shots) for basis_rotation in routed.endings]
        readout_noise = NoiseModel()
        for wire, confusion in zip(routed.wires, routed.confusion_matrices, strict=True):
            readout_noise.add_readout_error(ReadoutError(confusion), [wire])
        method = "density_matrix" if routed.transfers else "statevector"
        # Clients already run in parallel, so each job uses one thread.
        self.simulator = AerSimulator(method=method, noise_model=readout_noise, max_parallel_threads=1)

    def _build_circuit(self, basis_rotation: Sequence[Step], shots: int) -> QuantumCircuit:
        routed = self.model.routed
        circuit = QuantumCircuit(len(routed.layout), len(routed.wires))
        for step in (*self.steps, *basis_rotation):
            if isinstance(step, NoiseStep):
                circuit.append(to_kraus_channel(routed.transfers[step.transfer], len(step.qubits)), step.qubits)
            else:
                append_gate(circuit, step, self.angle_columns, self.placeholders)
        if shots:
            circuit.measure(routed.wires, circuit.clbits)
        else:
            circuit.save_probabilities(routed.wires)
        return circuit

    def measure(self, angle_rows: np.ndarray, shots: int, rng: np.random.Generator) -> np.ndarray:
        evaluation_count = len(angle_rows)
        bindings = [dict(zip(self.placeholders, angle_rows.T.tolist(), strict=True))] * len(self.circuits)
        seed = int(rng.integers(2**31)) if shots else 0
        job = self.simulator.run(self.circuits, parameter_binds=bindings, shots=shots or 1, seed_simulator=seed)
        results = [experiment.data for experiment in job.result().results]
        expectations = []
        for basis_index, values in enumerate(self.model.shot_values):
            probabilities = np.zeros((evaluation_count, values.shape[1]))
            for row, data in zip(probabilities, results[basis_index * evaluation_count :], strict=False):
                if shots:
                    row[[int(outcome, 16) for outcome in data.counts]] = np.divide(list(data.counts.values()), shots)
                else:
                    row[:] = data.probabilities
            if not shots:  # Aer applies readout errors only to sampled outcomes
                values = apply_to_each_bit(self.model.routed.confusion_matrices, values)
            expectations.append(values @ probabilities.T)
        return np.concatenate(expectations)
