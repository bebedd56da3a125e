"""The replay buffer, which is a ring buffer of transitions, and the batch that an update samples from it."""

from typing import NamedTuple

import numpy as np

from qrl_fed.jit import inlined, struct
from qrl_fed.jit.lanes import allocate_aligned

# The columns of a transition's row.
ACTION = 0
REWARD = 1
DISCOUNT = 2
STATE = 3  # the first column of the state, which the next state follows; each ends with its action mask, if any


@struct
class ReplayBuffer(NamedTuple):
    """A ring buffer with one row for each transition."""

    rows: np.ndarray  # float32 [capacity, 3 + 2 × (features + mask_size)]
    write_count: np.ndarray  # int64 [1]: the transitions added in all rounds


@struct
class Batch(NamedTuple):
    """The sampled transitions of one update, and the arrays that the update writes."""

    states: np.ndarray  # float32 [features + mask_size, batch]
    next_states: np.ndarray  # float32 [features + mask_size, batch]
    masks: np.ndarray  # float32 [mask_size, batch]: a view of the last rows of `states`
    next_masks: np.ndarray  # the same view of `next_states`
    actions: np.ndarray  # int64 [batch]: indices of the model's outputs
    rewards: np.ndarray  # float32 [batch]
    discounts: np.ndarray  # float32 [batch]: the discount of the next state's value
    targets: np.ndarray  # float32 [batch]: TD targets
    errors: np.ndarray  # float32 [batch]: TD errors
    output_gradients: np.ndarray  # float32 [actions, batch]: the gradient of the loss with respect to each output


def allocate_batch(feature_count: int, action_count: int, batch_size: int, mask_size: int = 0) -> Batch:
    """Return a batch that is filled with zeros. `mask_size` is the result of `get_mask_size`."""
    storage = np.zeros((4 + action_count, batch_size), np.float32)
    states = allocate_aligned(feature_count + mask_size, batch_size)
    next_states = allocate_aligned(feature_count + mask_size, batch_size)
    return Batch(
        states=states,
        next_states=next_states,
        masks=states[feature_count:],
        next_masks=next_states[feature_count:],
        actions=np.zeros(batch_size, np.int64),
        rewards=storage[0],
        discounts=storage[1],
        targets=storage[2],
        errors=storage[3],
        output_gradients=storage[4:],
    )


def grow_buffer(rows: np.ndarray, step_count: int, buffer_size: int) -> np.ndarray:
    """Return a copy of `rows` with capacity for `step_count` more transitions, up to `buffer_size` in all.

    The buffer grows on demand because most clients of a large federation never fill theirs.
    """
    grown_rows = np.zeros((min(len(rows) + step_count, buffer_size), rows.shape[1]), np.float32)
    grown_rows[: len(rows)] = rows
    return grown_rows


@inlined
def add_transition(
    replay: ReplayBuffer, obs: np.ndarray, action: int, reward: float, discount: float, next_obs: np.ndarray
) -> None:
    """Append a transition. If the buffer is full, it overwrites the oldest."""
    row = replay.rows[replay.write_count[0] % len(replay.rows)]
    row[ACTION] = action
    row[REWARD] = reward
    row[DISCOUNT] = discount
    for feature in range(len(obs)):
        row[STATE + feature] = obs[feature]
        row[STATE + len(obs) + feature] = next_obs[feature]
    replay.write_count[0] += 1


@inlined
def sample_batch(replay: ReplayBuffer, batch: Batch, rng: np.random.Generator) -> None:
    """Fill `batch` with transitions sampled uniformly, with replacement."""
    row_count = min(replay.write_count[0], len(replay.rows))
    state_size = len(batch.states)
    for lane in range(len(batch.actions)):
        row = replay.rows[int(rng.random() * row_count)]
        batch.actions[lane] = row[ACTION]
        batch.rewards[lane] = row[REWARD]
        batch.discounts[lane] = row[DISCOUNT]
        for index in range(state_size):
            batch.states[index, lane] = row[STATE + index]
            batch.next_states[index, lane] = row[STATE + state_size + index]
