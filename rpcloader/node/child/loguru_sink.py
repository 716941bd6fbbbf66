"""Sends loguru's records to the trainer, whose sinks a forked worker would have inherited."""

import contextlib
from collections.abc import Callable
from typing import Any

import wrapt

from rpcloader.usercode.restore import importer


def forward_loguru(
    send: Callable[[Any], None],
    is_forwarded: Callable[[], bool],
    muted: Callable[[], contextlib.AbstractContextManager[None]],
    loguru: Any,
) -> None:
    """Adds a sink that gives each message to `send`, and keeps this node from repeating them."""
    logger, add = loguru.logger, type(loguru.logger).add
    # The trainer has imported the same modules, and so has their sinks too.
    in_trainer: set[int] = set()
    own = -1

    def add_own_sink() -> None:
        nonlocal own
        if own not in logger._core.handlers:
            options = {"format": "{message}", "backtrace": False, "diagnose": False}
            own = add(logger, send, level=0, filter=lambda _: is_forwarded(), **options)

    def adding(add_sink: Any, _: object, args: Any, kwargs: Any) -> int:
        number: int = add_sink(*args, **kwargs)
        if importer.is_importing():
            in_trainer.add(number)
        return number

    def removing(remove: Any, _: object, args: Any, kwargs: Any) -> None:
        remove(*args, **kwargs)
        add_own_sink()

    def emitting(emit: Any, handler: Any, args: Any, kwargs: Any) -> None:
        if handler._id == own or not is_forwarded():
            emit(*args, **kwargs)
        elif handler._id not in in_trainer:
            with muted():
                emit(*args, **kwargs)

    add_own_sink()
    wrapt.wrap_function_wrapper(type(logger), "add", adding)
    wrapt.wrap_function_wrapper(type(logger), "remove", removing)
    wrapt.wrap_function_wrapper("loguru._handler", "Handler.emit", emitting)
