"""All holders, as the process that listens sees them: its own, then those of the other ranks."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence

from sharded_tbe.errors import InvalidStateError
from sharded_tbe.server.sharding.holder import Holder
from sharded_tbe.server.sharding.messages import Command, Failed, Heartbeat, Lane, Message
from sharded_tbe.server.sharding.network import FOREVER, Network

HEARTBEATS_PER_TIMEOUT = 20
# A rank that still has a heartbeat gets this many timeouts for a lookup, which may have to compile.
TIMEOUTS_PER_LOOKUP = 3


class Group:
    """Sends commands to holders by their number. Under torchrun that is their rank."""

    def __init__(self, own: Sequence[Holder], network: Network | None, timeout: float) -> None:
        self.device = own[0].device
        self.size = len(own) + (len(network.peers) if network else 0)
        self._own, self._network = own, network
        self._other_ranks = range(len(own), self.size)
        self._failure: str | None = None
        self._turns = {lane: threading.Lock() for lane in Lane}
        self._timeouts = dict.fromkeys(Lane, FOREVER)
        self._timeouts[Lane.HEARTBEATS] = timeout
        self._timeouts[Lane.LOOKUPS] = TIMEOUTS_PER_LOOKUP * timeout

    @property
    def failure(self) -> str | None:
        """Why no lookup can succeed any more."""
        return self._failure or (self._network.failure if self._network else None)

    def check(self) -> None:
        if failure := self.failure:
            raise InvalidStateError(failure)

    def fail(self, reason: str) -> None:
        """End all service. The other ranks then exit, and torchrun starts the group again."""
        self._failure = self.failure or reason
        if self._network:
            self._network.hang_up(reason)

    def ask(self, commands: Mapping[int, Message]) -> dict[int, Message]:
        """Each holder's answer to its command. Other ranks work while this process does.

        The commands are of one lane. If any fails, the first error is raised once all have ended.
        """
        if not commands:
            return {}
        body = next(iter(commands.values())).body
        assert isinstance(body, Command)
        answers, errors = {}, []
        with self._turns[body.lane]:
            finishers = {}
            for holder, command in commands.items():
                try:
                    finishers[holder] = self._begin(holder, body.lane, command)
                except Exception as error:
                    errors.append(error)
            for holder, finish in sorted(finishers.items()):
                try:
                    answers[holder] = finish()
                except Exception as error:
                    errors.append(error)
        try:
            if errors:
                raise errors[0]
        finally:
            # A traceback refers to this frame, and to rows that were half loaded. Without the
            # cycle they are freed as soon as the error has been handled.
            errors.clear()
        return answers

    def tell(self, holders: Sequence[int], command: Command) -> dict[int, Message]:
        """`ask` with one command for all of `holders`."""
        return self.ask(dict.fromkeys(holders, Message(command)))

    @contextlib.contextmanager
    def leading(self) -> Iterator[None]:
        """Watch the other ranks, and dismiss them at the end. Raises if the group has failed.

        After an error they are not dismissed, and so fail too: torchrun restarts no host whose
        ranks have all succeeded.
        """
        assert self._network is not None
        ended = threading.Event()
        watcher = threading.Thread(target=self._watch, args=[ended], name="sharded-tbe-heartbeats")
        watcher.start()
        try:
            yield
            self.check()
            self.tell(self._other_ranks, Heartbeat(last=True))
        finally:
            ended.set()
            self._network.hang_up("the server has stopped")
            watcher.join()

    def _watch(self, ended: threading.Event) -> None:
        interval = self._timeouts[Lane.HEARTBEATS] / HEARTBEATS_PER_TIMEOUT
        with contextlib.suppress(InvalidStateError):  # `failure` has the reason.
            while not ended.wait(interval):
                self.tell(self._other_ranks, Heartbeat())

    def _begin(self, holder: int, lane: Lane, command: Message) -> Callable[[], Message]:
        """Send a command if its holder is another rank. The result gives the answer."""
        if holder < len(self._own):
            return functools.partial(self._own[holder].answer, command)
        assert self._network is not None
        sent = self._network.send(holder, lane, command)
        received = self._network.receive(holder, lane, command.answer_bytes)

        def finish() -> Message:
            sent(self._timeouts[lane])
            answer = received(self._timeouts[lane])
            if isinstance(answer.body, Failed):
                raise answer.body.error(holder)
            return answer

        return finish
