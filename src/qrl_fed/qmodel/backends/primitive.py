"""What the back ends for a user's EstimatorV2 and SamplerV2 share: job limits, the job log and transpilation."""

import hashlib
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from qiskit import QuantumCircuit, transpile
from qiskit.primitives import BasePrimitiveJob, PrimitiveResult
from qiskit.transpiler import TranspilerError

from qrl_fed.circuits.description import Gate
from qrl_fed.circuits.noise import Step
from qrl_fed.circuits.to_qiskit import (
    PLACEHOLDER_PREFIX,
    append_gate,
    index_variable_angles,
    make_placeholder_parameters,
)
from qrl_fed.common.errors import InputError
from qrl_fed.config import Config
from qrl_fed.config.fields import Constraint, ObjectReference
from qrl_fed.config.groups import BackendSettings
from qrl_fed.qmodel.backends.backend import Backend
from qrl_fed.qmodel.backends.cost_estimate import JobGroup
from qrl_fed.qmodel.backends.device import Primitive, compute_job_capacity, find_device, is_known_local
from qrl_fed.qmodel.backends.external import ExternalRunner
from qrl_fed.qmodel.backends.job_log import JobLog
from qrl_fed.qmodel.backends.retry import run_with_retries
from qrl_fed.qmodel.interface import RunnerOptions
from qrl_fed.qmodel.model import CircuitModel


class _LoggedPrimitive(ObjectReference):
    """The setting `backend` during one run. Every model that is built from the run's settings shares its log."""

    job_log: JobLog


class PrimitiveBackend(Backend):
    """Runs circuits on the primitive object that the setting `backend` refers to."""

    is_serialisable = False
    enforces_max_jobs = True

    def attach_job_log(self, config: Config, job_log: JobLog) -> Config:
        primitive = get_primitive(config)
        if config.max_jobs is None and not is_known_local(primitive):
            raise InputError(
                f"this {config.backend} is not known to run on a local simulator, so its jobs may be billed: "
                "set max_jobs to the largest number of jobs to send"
            )
        reference = _LoggedPrimitive(config.backend)
        reference.target = primitive
        reference.job_log = job_log
        return config.model_copy(update={"backend": reference})

    def compute_job_capacity(self, model: CircuitModel, shots: int) -> int:
        return compute_job_capacity(get_primitive(model.settings), len(model.bases), shots)

    def estimate_cost(self, model: CircuitModel, groups: Sequence[JobGroup]) -> str:
        split_groups = [group.split_jobs(self.compute_job_capacity(model, group.shots)) for group in groups]
        return super().estimate_cost(model, split_groups)

    def iter_constraints(self, settings: BackendSettings) -> Iterator[Constraint]:
        yield Constraint("noise", False, "backend = 'fast' or 'aer': a primitive has its own")
        if self.needs_shots(settings):
            requirement = "a back end that computes exact values: this one samples, so give a number of shots"
            yield Constraint("shots", settings.shots > 0, requirement, always=True)
            yield Constraint("eval_shots", settings.eval_shots > 0, requirement, always=True)


def get_primitive(settings: BackendSettings) -> Primitive:
    """Return the object that `settings.backend` refers to. Raise InputError if a file supplied only its name."""
    if not isinstance(settings.backend, ObjectReference):
        raise InputError(
            f"backend={settings.backend!r} was a Python object and is not stored with the run: "
            "give it again from Python, as backend="
        )
    return settings.backend.target


class PrimitiveRunner(ExternalRunner):
    """Submits each batch as one job with a PUB for each basis, or as several jobs if the device's limits require it."""

    def __init__(self, model: CircuitModel, options: RunnerOptions) -> None:
        super().__init__(model, options)
        backend = model.settings.backend
        self.primitive = get_primitive(model.settings)
        self.job_log = backend.job_log if isinstance(backend, _LoggedPrimitive) else JobLog()

    @abstractmethod
    def submit_job(self, angle_rows: np.ndarray, shots: int) -> BasePrimitiveJob:
        """Call the primitive's `run` once. The arguments are those of `measure`."""

    @abstractmethod
    def read_expectations(self, result: PrimitiveResult) -> np.ndarray:
        """Convert a job's result to the array that `measure` returns."""

    def measure(self, angle_rows: np.ndarray, shots: int, rng: np.random.Generator) -> np.ndarray:
        capacity = compute_job_capacity(self.primitive, len(self.model.bases), shots)
        batches = np.split(angle_rows, range(capacity, len(angle_rows), capacity))
        return np.hstack([self._run_job(batch, shots, rng) for batch in batches])

    def _run_job(self, angle_rows: np.ndarray, shots: int, rng: np.random.Generator) -> np.ndarray:
        """Return the job's stored result if an earlier process finished it, and otherwise submit it."""
        # The generator's state distinguishes the equal jobs of different clients and rounds.
        key = hashlib.sha256(repr((rng.bit_generator.state, shots)).encode() + angle_rows.tobytes()).digest()
        shape = (sum(len(basis.parts) for basis in self.model.bases), len(angle_rows))
        if (stored_expectations := self.job_log.pop_result(key, shape)) is not None:
            return stored_expectations
        result = run_with_retries(lambda: self.submit_job(angle_rows, shots), self.job_log)
        try:
            expectations = self.read_expectations(result)
            is_valid = expectations.shape == shape and np.isfinite(expectations).all()
        except AttributeError, LookupError, TypeError, ValueError:
            is_valid = False
        if not is_valid:
            raise InputError(
                f"the {self.model.settings.backend} did not return finite values for the {len(angle_rows):,} "
                "parameter sets of a job: check its options"
            )
        self.job_log.record_result(key, expectations)
        return expectations


class TranspiledCircuit(NamedTuple):
    """A circuit for a primitive's device."""

    circuit: QuantumCircuit
    angle_columns: list[int]  # the column, in a row of angles, of each of the circuit's parameters


@lru_cache(maxsize=256)  # each client makes new runners in each round; a sampler has a circuit for each basis
def build_transpiled_circuit(model: CircuitModel, steps: tuple[Step, ...], is_measured: bool) -> TranspiledCircuit:
    """Build a Qiskit circuit, and transpile it for the primitive's device if it has one.

    Args:
        model: The model, whose settings hold the primitive.
        steps: The gates.
        is_measured: Whether to measure every qubit at the end, into the register `meas`.

    Returns:
        The circuit and the order of its parameters.

    Raises:
        InputError: If the device cannot run the circuit.
    """
    circuit = QuantumCircuit(model.circuit.qubits)
    angle_columns = index_variable_angles(steps)
    placeholders = make_placeholder_parameters(angle_columns)
    for step in steps:
        assert isinstance(step, Gate)  # `PrimitiveBackend.iter_constraints` rejects noise
        append_gate(circuit, step, angle_columns, placeholders)
    if is_measured:
        circuit.measure_all()
    device = find_device(get_primitive(model.settings))
    if device is not None:
        try:
            circuit = transpile(circuit, device, optimization_level=2, seed_transpiler=0)
        except TranspilerError as error:
            raise InputError(f"{device.name} cannot run this circuit, so use another device: {error.message}") from None
    # Qiskit orders parameters by name, and transpilation may remove some.
    columns = [int(parameter.name.removeprefix(PLACEHOLDER_PREFIX)) for parameter in circuit.parameters]
    return TranspiledCircuit(circuit, columns)
