"""Imports torch once, and forks a process for each request: `python server.py LISTENER_FD`.

A request is `script PATH ARGUMENT...` or `launcher COMMAND...`.
"""

import gc
import importlib
import os
import runpy
import select
import signal
import socket
import sys
import types
import warnings
from pathlib import Path

import handover

from rpcloader.node.shared import posix

# The rest of rpcloader is not preloaded, since it notes the environment as it is imported.
MODULES = ["torch", "numpy.random", "cloudpickle", "msgspec", "zmq", "hypothesis", "pytest"]


def fork_for_requests(listener):
    """Returns the connection, in each new process. Ends when stdin closes."""
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        connection, _ = listener.accept()
        # We fork twice, so that the new process is an orphan, which the test runner adopts.
        if between := os.fork():
            connection.close()
            os.waitpid(between, 0)
            print("adopted")
        elif pid := os.fork():
            print(pid)
            os._exit(0)
        else:
            listener.close()
            return connection
    os._exit(0)


def run_script(*arguments):
    """Runs a script. runpy would take __main__ away again before the script's exit handlers run."""
    path = Path(arguments[0]).absolute()
    sys.argv, sys.path[0] = list(arguments), str(path.parent)
    warnings.simplefilter("error", ResourceWarning)
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__file__ = str(path)
    exec(compile(path.read_text(), path, "exec"), vars(main))


def run_launcher(*command):
    """This process becomes the launcher. A fork keeps the imports, to be its fork server."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    if pid := os.fork():
        ours.set_inheritable(True)
        waiting = {"WAITING_FORK_SERVER": f"{pid} {ours.fileno()}"}  # sitecustomize.py reads this.
        os.execvpe(command[0], command, os.environ | waiting)
    ours.close()
    signal.pthread_sigmask(signal.SIG_BLOCK, posix.JOB_SIGNALS)
    sys.orig_argv = handover.take_over(theirs)
    _, _, module, *arguments = sys.orig_argv
    sys.argv, sys.path[0] = [module, *arguments], os.getcwd()
    runpy.run_path(str(Path(__file__).with_name("sitecustomize.py")))
    runpy.run_module(module, run_name="__main__")


if __name__ == "__main__":
    gc.disable()
    torch, numpy_random, *_ = map(importlib.import_module, MODULES)
    gc.freeze()
    gc.enable()
    posix.collapse_into_huge_pages()
    kind, *words = handover.take_over(fork_for_requests(socket.socket(fileno=int(sys.argv[1]))))
    # Without new seeds, every fork would draw alike. Python reseeds its own generator at a fork.
    torch.default_generator.seed()
    numpy_random.seed()
    {"script": run_script, "launcher": run_launcher}[kind](*words)
