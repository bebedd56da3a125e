"""Counts the jobs that a run will send to an external back end, so that their cost can be reported in advance."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qrl_fed.config.groups import BURST_SHOTS, LearnerSettings
from qrl_fed.config.registries import BACKENDS, LEARNERS
from qrl_fed.qmodel.model import CircuitModel, Model


class JobGroup(NamedTuple):
    """A number of similar jobs."""

    job_count: int
    evaluation_count: int  # evaluations of the model, summed over the jobs
    shots: int  # of each evaluation, in each basis
    max_batch_size: int | None = None  # evaluations in the largest job, if known

    def repeat_jobs(self, repeat_count: int) -> JobGroup:
        """Return a group with `repeat_count` times as many jobs."""
        return self._replace(
            job_count=repeat_count * self.job_count, evaluation_count=repeat_count * self.evaluation_count
        )

    def split_jobs(self, capacity: int) -> JobGroup:
        """Return an upper bound on this group when a job holds at most `capacity` evaluations."""
        # A batch of n evaluations takes 1 + (n − 1) // capacity jobs.
        job_count = self.job_count + (self.evaluation_count - self.job_count) // capacity
        if self.max_batch_size:
            job_count = min(job_count, self.job_count * math.ceil(self.max_batch_size / capacity))
        return JobGroup(job_count, self.evaluation_count, self.shots, capacity)


def count_scoring_jobs(episode_steps: np.ndarray, shots: int) -> JobGroup:
    """Count the jobs of greedy episodes with these lengths. In lockstep, each step of the longest is a job."""
    return JobGroup(int(episode_steps.max()), int(episode_steps.sum()), shots, len(episode_steps))


def count_training_jobs(
    model: Model, settings: LearnerSettings, episode_count: int, episode_steps: int
) -> list[JobGroup]:
    """Return an upper bound on the jobs of `episode_count` training episodes of `episode_steps` steps each.

    It assumes that every step evaluates the model, and that updates begin before the replay buffer holds a batch.
    """
    assert isinstance(model, CircuitModel)
    counts = LEARNERS[settings.learner].count_evaluations(settings)
    assert counts
    shots = model.settings.shots

    decision_count = episode_count * episode_steps * counts.evaluations_per_step
    decision_shots = [shots]
    if model.settings.adaptive_shots and shots > BURST_SHOTS:  # a near tie takes a second job
        decision_shots = [BURST_SHOTS, shots - BURST_SHOTS]
    groups = [JobGroup(decision_count, decision_count, job_shots) for job_shots in decision_shots]

    update_count = episode_count * math.ceil(episode_steps / settings.update_every)
    batch_jobs = JobGroup(1, settings.batch, shots, settings.batch).repeat_jobs(update_count)
    pair_size = 2 * settings.batch  # two parameter vectors on each state
    pair_jobs = JobGroup(1, pair_size, shots, pair_size).repeat_jobs(update_count)
    if counts.forward_passes_per_update:
        groups.append(batch_jobs.repeat_jobs(counts.forward_passes_per_update))
    if settings.optimiser == "spsa":
        optimiser_groups = [pair_jobs]
    else:
        optimiser_groups = [batch_jobs, pair_jobs.repeat_jobs(_count_parameter_shifts(model))]
    return groups + [group.repeat_jobs(counts.optimiser_steps_per_update) for group in optimiser_groups]


def _count_parameter_shifts(model: CircuitModel) -> int:
    """Count the pairs of evaluations in one gradient: one for each shifted angle and each parameter of the head."""
    _, terms = model.add_parameter_shifts(model.routed.steps)
    angle_shifts = {term.step_index for term in terms if term.angle}
    head_terms = [term for term in terms if not term.angle]
    return len(angle_shifts) + len(head_terms)


def estimate_backend_cost(model: Model, groups: Sequence[JobGroup]) -> str:
    """Return the sentence in which the model's back end describes the cost of these jobs."""
    assert isinstance(model, CircuitModel)
    backend = BACKENDS[str(model.settings.backend)]
    return backend.estimate_cost(model, [group for group in groups if group.job_count])


def format_job_totals(model: CircuitModel, groups: Sequence[JobGroup]) -> str:
    """Format the total numbers of jobs, circuits and shots. An evaluation takes one circuit for each basis."""
    job_count = sum(group.job_count for group in groups)
    circuit_count = len(model.bases) * sum(group.evaluation_count for group in groups)
    shot_count = len(model.bases) * sum(group.evaluation_count * group.shots for group in groups)
    return f"{job_count:,} jobs, of {circuit_count:,} circuits and {shot_count:,} shots in all"
