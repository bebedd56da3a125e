"""Policy search's directions, and the wire format of its reply: two bits for each pair of episodes."""

import math
from typing import NamedTuple

import numpy as np

from qrl_fed.common.rng import make_rng
from qrl_fed.qmodel.codec import wrap_angles
from qrl_fed.qmodel.model import Model
from qrl_fed.rl.gradient_learner import UPDATE_SCALE

PAIRS_PER_BYTE = 4
MIN_COEFFICIENT = 1e-3  # `encode` treats a smaller coefficient of a direction as the rounding error of a tie


def draw_directions(model: Model, seed: int, pairs: range) -> np.ndarray:
    """Return each pair's Δ, float64 of shape (pair_count, parameter_count): ±1, or 0 for a parameter with no effect."""
    directions = np.zeros((len(pairs), model.parameter_count))
    for direction, pair in zip(directions, pairs, strict=True):
        bits = make_rng(seed, "direction", pair).integers(2, size=len(model.live_indices))
        direction[model.live_indices] = 2 * bits - 1
    return directions


def pack_signs(signs: np.ndarray) -> bytes:
    """Encode each sign as two bits: 10 for +1, 01 for −1, and 00 for a tie or for padding."""
    return np.packbits(np.stack([signs > 0, signs < 0], axis=1)).tobytes()


class SignCodec(NamedTuple):
    """The `ReplyCodec` of one request."""

    received_parameters: np.ndarray  # float32 [parameters]
    directions: np.ndarray  # float64 [pairs, parameters]
    angle_count: int

    def apply_signs(self, signs: np.ndarray) -> np.ndarray:
        """Return the update for these signs, of shape (pair_count,), as float32 parameters."""
        gradient = signs @ self.directions / len(signs)
        return (self.received_parameters + UPDATE_SCALE * gradient).astype(np.float32)

    def encode(self, parameters: np.ndarray) -> bytes:
        """Encode the signs of the least-squares fit of the directions to the update `parameters`."""
        delta = parameters.astype(float) - self.received_parameters
        delta[: self.angle_count] = wrap_angles(delta[: self.angle_count])
        gradient_sum = delta * len(self.directions) / UPDATE_SCALE
        coefficients = np.linalg.lstsq(self.directions.T, gradient_sum)[0]
        return pack_signs(np.where(abs(coefficients) < MIN_COEFFICIENT, 0, coefficients))

    def decode(self, data: object) -> np.ndarray:
        """Rebuild the update from the untrusted output of `pack_signs`. Raise ValueError as `Codec.decode` does."""
        pair_count = len(self.directions)
        if not isinstance(data, bytes) or len(data) != math.ceil(pair_count / PAIRS_PER_BYTE):
            raise ValueError("wrong length")
        bits = np.unpackbits(np.frombuffer(data, np.uint8), count=2 * pair_count).astype(int)
        signs = bits[0::2] - bits[1::2]
        if pack_signs(signs) != data:  # the code 11, or padding that is not 0
            raise ValueError("malformed")
        return self.apply_signs(signs)
