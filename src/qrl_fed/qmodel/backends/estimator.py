"""The back end for a user's Qiskit EstimatorV2, which returns expectation values."""

from collections.abc import Sequence

import numpy as np
from qiskit.primitives import BasePrimitiveJob, PrimitiveResult
from qiskit.quantum_info import SparsePauliOp

from qrl_fed.config.fields import ObjectReference
from qrl_fed.config.groups import BackendSettings
from qrl_fed.qmodel.backends.cost_estimate import JobGroup
from qrl_fed.qmodel.backends.device import find_device, is_aer_simulator
from qrl_fed.qmodel.backends.primitive import PrimitiveBackend, PrimitiveRunner, build_transpiled_circuit, get_primitive
from qrl_fed.qmodel.interface import RunnerOptions
from qrl_fed.qmodel.model import CircuitModel

# An estimator takes ceil(1 / precision²) shots, so without this factor a rounding error could add a shot.
_PRECISION_FACTOR = 1 + 1e-12


class EstimatorBackend(PrimitiveBackend):
    """Requests each expectation value at a precision of 1/√shots."""

    def make_runner(self, model: CircuitModel, options: RunnerOptions) -> EstimatorRunner:
        return EstimatorRunner(model, options)

    def needs_shots(self, settings: BackendSettings) -> bool:
        if not isinstance(settings.backend, ObjectReference):
            return False
        device = find_device(settings.backend.target)
        return device is not None and not is_aer_simulator(device)

    def estimate_cost(self, model: CircuitModel, groups: Sequence[JobGroup]) -> str:
        estimate = super().estimate_cost(model, groups)
        if getattr(getattr(get_primitive(model.settings), "options", None), "resilience_level", 0) == 0:
            return estimate
        return f"{estimate} The estimator's error mitigation adds shots to each job, unless its resilience_level is 0."


class EstimatorRunner(PrimitiveRunner):
    """Holds the transpiled circuit and each basis's observables."""

    def __init__(self, model: CircuitModel, options: RunnerOptions) -> None:
        super().__init__(model, options)
        self.transpiled = build_transpiled_circuit(model, self.steps, is_measured=False)
        layout = self.transpiled.circuit.layout
        self.observables_by_basis = [
            [[SparsePauliOp.from_list(part.terms).apply_layout(layout)] for part in basis.parts]
            for basis in model.bases
        ]

    def submit_job(self, angle_rows: np.ndarray, shots: int) -> BasePrimitiveJob:
        circuit, columns = self.transpiled
        # With a PUB for each basis, the estimator's own grouping cannot need more circuits than the estimate counts.
        pubs = [(circuit, observables, angle_rows[:, columns]) for observables in self.observables_by_basis]
        return self.primitive.run(pubs, precision=_PRECISION_FACTOR * shots**-0.5 if shots else 0)

    def read_expectations(self, result: PrimitiveResult) -> np.ndarray:
        return np.concatenate([pub_result.data.evs for pub_result in result])
