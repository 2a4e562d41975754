"""Where the user has been: the opening settings, and those visited since."""

from cflow_lab.session.configuration import Configuration
from cflow_lab.session.results import Results
from cflow_lab.session.subject import Subject


class History:
    def __init__(self, results: Results) -> None:
        self.opening: Configuration | None = None  # what the large figures are compared with
        self.visited: list[Configuration] = []  # the latest last
        # Earlier subjects whose figures are still wanted. A knob may move before they are in.
        self.unfinished: list[Subject] = []
        self._results = results

    def begin(self, opening: Subject) -> None:
        self.opening = opening.configuration
        self.visited = [self.opening]
        self.unfinished = [opening]

    def move(self, left: Subject | None, reached: Subject) -> None:
        """Settings that a slider only passed on its way were never timed, and are let go."""
        if left and self._results.speed(left.configuration):
            self.unfinished.append(left)
        self.unfinished = [old for old in self.unfinished if _costs_no_memory(old, reached)]
        now = reached.configuration
        self.visited = [*(c for c in self.visited if not c.same_as(now)), now]


def _costs_no_memory(old: Subject, new: Subject) -> bool:
    is_tiny = old.configuration.values["size"] == "tiny"
    same_tiles = old.settings.tile == new.settings.tile or old.configuration.is_small
    return is_tiny or (old.model.weights is new.model.weights and same_tiles)
