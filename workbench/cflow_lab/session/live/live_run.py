"""The live run: one sample of the speed after another, for as long as it is running."""

from collections import deque
from collections.abc import Sequence
from functools import partial

from cflow_lab.session.agenda import Agenda
from cflow_lab.session.configuration import Configuration
from cflow_lab.session.live.decoder import Decoder, live_speed
from cflow_lab.session.live.knob_kernels import KnobWarmer
from cflow_lab.session.results import Key, Results, Speed
from cflow_lab.session.subject import Subject
from cflow_lab.session.worker import WORKER, Job

_SAMPLES_KEPT = 60


def starts_quickly(subject: Subject) -> bool:
    """Then its speed comes first. A larger model's other figures should not wait for minutes."""
    return subject.configuration.is_small


class LiveRun:
    def __init__(self, agenda: Agenda, results: Results) -> None:
        self.running = False
        self.is_watched = True  # without a page, each setting gets only its first sample
        self.samples: deque[tuple[Configuration, float]] = deque(maxlen=_SAMPLES_KEPT)
        self._agenda = agenda
        self._results = results
        self._decoder = Decoder()
        self._warmer = KnobWarmer()

    def key(self, configuration: Configuration) -> Key:
        return live_speed.key(configuration, self._decoder)

    def keep_timing(self, subjects: Sequence[Subject]) -> None:
        """Ask for the first subject's next sample. Any other needs only one sample."""
        for subject in subjects if self.running else ():
            configuration = subject.configuration
            known = self._results.speed(configuration) is not None
            failed = self.key(configuration) in self._agenda.failures
            if not failed and (not known or (subject is subjects[0] and self.is_watched)):
                if known and subject is subjects[0]:
                    self._warmer.start(subject)
                urgent = subject is subjects[0] and not known and starts_quickly(subject)
                then = partial(self._sampled, configuration)
                self._agenda.submit(
                    live_speed, subject, (self._decoder,), then=then, routine=known, urgent=urgent
                )

    def stop(self) -> None:
        self.running = False
        self._warmer.stop()
        self._agenda.forget(live_speed)
        self.release_engine()

    def release_engine(self, *, urgent: bool = False) -> None:
        WORKER.submit(Job("Stopping", lambda _: self._decoder.close()), urgent=urgent)

    def _sampled(self, configuration: Configuration, speed: Speed) -> None:
        self.samples.append((configuration, speed.latest))
        self._results.put_speed(configuration, speed)
