"""What is decoded when a speed is measured.

Without an expert cache or lookahead, every token costs the same, so random ones will do. With
them, a token's time depends on which experts it and the tokens before it chose. So a trained model
then decodes real text, the cache is filled first, and slow tokens count as much as quick ones.
"""

from functools import partial
from itertools import cycle, islice

from cflow.measure.compare import Run, turns_of
from cflow.measure.steps import StepTimer
from cflow.runtime.engine import Engine
from cflow.text.corpus import read_documents
from cflow.text.prompts import document_ids
from cflow.weights.sources import Progress
from cflow_lab.session.results import ExpertUse
from cflow_lab.session.subject import Subject

_PASSAGE_TOKENS = 32  # decoded one after another, up to the position in the settings
_MOST_PROMPT_TOKENS = 256
_TEXT_TOKENS = 4096  # far more than any cache remembers
_WARM_UP_TOKENS = 32
_CACHED_TURN_SECONDS = 0.1  # longer than other turns, so that hits and misses average out


class CachedTimer(StepTimer):
    """For an engine with an expert cache or lookahead. Each step has a new random token."""

    is_text = False

    def warm_up(self, progress: Progress) -> None:
        """Decode until the reads would have filled the cache twice. No figure counts these."""
        options, layout = self.engine.options, self.engine.executor.packed.layout
        smallest = min(bank.record_bytes for bank in layout.banks.values())
        for done in range(_WARM_UP_TOKENS):
            progress(done, _WARM_UP_TOKENS)
            self.step()
            self._warm_counts = counts = self.engine.expert_counts
            if (counts.misses + counts.guessed) * smallest >= 2 * options.expert_cache_bytes:
                break

    @property
    def expert_use(self) -> ExpertUse:
        counts = self.engine.expert_counts - self._warm_counts
        guessed, wasted = (n / max(counts.needed, 1) for n in (counts.guessed, counts.wasted))
        return ExpertUse(counts.hit_rate, guessed, wasted, self.is_text)


class TextTimer(CachedTimer):
    """It reads the start of a text as a prompt, and decodes the rest a passage at a time. Every
    passage takes the place of the last, so that the context stays as long as it was set."""

    is_text = True

    def __init__(self, engine: Engine, position: int, ids: list[int], progress: Progress) -> None:
        super().__init__(engine, position)
        start = max(position + 1 - _PASSAGE_TOKENS, min(position, 1))
        text = cycle(ids)
        self._tokens = zip(text, cycle(range(start, position + 1)))
        prompt = [(next(text), at, 0) for at in range(min(start, _MOST_PROMPT_TOKENS))]
        progress(0, 1)
        with engine.take_over() as executor:
            for _ in executor.forward(prompt, len(prompt) - 1) if prompt else ():
                pass


def expert_use(timer: StepTimer) -> ExpertUse | None:
    return timer.expert_use if isinstance(timer, CachedTimer) else None


def turns_for(timer: StepTimer) -> Run:
    is_cached = isinstance(timer, CachedTimer)
    return partial(timer.speed, _CACHED_TURN_SECONDS) if is_cached else turns_of(timer)


def timer_for(subject: Subject, engine: Engine, progress: Progress) -> StepTimer:
    """One that has taken its first steps, which wake the threads and fill the caches."""
    position, writer = subject.settings.position, subject.writer
    if not subject.keeps_experts:
        plain = StepTimer(engine, position)
        plain.step()
        return plain
    if writer and subject.writes_itself:
        documents = read_documents("stories" if writer.checkpoint else "mixed")
        ids = (token for text in documents for token in document_ids(subject.model, text))
        timer: CachedTimer = TextTimer(engine, position, list(islice(ids, _TEXT_TOKENS)), progress)
    else:
        timer = CachedTimer(engine, position)
    timer.warm_up(progress)
    return timer
