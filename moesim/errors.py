"""The errors that a user can mend. The command line prints them as one message and exits with 2."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class InputError(ValueError):
    """Bad input. The message names the file, the place, the cause and the mend."""


class Infeasible(InputError):
    """A valid scenario that cannot run at one point, such as a budget too small for the shared weights."""


class OnlyDrops(InputError):
    """A real model cannot run a substitute for an expert, or a quantised copy of one. It can only go without."""


class Taken(InputError):
    """An output's name is not free: it is the user's, holds earlier results, or is being written."""


def suggest(name: object, valid: Iterable[str]) -> str:
    """The mend for an unknown name: the nearest valid one, or else all of them."""
    names = sorted(valid)
    by_lower_case = {each.lower(): each for each in names}
    nearest = get_close_matches(str(name).lower(), by_lower_case, n=1)
    return f"Did you mean '{by_lower_case[nearest[0]]}'?" if nearest else f"Choose from: {', '.join(names)}."


@contextmanager
def located(place: object) -> Iterator[None]:
    """Put a file's name, or a place in it, before any message raised inside."""
    try:
        yield
    except InputError as error:
        if not str(error).startswith((f"{place}:", f"{place},")):
            error.args = (f"{place}: {error}",)  # the same object, so that it keeps its class and all that it carries
        raise
