"""How a check passes, fails or is skipped."""

from collections.abc import Iterator
from contextlib import contextmanager


class Skipped(Exception):
    """With the reason that a check cannot be made."""


def _text_of(error: Exception) -> str:
    # PyTensor adds a long account of the node to an error's own text.
    text = str(error).partition("\nApply node that caused")[0].strip()
    return text if type(error) is AssertionError else f"{type(error).__name__}: {text}"


class Report:
    def __init__(self) -> None:
        self.outcomes: dict[str, str] = {}

    @contextmanager
    def check(self, name: str) -> Iterator[None]:
        """Any error in the block fails the check."""
        try:
            yield
        except Skipped as reason:
            self.outcomes[name] = f"skipped: {reason}"
        except Exception as error:
            raise AssertionError(f"check_op: '{name}' failed. {_text_of(error)}") from error
        else:
            self.outcomes[name] = "passed"


@contextmanager
def naming(case: str) -> Iterator[None]:
    """Says in which of a check's cases an error came."""
    try:
        yield
    except Exception as error:
        raise AssertionError(f"{case}: {_text_of(error)}") from error
