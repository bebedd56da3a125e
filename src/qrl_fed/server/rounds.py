"""The round loop of every task, strategy and runtime: send requests, aggregate the replies, evaluate, and save."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from statistics import fmean
from typing import NamedTuple, cast

import numpy as np
from flwr.app import Message
from flwr.serverapp import Grid

from qrl_fed.common.errors import RunFailedError
from qrl_fed.common.records import RoundMetrics, RoundRecord, Score
from qrl_fed.config.groups import FederationSettings
from qrl_fed.protocol.messages import COUNTER_FIELDS, MEAN_FIELDS, TRAIN_MESSAGE_TYPE, TrainRequest
from qrl_fed.protocol.task import ServerTask
from qrl_fed.rl.learner import ReplyCodec
from qrl_fed.server.client_scores import ClientEvaluator
from qrl_fed.server.exchange import DecodedReply, MessageExchange, decode_train_reply
from qrl_fed.server.network import Network
from qrl_fed.server.step_budget import scale_episode_count
from qrl_fed.server.strategies import ClientUpdate, Strategy
from qrl_fed.storage.checkpoint import Checkpoint, PendingRequest

# A run stops once both limits are reached with no valid reply in between.
MAX_FAILED_ROUNDS = 3  # rounds in which every reply was rejected
MAX_FAILED_CLIENTS = 10  # distinct clients with a rejected reply, or all the reachable ones if they are fewer

# A request's encoded parameters, episode count and context -> the codec of its reply
ReplyCodecFactory = Callable[[bytes, int, list[float]], ReplyCodec]


class PersonalisationPlan(NamedTuple):
    """The rounds that follow the last one, under `personalise_episodes`."""

    round_count: int
    make_strategy: Callable[[], Strategy]  # starts every client from the global model as it is at the call


class ServerContext(NamedTuple):
    """The dependencies that a runtime provides to the ServerApp."""

    settings: FederationSettings
    task: ServerTask
    strategy: Strategy
    network: Network
    setup: bytes  # the encoded RunSetup
    checkpoint: Checkpoint  # the state to start from, which the round loop updates in place
    save: Callable[[Checkpoint], None]
    on_round: Callable[[RoundRecord], None]  # called after each evaluation, including that of round 0
    start_time: float  # `time.perf_counter()` at the start of the run
    make_reply_codec: ReplyCodecFactory
    client_setups: Sequence[bytes] = ()  # with `client_settings`, the setup that is sent for each entry
    client_evaluator: ClientEvaluator | None = None
    personalisation: PersonalisationPlan | None = None

    def get_client_setup(self, client: int) -> bytes:
        """Return the encoded setup that is sent to `client`."""
        return self.client_setups[client % len(self.client_setups)] if self.client_setups else self.setup


class RoundReplies(NamedTuple):
    """The replies that one round collected."""

    accepted_clients: list[int]
    rejection_reasons: dict[int, str]  # by client
    updates: list[ClientUpdate]
    train_metrics: dict[str, float]  # aggregated over the accepted clients


class RoundLoop:
    """Runs the rounds that remain after the context's checkpoint."""

    no_update_message = "the strategy gave no answer in any round: it may need more clients to reply"

    def __init__(self, grid: Grid, server_context: ServerContext) -> None:
        self.server_context = server_context
        self.settings = server_context.settings
        self.task = server_context.task
        self.strategy = server_context.strategy
        self.network = server_context.network
        self.checkpoint = server_context.checkpoint
        self.codec = self.task.model.codec
        self.exchange = MessageExchange(grid, self.network)
        # Moved back by the time that a resumed run has already taken.
        self._start_time = server_context.start_time - self.checkpoint.total_seconds
        self._failed_rounds: list[dict[int, str]] = []  # each one's rejection reasons, since the last valid reply

    def run(self) -> None:
        """Run to the last round. Raises RunFailedError if the clients keep failing, or the model is never updated."""
        if self.checkpoint.rounds:
            self._restore_checkpoint()
        else:
            self._evaluate_and_save(0, {})
        for server_round in range(len(self.checkpoint.rounds), self.settings.rounds + 1):
            round_start_time = time.perf_counter()
            metrics = self._train_round(server_round) | self.network.close_round()
            self.checkpoint.train_seconds += time.perf_counter() - round_start_time
            self._evaluate_and_save(server_round, self.strategy.redact_round_metrics(metrics))
            self._check_failure_limits()
        # This check is outside the loop, because a run that failed it may be resumed with no round left.
        if self.settings.rounds:
            self._check_model_updated()

    def _restore_checkpoint(self) -> None:
        checkpoint = self.checkpoint
        self.task.context = checkpoint.context
        self.strategy.restore_state(checkpoint.strategy)
        self.network.restore_state(checkpoint.network)
        if self.network.is_deployed:  # send the setup again, since a device may have been reinstalled
            checkpoint.lost = sorted(checkpoint.used)
        max_deadline = self.network.get_time() + self.settings.deadline  # a real clock may have a new origin
        checkpoint.pending = {
            client: request._replace(deadline=min(request.deadline, max_deadline))
            for client, request in checkpoint.pending.items()
        }
        self._send_pending_requests(list(checkpoint.pending))

    def _train_round(self, server_round: int) -> RoundMetrics:
        checkpoint = self.checkpoint
        assignment = self.strategy.configure_train(server_round, checkpoint.pending.keys())
        deadline = self.network.get_time() + self.settings.deadline
        for client, job in assignment.jobs.items():
            episode_count = scale_episode_count(job.episode_count, self.settings, checkpoint.rounds)
            checkpoint.pending[client] = PendingRequest(
                server_round, episode_count, job.parameters, [*self.task.context, *job.context], deadline
            )
        self._send_pending_requests(list(assignment.jobs))
        accepted_clients, rejection_reasons, updates, train_metrics = self._collect_replies(
            server_round, assignment.min_reply_count, deadline
        )

        requests = {client: checkpoint.pending.pop(client) for client in (*accepted_clients, *rejection_reasons)}
        self.strategy.aggregate_train(server_round, updates)
        checkpoint.used |= {client: requests[client].server_round for client in accepted_clients}
        checkpoint.lost = sorted({*checkpoint.lost, *rejection_reasons} - set(accepted_clients))
        if accepted_clients:
            self._failed_rounds.clear()
        elif rejection_reasons:
            self._failed_rounds.append(rejection_reasons)
        late_clients = self._expire_pending_requests(assignment.asynchronous)
        return {
            "sampled": len(assignment.jobs),
            "clients": accepted_clients,
            "late": late_clients,
            **self.network.explain_late_clients(late_clients),
            "refused": dict(Counter(rejection_reasons.values())),
            "kept_model": not updates,
            "episodes": sum(requests[client].episode_count for client in accepted_clients),
            **cast(RoundMetrics, train_metrics),
        }

    def _send_pending_requests(self, clients: list[int]) -> None:
        checkpoint = self.checkpoint
        clients_without_setup = set(checkpoint.lost)
        requests = []
        for client in clients:
            pending = checkpoint.pending[client]
            last_accepted_round = checkpoint.used.get(client, 0)
            has_setup = last_accepted_round > 0 and client not in clients_without_setup
            request = TrainRequest(
                run=checkpoint.run,
                client=client,
                round=pending.server_round,
                after=last_accepted_round,
                episodes=pending.episode_count,
                context=pending.context,
                parameters=self.codec.encode(pending.parameters),
                setup=b"" if has_setup else self.server_context.get_client_setup(client),
            )
            requests.append(request)
        self._send_requests(requests)

    def _send_requests(self, requests: list[TrainRequest]) -> None:
        records = [request._asdict() for request in requests]
        self.exchange.send_requests(records, self.settings.deadline, TRAIN_MESSAGE_TYPE)

    def _collect_replies(self, server_round: int, min_reply_count: int, deadline: float) -> RoundReplies:
        decoded_replies, rejection_reasons = self.exchange.collect_client_replies(
            min_reply_count, deadline, self._decode_reply
        )
        decode_cached = cache(self.codec.decode)  # most clients received the same parameters
        updates = []
        replies = []
        for client, (parameters, reply) in decoded_replies.items():
            request = self.checkpoint.pending[client]
            staleness = server_round - request.server_round
            received_parameters = decode_cached(self.codec.encode(request.parameters))
            updates.append(ClientUpdate(client, staleness, received_parameters, parameters, reply.weight))
            replies.append(reply)
        train_metrics = {name: sum(getattr(reply, name) for reply in replies) for name in COUNTER_FIELDS}
        if replies and self.strategy.allows_client_metrics:
            train_metrics |= {name: fmean(getattr(reply, name) for reply in replies) for name in MEAN_FIELDS}
        return RoundReplies(list(decoded_replies), rejection_reasons, updates, train_metrics)

    def _decode_reply(self, client: int, message: Message) -> DecodedReply:
        request = self.checkpoint.pending[client]
        encoded_parameters = self.codec.encode(request.parameters)
        codec = self.server_context.make_reply_codec(encoded_parameters, request.episode_count, request.context)
        return decode_train_reply(message, codec)

    def _expire_pending_requests(self, asynchronous: bool) -> list[int]:
        """Stop waiting for the late clients, and return them. An asynchronous client is late only at its deadline."""
        pending = self.checkpoint.pending
        now = self.network.get_time()
        late_clients = sorted(
            client for client, request in pending.items() if not asynchronous or request.deadline <= now
        )
        for client in late_clients:
            del pending[client]
        if asynchronous:  # a request can expire during a later round that ends before that round's deadline
            self.exchange.expire_messages(set(late_clients))
        self.exchange.cancel_all_except(pending)
        return late_clients

    def _evaluate_and_save(self, server_round: int, metrics: RoundMetrics) -> None:
        checkpoint = self.checkpoint
        score = average_scores(self.task.evaluate(self.strategy.get_policy_parameters(), server_round))
        checkpoint.rounds.append({"round": server_round, **score, **metrics})
        if self.settings.score_clients:
            self._record_client_scores(checkpoint.rounds[-1])
        checkpoint.context = self.task.context
        checkpoint.strategy = self.strategy.get_state()
        checkpoint.network = self.network.get_state()
        checkpoint.total_seconds = time.perf_counter() - self._start_time
        # A failed round is not saved, so that a resumed run retries it.
        has_failed = server_round > 0 and (bool(self._failed_rounds) or self._is_model_untrained())
        if not (has_failed and self.strategy.can_stop_early):
            self.server_context.save(checkpoint)
        self.server_context.on_round(checkpoint.rounds[-1])

    def _record_client_scores(self, record: RoundRecord) -> None:
        evaluator = self.server_context.client_evaluator
        assert evaluator
        record["client_scores"] = evaluator.score_clients(self.strategy.list_client_policies(), record["round"])
        record.update(cast(RoundRecord, evaluator.summarise_scores(record["client_scores"])))

    def _is_model_untrained(self) -> bool:
        return not self.checkpoint.used or all(record.get("kept_model") for record in self.checkpoint.rounds[1:])

    def _get_latest_rejection_reasons(self) -> dict[int, str]:
        return {client: reason for reasons in self._failed_rounds for client, reason in reasons.items()}

    def _check_failure_limits(self) -> None:
        client_limit = min(self.network.count_reachable_clients(), MAX_FAILED_CLIENTS)
        if (
            self.strategy.can_stop_early
            and len(self._failed_rounds) >= MAX_FAILED_ROUNDS
            and len(self._get_latest_rejection_reasons()) >= client_limit
        ):
            raise self._make_rejection_error()

    def _check_model_updated(self) -> None:
        if not self._is_model_untrained():
            return
        if self.checkpoint.used:
            raise RunFailedError(self.no_update_message)
        if self._failed_rounds:
            raise self._make_rejection_error()
        raise RunFailedError(f"no client replied within the deadline of {self.settings.deadline:g} s, in any round")

    def _make_rejection_error(self) -> RunFailedError:
        reason_counts = Counter(self._get_latest_rejection_reasons().values())
        reasons = "; ".join(f"{count} × {reason}" for reason, count in reason_counts.most_common(3))
        hint = "see each device's output for the cause" if self.network.is_deployed else "training may have diverged"
        return RunFailedError(f"every reply was refused for {len(self._failed_rounds)} rounds ({reasons}): {hint}")


def average_scores(scores: list[Score]) -> Score:
    """Average each metric over `scores`. A metric is None if it is None in any of them."""
    if len(scores) == 1:
        return scores[0]
    means: dict[str, float | None] = {}
    for key in scores[0]:
        values = [cast(dict, score)[key] for score in scores]
        means[key] = None if None in values else float(np.mean(values))
    return cast(Score, means)
