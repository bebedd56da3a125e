"""The device behind a Qiskit primitive: whether it is a local simulator, and how large a job it accepts."""

import sys

from qiskit.primitives import BaseEstimatorV2, BaseSamplerV2, StatevectorEstimator, StatevectorSampler
from qiskit.providers import BackendV2

type Primitive = BaseEstimatorV2 | BaseSamplerV2

# Circuits × shots in one job, which no back end reports: https://quantum.cloud.ibm.com/docs/en/guides/job-limits
IBM_MAX_EXECUTIONS = 10_000_000
_IBM_PACKAGE = "qiskit_ibm_runtime."
_AER_PACKAGE = "qiskit_aer."
_SIMULATOR_PACKAGES = ("qiskit.providers.", _AER_PACKAGE, f"{_IBM_PACKAGE}fake_provider.")


def _find_backend_attribute(primitive: Primitive) -> object:
    """Return the primitive's back end, of any class, or None. Primitives have no standard attribute for it."""
    for name in ("backend", "_backend"):
        device = getattr(primitive, name, None)
        if callable(device) and not isinstance(device, BackendV2):
            device = device()
        if device is not None:
            return device
    return None


def _list_nested_primitives(primitive: Primitive) -> list[Primitive]:
    """Return `primitive`, and then every primitive that it wraps in an attribute, at any depth."""
    primitives = [primitive]
    for wrapper in primitives:  # the list grows during the loop
        for value in list(getattr(wrapper, "__dict__", {}).values()):
            if isinstance(value, BaseEstimatorV2 | BaseSamplerV2) and value not in primitives:
                primitives.append(value)
    return primitives


def find_device(primitive: Primitive) -> BackendV2 | None:
    """Return the Qiskit back end of the primitive, or else of one that it wraps, or None."""
    devices = map(_find_backend_attribute, _list_nested_primitives(primitive))
    return next((device for device in devices if isinstance(device, BackendV2)), None)


def is_aer_simulator(device: BackendV2) -> bool:
    """Return whether `device` is Aer, on which an estimator may compute exact values."""
    return type(device).__module__.startswith(_AER_PACKAGE)


def is_known_local(primitive: Primitive) -> bool:
    """Return whether the primitive, with all that it wraps, runs on Qiskit's, Aer's or IBM's local simulators.

    A primitive that shows no device and no simulator may still send its jobs to a service, so the result is False.
    """
    primitives = _list_nested_primitives(primitive)
    devices = [device for device in map(_find_backend_attribute, primitives) if device is not None]
    if devices:
        return all(type(device).__module__.startswith(_SIMULATOR_PACKAGES) for device in devices)
    return any(isinstance(nested, StatevectorEstimator | StatevectorSampler) for nested in primitives)


def compute_job_capacity(primitive: Primitive, basis_count: int, shots: int) -> int:
    """Return the largest number of evaluations in one job. Each takes `shots` shots in each of `basis_count` circuits.

    IBM's limit also applies to its fake back ends, so that a run in local mode takes the same jobs.
    """
    device = find_device(primitive)
    max_circuits = sys.maxsize
    if device is not None and device.max_circuits:
        max_circuits = device.max_circuits
    if shots and any(base.__module__.startswith(_IBM_PACKAGE) for base in device.__class__.__mro__):
        max_circuits = min(max_circuits, IBM_MAX_EXECUTIONS // shots)
    return max(max_circuits // basis_count, 1)
