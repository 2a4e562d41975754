"""Where the user has been: the opening settings, and those visited since."""

from cflow.host.limits import available_bytes
from cflow_lab.session.configuration import SMALL_BYTES, Configuration
from cflow_lab.session.memory import budget_bytes
from cflow_lab.session.results import Results
from cflow_lab.session.subject import Subject


class VisitedSettings:
    """The opening settings and those visited since, with the subjects that are still needed."""

    def __init__(self, results: Results) -> None:
        self.opening: Configuration | None = None  # what the large figures are compared with
        self.visited: list[Configuration] = []  # the latest last
        # The opening subject, while memory has room for its engine beside the current one.
        self.rival: Subject | None = None
        self.why_no_rival = ""
        # Earlier subjects whose figures are still wanted. A knob may move before they are in.
        self.unfinished: list[Subject] = []
        self._opening_subject: Subject | None = None
        self._results = results

    def begin(self, opening: Subject) -> None:
        """Take a subject as the opening one. The same model under other conditions keeps what was
        visited, and so its steps."""
        self.opening, self._opening_subject = opening.configuration, opening
        self.visited = [one for one in self.visited if one.name == self.opening.name]
        self.visited.append(self.opening)
        self.unfinished = [opening]

    def move(self, left: Subject | None, reached: Subject) -> None:
        """Note a move from one subject to another. Settings that a slider only passed on its way
        were never timed, and are let go."""
        if left and self._results.speed(left.configuration):
            self.unfinished.append(left)
        self.unfinished = [old for old in self.unfinished if _costs_no_memory(old, reached)]
        now = reached.configuration
        self.visited = [*(c for c in self.visited if not c.same_as(now)), now]
        if self.opening and self.opening.same_as(now):
            self._opening_subject = reached
        first = self._opening_subject
        self.rival = first if first and _fit_together(first, reached) else None
        self.why_no_rival = "" if self.rival else "two engines do not fit in memory"
        if first and not self.rival and not _is_cheap_to_keep(first, reached):
            self._opening_subject = None

    def give_up_rival(self) -> None:
        self.rival, self.why_no_rival = None, "the opening settings' engine could not be started"

    def let_go(self) -> None:
        """Drop everything that holds weights."""
        self.rival, self._opening_subject, self.unfinished = None, None, []


def _costs_no_memory(old: Subject, new: Subject) -> bool:
    is_tiny = old.configuration.values["size"] == "tiny"
    same_tiles = old.settings.tile == new.settings.tile or old.configuration.is_small
    return is_tiny or (old.model.weights is new.model.weights and same_tiles)


def _is_cheap_to_keep(old: Subject, new: Subject) -> bool:
    return old.model.weights is new.model.weights or old.layout.size_bytes < SMALL_BYTES


def _fit_together(a: Subject, b: Subject) -> bool:
    """Whether memory has room for an engine of each subject. Two engines share their weights if
    these are in RAM, in the same tiles. Half of the memory is left for other jobs, which make
    engines of their own."""
    if a.fills_memory or b.fills_memory:
        return False
    same_tiles = a.model.weights is b.model.weights and a.settings.tile == b.settings.tile
    needed = a.configuration.sizes.kv_cache_bytes + b.configuration.sizes.kv_cache_bytes
    if not same_tiles or a.on_disk or b.on_disk:
        needed += _resident_bytes(a) + _resident_bytes(b)
    return needed <= min(available_bytes(), budget_bytes(b.settings)) / 2


def _resident_bytes(subject: Subject) -> int:
    on_disk = subject.layout.bank_bytes if subject.on_disk else 0
    return subject.layout.size_bytes - on_disk + subject.configuration.expert_cache_bytes
