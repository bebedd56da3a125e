"""The back end for a user's Qiskit SamplerV2, which returns the outcome of each shot."""

import numpy as np
from qiskit.primitives import BasePrimitiveJob, PrimitiveResult

from qrl_fed.config.groups import BackendSettings
from qrl_fed.qmodel.backends.primitive import PrimitiveBackend, PrimitiveRunner, build_transpiled_circuit
from qrl_fed.qmodel.interface import RunnerOptions
from qrl_fed.qmodel.model import CircuitModel


class SamplerBackend(PrimitiveBackend):
    """Measures every qubit in each basis, and averages the observables' eigenvalues over the shots."""

    def make_runner(self, model: CircuitModel, options: RunnerOptions) -> SamplerRunner:
        return SamplerRunner(model, options)

    def needs_shots(self, settings: BackendSettings) -> bool:
        return True


class SamplerRunner(PrimitiveRunner):
    """Holds a transpiled circuit for each basis."""

    def __init__(self, model: CircuitModel, options: RunnerOptions) -> None:
        super().__init__(model, options)
        self.circuits = [
            build_transpiled_circuit(model, (*self.steps, *basis.get_rotation_gates()), is_measured=True)
            for basis in model.bases
        ]

    def submit_job(self, angle_rows: np.ndarray, shots: int) -> BasePrimitiveJob:
        pubs = [(circuit, angle_rows[:, columns]) for circuit, columns in self.circuits]
        return self.primitive.run(pubs, shots=shots)

    def read_expectations(self, result: PrimitiveResult) -> np.ndarray:
        expectations = []
        for pub_result, eigenvalues in zip(result, self.model.shot_values, strict=True):
            outcome_bytes = pub_result.data.meas.array  # uint8 [evaluations, shots, bytes], big-endian
            byte_weights = 256 ** np.arange(outcome_bytes.shape[-1])[::-1]
            means = [eigenvalues[:, shot_bytes @ byte_weights].mean(axis=1) for shot_bytes in outcome_bytes]
            expectations.append(np.transpose(means))
        return np.concatenate(expectations)
