"""Converts a round's budget of steps to episodes, which are what a client is asked for."""

from collections.abc import Sequence
from itertools import islice

from qrl_fed.common.records import RoundRecord
from qrl_fed.config.groups import FederationSettings
from qrl_fed.protocol.messages import MAX_EPISODES

HISTORY_ROUNDS = 3  # the latest rounds with replies, from which the length of an episode is estimated


def scale_episode_count(episode_count: int, settings: FederationSettings, records: Sequence[RoundRecord]) -> int:
    """Convert a client's share of `settings.episodes` to the episodes that take the same share of `settings.steps`.

    Args:
        episode_count: The episodes that the strategy assigned to the client.
        settings: The run's settings.
        records: The earlier rounds.

    Returns:
        At least 1. It is `episode_count` if `settings.steps` is unset, or if no client has reported its steps.
    """
    if not settings.steps:
        return episode_count
    usable_records = (record for record in reversed(records) if record.get("steps") and record.get("episodes"))
    recent_records = list(islice(usable_records, HISTORY_ROUNDS))
    if not recent_records:
        return episode_count
    total_steps = sum(record["steps"] for record in recent_records)
    total_episodes = sum(record["episodes"] for record in recent_records)
    episode_steps = max(total_steps / total_episodes, 1)  # a client may understate its steps
    step_count = settings.steps * episode_count / settings.episodes
    return min(max(round(step_count / episode_steps), 1), MAX_EPISODES)
