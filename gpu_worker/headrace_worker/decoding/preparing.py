"""Answer each `Prepare` once its grammar is compiled."""

from concurrent.futures import Future

from headrace_protocol.grammars.matchers import Compiled
from headrace_protocol.replica.controls import Controls
from headrace_protocol.replica.plan import Prepare, Prepared
from headrace_protocol.wire import unpack
from headrace_worker.decoding.grammars import Grammars
from headrace_worker.errand import Errand


class Preparations(Errand):
    takes = (Prepare,)

    def __init__(self, grammars: Grammars) -> None:
        self._grammars = grammars
        self._waiting: list[tuple[Prepare, str, Future[Compiled] | None]] = []

    @property
    def is_pending(self) -> bool:
        return bool(self._waiting)

    def take(self, message: Prepare) -> None:
        grammar = Controls.model_validate(unpack(message.controls)).grammar
        self._waiting.append((message, grammar, self._grammars.start(grammar) if grammar else None))

    def take_finished(self) -> list[Prepared]:
        finished, waiting, self._waiting = [], self._waiting, []
        for message, grammar, future in waiting:
            if future and not future.done():
                self._waiting.append((message, grammar, future))
                continue
            compiled = future.result() if future else ""
            self._grammars.keep(grammar, compiled)
            error = compiled if isinstance(compiled, str) else ""
            finished.append(Prepared(message.epoch, message.ticket, error))
        return finished
