"""Stops Python code that runs for too long, as Ctrl-C would, in any thread."""

import contextlib
import ctypes
import signal
import threading
from collections.abc import Callable, Iterator


class TimeIsUp(BaseException):
    """Not an Exception, so that nothing on the way out can catch it by accident."""

    seconds: float  # that were allowed
    waiting_for = ""  # "compiler" or "GPU", if it was not the reader's Python that took the time


@contextlib.contextmanager
def _waker() -> Iterator[Callable[[], None]]:
    """Gives a function that wakes this thread from a sleep or a wait, if it is the main one."""
    thread, number = threading.get_ident(), signal.SIGURG  # which does no harm if it arrives late
    if thread != threading.main_thread().ident or signal.getsignal(number) is None:
        yield lambda: None
        return
    usual = signal.signal(number, lambda *_: None)
    try:
        yield lambda: signal.pthread_kill(thread, number)
    finally:
        signal.signal(number, usual)


@contextlib.contextmanager
def deadline(seconds: float | None, times: int = 1) -> Iterator[None]:
    """Raises TimeIsUp in the code within, after that many `times` the `seconds`."""
    if seconds is None:
        yield
        return
    allowed = seconds * times
    thread, finished = ctypes.c_ulong(threading.get_ident()), threading.Event()
    raise_in_thread, lock = ctypes.pythonapi.PyThreadState_SetAsyncExc, threading.Lock()

    def interrupt(wake: Callable[[], None]) -> None:
        while not finished.wait(allowed):  # again and again, in case a bare `except` is in the way
            with lock:
                if not finished.is_set():
                    raise_in_thread(thread, ctypes.py_object(TimeIsUp))
                    wake()

    try:
        with _waker() as wake:
            try:
                threading.Thread(target=interrupt, args=[wake], daemon=True).start()
                yield
            finally:
                with lock:
                    finished.set()
    except TimeIsUp as error:
        error.seconds = allowed
        raise


@contextlib.contextmanager
def waiting_for(what: str) -> Iterator[None]:
    try:
        yield
    except TimeIsUp as error:
        error.waiting_for = what
        raise
