"""Digests of the settings that are Python objects, since a stored name does not distinguish two instances."""

import hashlib
from collections.abc import Iterator, Mapping, Set
from functools import partial
from numbers import Number
from pathlib import Path
from types import FunctionType, MethodType, ModuleType

import numpy as np

from qrl_fed.config import Config
from qrl_fed.config.fields import ObjectReference
from qrl_fed.protocol.client_backends import build_client_backends
from qrl_fed.qmodel.spec import ModelSpec
from qrl_fed.storage.run_directory import POLICY_FILE, find_run_file

# A run's digest is the data digest, then the noise digest, then the object digest. The last two may be empty.
DIGEST_SEPARATOR = "+"
OBJECT_DIGEST_PREFIX = f"{DIGEST_SEPARATOR}objects:"
MAX_ATTRIBUTE_DEPTH = 12  # levels of nested attributes to hash; the limit also ends reference cycles
_ESTIMATOR_ATTRIBUTES = ("options", "default_precision", "seed")  # the others hold jobs and caches, which change


def compute_noise_digest(config: Config, spec: ModelSpec) -> str:
    """Return the part of a run's digest that covers each NoiseModel or BackendV2, or "" if it has none."""
    backends = [(config.noise, spec.routed)]
    backends += [(backend.settings.noise, backend.routed) for backend in build_client_backends(config, spec)]
    routings = [routed.model_dump_json() for noise, routed in backends if routed and isinstance(noise, ObjectReference)]
    if not routings:
        return ""
    return DIGEST_SEPARATOR + hashlib.sha256("".join(routings).encode()).hexdigest()


def compute_object_digest(config: Config) -> str:
    """Return the part of a run's digest that covers its strategy, estimator and `init_from`, or "" if it has none."""
    objects: list[object] = []
    if config.init_from:
        objects.append(find_run_file(Path(config.init_from), POLICY_FILE).read_bytes())
    objects += [value.target for value in (config.strategy, config.learner) if isinstance(value, ObjectReference)]
    if isinstance(config.backend, ObjectReference):
        estimator = config.backend.target
        objects += [type(estimator), *(getattr(estimator, name, None) for name in _ESTIMATOR_ATTRIBUTES)]
    if not objects:
        return ""
    return (
        OBJECT_DIGEST_PREFIX
        + hashlib.sha256("\n".join(_iter_tokens(objects, MAX_ATTRIBUTE_DEPTH)).encode()).hexdigest()
    )


def get_data_digest(run_digest: str) -> str:
    """Return the part of a run's digest that `Task.check_data` computed."""
    return run_digest.partition(DIGEST_SEPARATOR)[0]


def matches_digest(stored_digest: str | None, digest: str) -> bool:
    """Compare two run digests. Formats 1 and 2 stored no object digest, so a stored digest may lack that part."""
    return stored_digest in (digest, digest.partition(OBJECT_DIGEST_PREFIX)[0])


def _iter_tokens(value: object, depth: int) -> Iterator[str]:
    """Yield the content of `value` as text without memory addresses, so that it is the same in every process."""
    if value is None or isinstance(value, str | bytes | Number | np.generic):
        yield repr(value)
    elif isinstance(value, np.ndarray):
        yield repr(value.tolist())
    elif isinstance(value, type | ModuleType):
        yield value.__name__
    else:
        yield type(value).__qualname__
        if depth:
            for child in _get_children(value):
                yield from _iter_tokens(child, depth - 1)


def _get_children(value: object) -> list[object]:
    """Return the elements or attributes that determine the behaviour of `value`."""
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, Set):
        return [sorted(map(str, value))]
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, FunctionType):
        closure_values = [cell.cell_contents for cell in value.__closure__ or ()]
        return [value.__qualname__, value.__code__.co_consts, value.__defaults__, closure_values]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, np.random.Generator):
        return [value.bit_generator.state]
    return [sorted(getattr(value, "__dict__", {}).items())]
