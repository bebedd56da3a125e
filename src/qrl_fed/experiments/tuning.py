"""Hyperparameter search for `--tune`: Optuna chooses factors that multiply an arm's settings, for each split."""

import json
import math
import warnings
from collections.abc import Container
from pathlib import Path
from typing import Annotated, Any, TypedDict

from pydantic import Field, TypeAdapter

from qrl_fed.common.errors import InputError
from qrl_fed.common.rng import make_rng
from qrl_fed.common.serialisation import FORMAT, write_atomically
from qrl_fed.common.validation import attribute_errors_to
from qrl_fed.config import Config, describe_object_settings, find_violated_constraints, merge_resume_config
from qrl_fed.experiments.fingerprint import matches_digest
from qrl_fed.experiments.plan import FinishedRun, PlannedRun
from qrl_fed.storage.migrations import load_stored_config
from qrl_fed.storage.result import read_json

SEARCH_FILE_PATTERN = "search-*.json"  # in an arm's directory; the wildcard is the `split_seed`
# A setting's factor lies between 1 / max_factor and max_factor. The factor of `discount` multiplies 1 − γ.
# `learning_rate` has a narrow range because its step is normalised, and a step of nearly one radian is unstable.
MAX_FACTORS = {"learning_rate": 3.0, "step_size": 10.0, "discount": 4.0, "init_range": 10.0}
RANDOM_TRIAL_COUNT = 6  # trials before Optuna's sampler starts to model the earlier ones
_MAX_INIT_RANGE = 10.0  # the upper limit of the setting `init_range`

_FiniteFloat = Annotated[float, Field(allow_inf_nan=False)]


class Trial(TypedDict):
    """One finished trial of a search."""

    factors: dict[str, _FiniteFloat]
    settings: dict[str, _FiniteFloat]  # the arm's settings after the factors are applied
    cost: _FiniteFloat | None  # on the task's data for trials, or None if the trial failed
    error: str | None


class StoredSearch(TypedDict):
    """The contents of a search file."""

    format: int
    budget: int  # the number of trials that was requested
    digest: str  # `PlannedRun.digest`
    trials: list[Trial]
    config: dict[str, Any]  # the settings before tuning


def get_searched_keys(settings: Config, fixed_keys: Container[str]) -> list[str]:
    """Return the settings that a search changes. `fixed_keys` are excluded, because the grid compares their values."""
    rate_key = "learning_rate" if settings.step_size is None else "step_size"
    unused_keys = {key for key, _ in find_violated_constraints(settings)}
    if settings.init_from:
        unused_keys.add("init_range")
    return [key for key in (rate_key, "discount", "init_range") if key not in fixed_keys and key not in unused_keys]


def scale_setting(key: str, value: float, factor: float) -> float:
    """Apply `factor` to a setting, within its limits. The product has three significant digits, to be easy to type."""
    if factor == 1:
        return value
    if key == "discount":
        complement = _round_to_three_digits((1 - value) * factor)
        return max(round(1 - complement, 15), 0.0)  # the rounding removes the subtraction's floating-point error
    scaled_value = _round_to_three_digits(value * factor)
    return min(scaled_value, _MAX_INIT_RANGE) if key == "init_range" else scaled_value


def _round_to_three_digits(value: float) -> float:
    return float(f"{value:.3g}")


def suggest_factors(keys: list[str], trials: list[Trial]) -> dict[str, float]:
    """Return the next trial's factors. They depend only on the arguments, so a resumed search is reproducible."""
    if not trials:
        return dict.fromkeys(keys, 1.0)
    # In a notebook, the import warns about missing widgets for a progress bar that is never shown.
    with warnings.catch_warnings(action="ignore"):
        import optuna  # slow to import

    # Optuna's parameters are named by index, so that `step_size` and `learning_rate` get the same random draws.
    distributions = {
        str(index): optuna.distributions.FloatDistribution(1 / MAX_FACTORS[key], MAX_FACTORS[key], log=True)
        for index, key in enumerate(keys)
    }
    sampler = optuna.samplers.TPESampler(n_startup_trials=RANDOM_TRIAL_COUNT, seed=len(trials))
    previous_verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(sampler=sampler)
    optuna.logging.set_verbosity(previous_verbosity)
    for trial in trials:
        # A stored search may have used a wider range, so its factors are clipped.
        clipped_factors = {
            name: min(max(factor, distribution.low), distribution.high)
            for (name, distribution), factor in zip(distributions.items(), trial["factors"].values(), strict=True)
        }
        # A failed trial gets an infinite cost. If it were omitted, the sampler would try its region again.
        cost = math.inf if trial["cost"] is None else trial["cost"]
        study.add_trial(
            optuna.trial.create_trial(params=clipped_factors, distributions=dict(distributions), value=cost)
        )
    return dict(zip(keys, study.ask(dict(distributions)).params.values(), strict=True))


