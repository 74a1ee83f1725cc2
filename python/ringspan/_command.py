"""What `prepare` and `report` share: exit codes, messages, and outputs that appear whole or not at all."""

import contextlib
import importlib.util
import os
import secrets
import signal
import sys
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

SAVE_AS_UTF8 = "save the file as UTF-8, or convert it with iconv"


class BadInput(ValueError):
    """Exit code 2. The message names the thing, the cause and the way out."""


class Failure(RuntimeError):
    """Exit code 1."""


def require(extra: str, *modules: str) -> None:
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise Failure(f"{module} is not installed; in the checkout, run `pip install '.[{extra}]'`")


def printable(text: str, keep: str = "") -> str:
    """Escapes the characters that could steer a terminal or reorder a line."""
    return "".join(
        ascii(character)[1:-1]
        if unicodedata.category(character) in ("Cc", "Cf", "Cs", "Zl", "Zp") and character not in keep
        else character
        for character in text
    )


def tell(text: str) -> None:
    """Prints to standard error. The work goes on even if nobody reads that any more."""
    try:
        print(text, file=sys.stderr)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


def say(command: str, message: object) -> None:
    tell(f"ringspan.{command}: {printable(str(message))}")


@contextlib.contextmanager
def new_file(path: Path) -> Iterator[BinaryIO]:
    """Opens a temporary file, which takes the name `path` when the block ends without an error."""
    taken = BadInput(f"{path}: exists, and nothing is overwritten; remove it or give another --out")
    if os.path.lexists(path):
        raise taken
    partial = path.with_name(f".ringspan-{secrets.token_hex(8)}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = partial.open("xb")
    except OSError as error:
        raise BadInput(f"{path}: cannot be written ({error.strerror}); give another --out") from None
    try:
        with file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        try:
            os.link(partial, path)  # unlike renaming, this fails if the name was taken meanwhile
        except OSError:  # also on a file system without hard links
            if os.path.lexists(path):
                raise taken from None
            partial.rename(path)
    except OSError as error:
        raise Failure(f"{path}: not written: {error.strerror or error}") from None
    finally:
        partial.unlink(missing_ok=True)


def exit_code(command: str, work: Callable[[], None]) -> int:
    fatal = [each for each in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(each) == signal.SIG_DFL]
    for number in fatal:
        signal.signal(number, signal.default_int_handler)  # so that partial files are removed
    try:
        work()
        sys.stdout.flush()
        return 0
    except BrokenPipeError:  # as under `head`; Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt:
        say(command, "interrupted")
        return 1
    except (BadInput, Failure, OSError) as error:
        say(command, error)
        return 2 if isinstance(error, BadInput) else 1
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)
