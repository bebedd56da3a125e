"""The Flower ServerApp."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from qrl_fed.server.personalisation import PersonalisationLoop
from qrl_fed.server.rounds import RoundLoop, ServerContext
from qrl_fed.server.secure_rounds import SecureRoundLoop


def make_server_app(open_server_context: Callable[[Grid, Context], AbstractContextManager[ServerContext]]) -> ServerApp:
    """Build the ServerApp.

    Args:
        open_server_context: Returns a context manager that sets the run up on entry, and finalises it on exit.

    Returns:
        An app that runs all the remaining rounds.
    """
    app = ServerApp()

    @app.main()
    def run_rounds(grid: Grid, context: Context) -> None:
        with open_server_context(grid, context) as server_context:
            loop_class = SecureRoundLoop if server_context.settings.secure else RoundLoop
            loop_class(grid, server_context).run()
            if server_context.personalisation:
                PersonalisationLoop(grid, server_context).run()

    return app
