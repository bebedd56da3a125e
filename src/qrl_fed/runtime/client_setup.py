"""What the server prepares for clients that differ: their back ends, their setups and their evaluator."""

from qrl_fed.config import Config
from qrl_fed.config.registries import TASKS
from qrl_fed.protocol.client_backends import ClientBackend, build_client_backends, build_client_model
from qrl_fed.protocol.messages import RunSetup
from qrl_fed.protocol.task import ServerTask
from qrl_fed.qmodel.model import Model
from qrl_fed.server.client_scores import ClientEvaluator
from qrl_fed.server.personalisation_strategies import divide_episodes
from qrl_fed.storage.run_directory import RunDirectory


def load_client_backends(config: Config, model: Model, run_directory: RunDirectory | None) -> tuple[ClientBackend, ...]:
    """Build a back end for each entry of `client_settings`. A resumed run uses the routings in its checkpoint."""
    if not config.client_settings:
        return ()
    stored_routings = run_directory.restore_checkpoint().client_routings if run_directory else []
    return build_client_backends(config, model.spec, stored_routings)


def list_client_models(model: Model, backends: tuple[ClientBackend, ...]) -> list[Model]:
    """Return `model` on each of `backends`, or alone if there are none. Client n has index n modulo their count."""
    return [build_client_model(model.spec, backend) for backend in backends] or [model]


def extend_setup(setup: RunSetup, config: Config, backends: tuple[ClientBackend, ...], client_count: int) -> RunSetup:
    """Add the clients' back ends, which replace the run's routing, and the length of personalisation."""
    if backends:
        spec = setup.spec.model_copy(update={"routed": None})
        setup = setup.model_copy(update={"spec": spec, "client_backends": backends})
    return setup.model_copy(update={"personalisation_rounds": len(divide_episodes(config, client_count))})


def encode_client_setups(setup: RunSetup) -> list[bytes]:
    """Encode a setup for each of the clients' back ends, so that no client downloads another's."""
    return [setup.model_copy(update={"client_backends": (backend,)}).to_bytes() for backend in setup.client_backends]


def build_client_evaluator(
    config: Config, task: ServerTask, backends: tuple[ClientBackend, ...], client_count: int
) -> ClientEvaluator | None:
    """Build the evaluator for `score_clients` and `personalise_episodes`, or return None if neither is set."""
    if not (config.score_clients or config.personalise_episodes):
        return None
    models = list_client_models(task.model, backends)
    return ClientEvaluator(task.make_client_scorers(client_count), models, TASKS[config.task].metric)