def get_search_file(run: PlannedRun) -> Path:
    """Return the file of the search that tunes `run`, relative to the output directory."""
    return run.directory.with_name(SEARCH_FILE_PATTERN.replace("*", str(run.config.split_seed)))


def read_search(file: Path) -> StoredSearch:
    """Read and validate a search file. Raises InputError if it is damaged or from a newer release."""
    raw_search = read_json(file, "search", {"config", "digest", "budget", "trials"})
    with attribute_errors_to(file):
        return TypeAdapter(StoredSearch).validate_python(raw_search, strict=True)


class Search:
    """The search for one arm on one split, which is saved after each trial.

    A search is never shared between splits, because one split's training data is another's validation data.

    Args:
        run: Any run of the arm on this split.
        searched_keys: The settings to tune.
        trial_budget: The total number of trials.
        file: The search file. If it exists, the search continues from its trials.

    Raises:
        InputError: If `file` is damaged, or was written with other settings or data.
    """

    def __init__(self, run: PlannedRun, searched_keys: list[str], trial_budget: int, file: Path) -> None:
        self.run = run
        self._searched_keys = searched_keys
        self._trial_budget = trial_budget
        self._file = file
        # Trials use a seed that no reported run has, so that a run cannot profit from a trial's lucky initialisation.
        trial_seed = int(make_rng(run.config.split_seed, "tune").integers(2**62))
        self._untuned_config = run.config.model_copy(update={"seed": trial_seed})
        self._trials = self._load_trials() if file.exists() else []
        self._pending_factors: dict[str, float] = {}  # of the trial that is running

    def _load_trials(self) -> list[Trial]:
        stored_search = read_search(self._file)
        stored_config = load_stored_config(stored_search["config"], self._file)
        origin = f"the search in {self._file}"
        # The merge is called only for its check that the stored and the planned settings agree.
        merge_resume_config(stored_config, self._untuned_config.dump_result_settings(), origin)
        if not matches_digest(stored_search["digest"], self.run.digest):
            raise InputError(f"{origin} was made with other data{describe_object_settings(stored_config)}")
        for trial in stored_search["trials"]:
            for tuned_keys in (list(trial["factors"]), list(trial["settings"])):
                if tuned_keys != self._searched_keys:
                    raise InputError(f"{origin} tuned {tuned_keys}, not {self._searched_keys}")
        return stored_search["trials"]

    @property
    def is_finished(self) -> bool:
        """Whether the search has used its whole budget."""
        return len(self._trials) >= self._trial_budget

    def suggest_trial(self) -> PlannedRun:
        """Return the next trial. Pass its outcome to `record_trial` before calling this again."""
        self._pending_factors = suggest_factors(self._searched_keys, self._trials)
        config = self._untuned_config.model_copy(update=self._compute_pending_settings() | {"random_search": False})
        return self.run._replace(config=config, trial=len(self._trials))

    def record_trial(self, finished_trial: FinishedRun) -> None:
        """Add the outcome of the trial that `suggest_trial` returned, and save the search."""
        cost = finished_trial.result["rounds"][-1]["cost"] if finished_trial.result else None
        settings = self._compute_pending_settings()
        self._trials.append(
            Trial(factors=self._pending_factors, settings=settings, cost=cost, error=finished_trial.error)
        )
        stored_search = StoredSearch(
            format=FORMAT,
            budget=self._trial_budget,
            digest=self.run.digest,
            trials=self._trials,
            config=self._untuned_config.model_dump(mode="json"),
        )
        self._file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(self._file, json.dumps(stored_search, indent=1).encode())

    def apply_best_settings(self, run: PlannedRun) -> PlannedRun:
        """Return `run` with the settings of the lowest-cost trial so far. The earliest trial wins a tie."""
        indexed_costs = [
            (trial["cost"], index) for index, trial in enumerate(self._trials) if trial["cost"] is not None
        ]
        if not indexed_costs:
            return run
        _, best_index = min(indexed_costs)
        return run._replace(config=run.config.model_copy(update=self._trials[best_index]["settings"]))

    def _compute_pending_settings(self) -> dict[str, float]:
        return {
            key: scale_setting(key, getattr(self.run.config, key), factor)
            for key, factor in self._pending_factors.items()
        }
