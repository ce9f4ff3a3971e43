"""Imports LangGraph once, then forks a Python process for each request. `python.py` runs this.

A request is four descriptors: the standard streams, and a socket. The socket brings the command,
and takes back the process's id and then its exit code.
"""

import gc
import importlib
import json
import os
import runpy
import signal
import socket
import sys

PRELOADED = """
    click httpx jwt psycopg starlette.routing uvicorn uvloop langgraph.graph langgraph.prebuilt
    langgraph.store.postgres langchain_core.language_models.fake_chat_models a2a.types
    solace_agent_mesh_langgraph.app.process solace_agent_mesh_langgraph.http.app
    solace_agent_mesh_langgraph.mesh.server solace_agent_mesh_langgraph.storage.postgres.storage
""".split()


def next_command(requests):
    """Returns only in a new process, whose parent waits to report its exit code."""
    while descriptors := socket.recv_fds(requests, 1, 4)[1]:
        if os.fork():
            for each in descriptors:
                os.close(each)
            continue
        requests.close()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        *streams, line = descriptors
        with socket.socket(fileno=line) as line, line.makefile("r") as reader:
            command = json.loads(reader.readline())
            child = os.fork()
            for number, each in enumerate(streams):
                if not child:
                    os.dup2(each, number)
                os.close(each)
            if not child:
                return command
            try:
                line.sendall(b"%d\n" % child)
                line.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
            finally:
                os._exit(0)
    os._exit(0)


def run(arguments, cwd, env):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.path.insert(0, cwd)
    if "COVERAGE_PROCESS_CONFIG" in env:
        importlib.import_module("coverage").process_startup()
    flag, target, *sys.argv[1:] = arguments
    if flag == "-m":
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        sys.modules["__main__"] = main = type(sys)("__main__")
        exec(target, vars(main))


if __name__ == "__main__":
    for name in PRELOADED:
        importlib.import_module(name)
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    run(*next_command(socket.socket(fileno=int(sys.argv[1]))))
