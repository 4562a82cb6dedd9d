"""Failures that a user can act on. Commands print them as one message, with no traceback."""

from collections.abc import Sequence

EXIT_MISCONFIGURED = 2
"""Starting the same command again would fail in the same way."""

EXIT_RETRYABLE = 75
"""Starting the same command again may work (EX_TEMPFAIL of sysexits.h)."""


class SkerryError(Exception):
    """Something is wrong with the input. The message says what, where, and what to do."""

    exit_code = EXIT_MISCONFIGURED
    code = "misconfigured"
    """Names the kind of error to a parent process, which must not depend on its wording."""

    @property
    def cause(self) -> str:
        """The part of the message that a parent process may pass on."""
        return str(self)


class RetryableError(SkerryError):
    """A failure that may pass, such as an unreachable syncer or a full disk."""

    exit_code = EXIT_RETRYABLE
    code = "retryable"


class MalformedError(SkerryError):
    """Bytes from the network or the disk are invalid."""

    code = "malformed"


class RestoredElsewhereError(SkerryError):
    """Another head has taken the run over from its mirror, so this head must end for good."""

    code = "restored_elsewhere"


class UploadError(SkerryError):
    """An export has not reached its bucket or repository, and is kept in a local folder."""

    code = "upload_failed"

    def __init__(self, problem: str, kept_in: str) -> None:
        super().__init__(f"{problem} The export is in {kept_in}")
        self._problem = problem

    @property
    def cause(self) -> str:
        return self._problem


def kind_of(error: BaseException | None) -> type[SkerryError]:
    """RetryableError if a library's error goes back to a busy server or a broken connection."""
    while error:
        if isinstance(code := getattr(getattr(error, "response", None), "status_code", None), int):
            return RetryableError if code in (408, 429) or code >= 500 else SkerryError
        names = {kind.__name__ for kind in type(error).__mro__}
        if names & {"ConnectionError", "TimeoutError", "TransportError"}:
            return SkerryError if "OfflineModeIsEnabled" in names else RetryableError
        error = error.__cause__ or error.__context__
    return SkerryError


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__


def listed(names: Sequence[str], most: int = 10) -> str:
    shown = ", ".join(names[:most])
    return f"{shown} and {len(names) - most} more" if len(names) > most else shown


def printable(text: str) -> str:
    """Escapes control characters, so that a text cannot send escape sequences to the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in text)
