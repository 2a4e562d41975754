"""The generation loop: take the logits, sample a token, append it, and go round again."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from cflow.errors import CflowError, check_int
from cflow.runtime.sampling import Sampler
from cflow.runtime.slots import History, Slots
from cflow.runtime.speculation import Draft, Source, Speculation, Speculator
from cflow.runtime.stream import TextStream
from cflow.weights.model import Model


@dataclass(frozen=True)
class Token:
    id: int
    text: str  # "" if the model has no tokenizer, or the token finishes no character
    sequence: int = 0  # which prompt of a batch it continues
    drafted: bool = field(default=False, compare=False)  # it was guessed, and the guess accepted


class LatestCall:
    """Lets a generator that is resumed find out that a later call has replaced it."""

    def __init__(self, message: str) -> None:
        self._message = message
        self._latest = object()

    def begin(self) -> Callable[[], None]:
        """Replace every earlier call. The result raises once this call is replaced in turn."""
        self._latest = call = object()

        def require_latest() -> None:
            if call is not self._latest:
                raise CflowError(self._message)

        return require_latest


class Generation:
    """Making one checks the user's arguments, so that they fail at the call and not in a loop."""

    def __init__(
        self,
        model: Model,
        context: int,
        speculator: Speculator,
        *,
        max_tokens: int,
        temperature: float,
        top_p: float,
        seed: int | None,
        stop_at_eos: bool = True,
        sequences: int = 1,
        draft: Draft = None,
    ) -> None:
        self._model, self._context = model, context
        self._samplers = [Sampler(temperature, top_p, seed) for _ in range(sequences)]
        self._max_tokens = check_int("max_tokens", max_tokens, 0)
        self._stops = model.card.eos_ids if stop_at_eos else ()
        self._speculator, self._source = speculator, speculator.prepare(draft)

    def run(
        self, slots: Slots, batch: list[History], require_latest: Callable[[], None]
    ) -> Iterator[Token]:
        """A token is appended when it is sampled, and computed only when the next is asked for."""
        if self._source:
            return self._speculate(self._source, slots, batch[0], require_latest)
        return self._decode(slots, batch, require_latest)

    def _decode(
        self, slots: Slots, batch: list[History], require_latest: Callable[[], None]
    ) -> Iterator[Token]:
        texts = [TextStream(self._model, history.ids) for history in batch]
        live = list(range(len(batch)))
        for _ in range(self._max_tokens):
            tokens = []
            with slots.turn():
                require_latest()
                for n, logits in zip(
                    live, slots.next_logits([batch[n] for n in live]), strict=True
                ):
                    token = self._samplers[n](logits)
                    if token not in self._stops:
                        batch[n].extend([token])
                        tokens.append(Token(token, texts[n].text_of(token), n))
                live = [t.sequence for t in tokens if len(batch[t.sequence].ids) <= self._context]
            yield from tokens
            if not live:
                return

    def _speculate(
        self, source: Source, slots: Slots, history: History, require_latest: Callable[[], None]
    ) -> Iterator[Token]:
        """The same loop for one sequence, in which a step may give the logits of several tokens."""
        with slots.turn():
            require_latest()
            text = TextStream(self._model, history.ids)
            speculation = Speculation(self._speculator, source, slots, history)
            count = min(self._max_tokens, self._context + 1 - len(history.ids))
        for later in reversed(range(count)):
            with slots.turn():
                require_latest()
                token = self._samplers[0](speculation.next_logits(room=later))
                if token in self._stops:
                    return
                drafted = speculation.append(token)
            yield Token(token, text.text_of(token), drafted=drafted)
