"""The `quarry` command of a pip installation. It serves `run`, and passes the rest on."""

import argparse
import os
import sys

from quarry import _paths


def run(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="quarry run",
        description="Runs a command, with PyTorch, CuPy and Numba on Quarry in all its processes.",
    )
    parser.add_argument("-a", "--allocator", metavar="SPEC", help="such as pool:limit=80%%")
    parser.add_argument(
        "command", nargs=argparse.REMAINDER, help="a script, or any program, with its arguments"
    )
    options = parser.parse_args(arguments)
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        parser.error("name a script or a program to run")
    if command[0].endswith(".py"):
        command = [sys.executable, *command]

    if options.allocator is not None:
        os.environ["QUARRY_ALLOCATOR"] = options.allocator
    folders = [str(_paths.PACKAGE / "_startup"), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    _become(command)


def _become(command: list[str]) -> None:
    import signal

    # Python ignores these, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        sys.exit(f"quarry: cannot run {command[0]}: {error.strerror}")


def main() -> None:
    if sys.argv[1:2] == ["run"]:
        run(sys.argv[2:])
    else:
        _become([str(_paths.find("command")), *sys.argv[1:]])


if __name__ == "__main__":
    main()
