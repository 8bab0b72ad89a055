"""Running a script or a module in this process, as `python` would."""

import importlib.util
import os
import runpy
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from types import FrameType, ModuleType
from typing import NoReturn

from opcheck.authorship import is_opcheck_file
from opcheck.settings import SpecError


class Script:
    def __init__(self, name: str, args: Sequence[str], is_module: bool) -> None:
        if not is_module and not os.path.isfile(name):
            raise SpecError(f"There is no file {name}. To run a module, write -m {name.removesuffix('.py')}.")
        self.name = name
        self.directory = Path.cwd() if is_module else Path(name).resolve().parent
        self._args = args
        self._is_module = is_module
        sys.path.insert(0, str(self.directory))
        package = name.partition(".")[0]
        if is_module and not (package and importlib.util.find_spec(package)):
            raise SpecError(f"There is no module {name}.")

    def run_script(self) -> int:
        """Return the exit status that `python` would have. An uncaught exception is printed."""
        sys.argv = [self.name, *self._args]
        working_directory, stdout, stderr = os.getcwd(), sys.stdout, sys.stderr
        signal.signal(signal.SIGTERM, _exit_on_signal)
        try:
            if self._is_module:
                runpy.run_module(self.name, run_name="__main__", alter_sys=True)
            else:
                _run_file(os.path.abspath(self.name))
        except SystemExit as exit_request:
            if isinstance(exit_request.code, int | None):
                return exit_request.code or 0
            print(exit_request.code, file=sys.stderr)
            return 1
        except BaseException as error:
            _print_exception(error)
            return 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            os.chdir(working_directory)  # Reports give paths relative to it.
            sys.stdout, sys.stderr = stdout, stderr
        return 0


def _run_file(path: str) -> None:
    """Unlike `runpy.run_path`, leave the module in place, where a reproducer finds the functions that it defines."""
    module = sys.modules["__main__"] = ModuleType("__main__")
    module.__file__ = path
    exec(compile(Path(path).read_bytes(), path, "exec"), vars(module))


def _exit_on_signal(signal_number: int, frame: FrameType | None) -> NoReturn:
    sys.exit(128 + signal_number)


def _print_exception(error: BaseException) -> None:
    """Omit the frames that started the script."""
    traceback = error.__traceback__
    while traceback and (is_opcheck_file(file := traceback.tb_frame.f_code.co_filename) or "runpy" in file):
        traceback = traceback.tb_next
    sys.excepthook(type(error), error.with_traceback(traceback), traceback)
