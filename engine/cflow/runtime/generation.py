"""The generation loop: take the logits, sample a token, append it, and go round again."""

from collections.abc import Callable, Generator
from typing import Any

from cflow.errors import CflowError, require
from cflow.quants.formats import Floats
from cflow.runtime.draft.speculation import Draft, Speculation, Speculator
from cflow.runtime.generation_options import DEFAULT_MAX_TOKENS, GenerationOptions
from cflow.runtime.reply import FinishReason
from cflow.runtime.rules import Rules
from cflow.runtime.sampling import Sampler
from cflow.runtime.slots import History, Slots
from cflow.runtime.stopping import StopStrings
from cflow.runtime.token import LazyLogProbability, Token
from cflow.text.generation_config import rules_of
from cflow.text.stream import TextStream
from cflow.weights.model import Model

Tokens = Generator[Token, None, None]


class LatestCall:
    """A note of the latest call, by which a resumed generator learns that it has been replaced."""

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


class Writer:
    """The writer of one reply, which chooses its tokens and decides where they end."""

    def __init__(
        self, model: Model, context: int, options: GenerationOptions, prompts: list[list[int]]
    ) -> None:
        """A writer for the last of `prompts`. The others come before that in its batch."""
        prompt, self._sequence = prompts[-1], len(prompts) - 1
        rules = rules_of(options.overriding(model.card.generation))
        max_tokens, stops = _take_max_tokens(rules, len(prompt)), rules.pop("stop_strings", [])
        require(
            model.tokenizer or not stops,
            f"{model.spec.name} has no tokenizer, so it cannot stop at a string. Give stop=[].",
        )
        self._rules = Rules(rules, model.card.eos_ids, prompt, max_tokens) if rules else None
        self._sampler = Sampler(options, prompts.count(prompt) - 1)
        self._text = TextStream(model, prompt)
        self._stops = StopStrings(stops) if stops else None
        self._ends: dict[int, FinishReason] = dict.fromkeys(self._text.silent_ids(stops), "stop")
        if options.stop_at_eos:
            self._ends |= dict.fromkeys(model.card.eos_ids, "end_token")
        self.room = min(max_tokens, context + 1 - len(prompt))  # for further tokens
        self._limit: FinishReason = "max_tokens" if self.room == max_tokens else "context_full"
        self.ending: FinishReason | None = None if self.room else self._limit
        # A stop string's tokens are computed but never shown, so the history may hold more.
        self.shown_length = len(prompt)
        self.trimmed: dict[int, str] = {}  # position -> its text, if a stop string cut that short

    def write(self, logits: Floats, history: History | Speculation) -> list[Token]:
        """Choose the next token, add it to the history, and return those that can be shown now."""
        chosen = self._sampler(self._rules.scores(logits) if self._rules else logits)
        stops = self._stops
        if chosen in self._ends:
            self.ending = self._ends[chosen]
            return stops.release() if stops else []
        drafted = history.append(chosen)
        if self._rules:
            self._rules.append(chosen)
        text, log_probability = self._text.text_of(chosen), LazyLogProbability(logits, chosen)
        token = Token(chosen, text, self._sequence, drafted, log_probability)
        self.room -= 1
        if not self.room:
            self.ending = self._limit
        if not stops:
            return [token]
        tokens = stops.add(token, in_mid_character=self._text.in_mid_character)
        if stops.found:
            self.ending = "stop"
        return tokens + stops.release() if self.ending else tokens

    def show(self, token: Token) -> Token:
        """Note that the caller gets this token now."""
        if self._stops and token is self._stops.trimmed:
            self.trimmed[self.shown_length] = token.text
        self.shown_length += 1
        return token


def _take_max_tokens(rules: dict[str, Any], prompt_length: int) -> int:
    if "max_length" not in rules:
        return int(rules.pop("max_new_tokens", DEFAULT_MAX_TOKENS))
    max_length: int = rules.pop("max_length")
    require(
        prompt_length < max_length,
        f"The prompt has {prompt_length:,} tokens, and the model's generation config ends every "
        f"text at {max_length:,}. Give max_tokens to go beyond that.",
    )
    return max_length - prompt_length


class Generation:
    """One call's replies. The arguments are checked when it is made, so that a mistake is reported
    at the call and not in the caller's loop."""

    def __init__(
        self,
        model: Model,
        context: int,
        speculator: Speculator,
        prompts: list[list[int]],
        options: GenerationOptions,
        draft: Draft,
    ) -> None:
        self.writers = [
            Writer(model, context, options, prompts[: n + 1]) for n in range(len(prompts))
        ]
        self.reasons: list[FinishReason | None] = [None] * len(prompts)
        self._speculator, self._source = speculator, speculator.prepare(draft)

    def run(self, slots: Slots, batch: list[History], require_latest: Callable[[], None]) -> Tokens:
        """The generation loop. A token is appended when it is sampled, and goes through the model
        only when the next is asked for."""
        writers, speculation = self.writers, None
        self.reasons[:] = [writer.ending for writer in writers]  # some may have no room at all
        live = [n for n, reason in enumerate(self.reasons) if not reason]
        while live:
            with slots.turn():
                require_latest()
                if self._source:  # there is one sequence, whose logits may be known from a guess
                    speculation = speculation or Speculation(
                        self._speculator, self._source, slots, batch[0]
                    )
                    rows = [speculation.next_logits(room=writers[0].room - 1)]
                else:
                    rows = slots.next_logits([batch[n] for n in live])
                written = {}
                for row, n in enumerate(live):
                    written[n] = writers[n].write(rows[row], speculation or batch[n])
            for n, tokens in written.items():
                for token in tokens:
                    if token is not tokens[0]:  # it was held back, and a later call may have come
                        require_latest()
                    yield writers[n].show(token)
            for n in written:
                if writers[n].ending:
                    self.reasons[n] = writers[n].ending
                    live.remove(n)
