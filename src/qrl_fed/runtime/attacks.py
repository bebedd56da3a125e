"""Simulated Byzantine clients, which train normally and then reply with manipulated parameters."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np
from flwr.app import Message

from qrl_fed.client.client_app import get_record
from qrl_fed.common.rng import make_rng
from qrl_fed.config.groups import EdgeSettings
from qrl_fed.qmodel.codec import Codec
from qrl_fed.runtime.grid import Engine
from qrl_fed.server.aggregate import apply_delta, compute_delta
from qrl_fed.server.rounds import ReplyCodecFactory

SIGN_FLIP_SCALE = 5  # with this factor, a fifth of the clients outweigh the rest in a mean

# (honest delta, the client's generator, a generator that is the same for all attackers) -> the delta to send
Attack = Callable[[np.ndarray, np.random.Generator, np.random.Generator], np.ndarray]


def _sample_random_delta(delta: np.ndarray, client_rng: np.random.Generator, _: np.random.Generator) -> np.ndarray:
    return client_rng.uniform(-np.pi, np.pi, len(delta))


def _flip_delta(delta: np.ndarray, *_: np.random.Generator) -> np.ndarray:
    return -SIGN_FLIP_SCALE * delta


def _sample_colluding_delta(delta: np.ndarray, _: np.random.Generator, shared_rng: np.random.Generator) -> np.ndarray:
    """Shift each parameter by ±π/2, which is the offset that moves a circular mean the most."""
    return shared_rng.choice([-np.pi / 2, np.pi / 2], len(delta))


ATTACKS: dict[str, Attack] = {
    "random": _sample_random_delta,
    "flipped": _flip_delta,
    "colluding": _sample_colluding_delta,
}


def select_byzantine_clients(settings: EdgeSettings, client_count: int) -> set[int]:
    """Select the share `settings.hostile` of the clients, and at least one. The selection depends only on the seed."""
    byzantine_count = max(round(settings.hostile * client_count), 1)
    shuffled_clients = make_rng(settings.seed, "hostile").permutation(client_count)
    return set(shuffled_clients[:byzantine_count].tolist())


def add_byzantine_clients(
    engine: Engine, settings: EdgeSettings, codec: Codec, make_reply_codec: ReplyCodecFactory, client_count: int
) -> Engine:
    """Wrap `engine` so that `settings.attack` is applied to the replies of the Byzantine clients."""
    byzantine_clients = select_byzantine_clients(settings, client_count)

    def apply_attack(message: Message, reply: Message) -> None:
        request = get_record(message)
        reply_record = get_record(reply)
        global_parameters = codec.decode(request["parameters"])
        reply_codec = make_reply_codec(request["parameters"], request["episodes"], request["context"])
        trained_parameters = reply_codec.decode(reply_record["parameters"])
        honest_delta = compute_delta(trained_parameters, global_parameters, codec.angle_count)
        client_rng = make_rng(settings.seed, "attack", request["client"], request["round"])
        shared_rng = make_rng(settings.seed, "collusion")
        delta = ATTACKS[settings.attack](honest_delta, client_rng, shared_rng)
        reply_record["parameters"] = reply_codec.encode(apply_delta(global_parameters, delta, codec.angle_count))

    def handle_messages(messages: list[Message]) -> list[Message]:
        replies = engine(messages)
        for message, reply in zip(messages, replies, strict=True):
            if get_record(message)["client"] in byzantine_clients and not reply.has_error():
                # Non-finite parameters cannot be decoded. They are sent unchanged, and the server rejects them.
                with suppress(ValueError):
                    apply_attack(message, reply)
        return replies

    return handle_messages
