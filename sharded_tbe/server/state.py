"""What the parts of a server share: what it serves, and whether it can."""

from sharded_tbe.server.deployment import Deployment
from sharded_tbe.server.hosting import TableHost
from sharded_tbe.server.refusals import UnavailableError
from sharded_tbe.server.worker import Worker


class ServerState:
    """Every batch and every change of version runs on `model_thread`, so no batch sees two."""

    def __init__(self, host: TableHost) -> None:
        self.host = host
        self.logger = host.logger
        self.model_thread = Worker("model")
        self.deployment: Deployment | None = None
        self.is_draining = False
        self._failure: str | None = None

    def failure(self) -> str | None:
        """Why only a restart can help, if that is so."""
        return self.host.failure() or self._failure

    def fail(self, cause: str) -> None:
        self._failure = self._failure or cause

    def serving(self) -> Deployment:
        """The deployment that answers requests. Raises if none can."""
        if (failure := self.failure()) is not None:
            raise UnavailableError(f"the server has failed, and is stopping: {failure}")
        if self.deployment is None:
            raise UnavailableError("the server is still loading its export")
        return self.deployment

    def ready(self) -> Deployment:
        """As `serving`, but it also raises if new requests should go to another replica."""
        if self.is_draining:
            raise UnavailableError("the server is stopping")
        return self.serving()
