"""What the calls that generate return: an iterator of tokens that says why it ended."""

from collections.abc import Generator, Iterator
from typing import Literal

from cflow.runtime.token import Token

FinishReason = Literal["end_token", "stop", "max_tokens", "context_full"]


class Replies(Iterator[Token]):
    """The tokens of a batch. `finish_reasons` has an entry for each prompt, which is None until
    its reply has ended, and then "end_token", "stop", "max_tokens" or "context_full"."""

    def __init__(
        self, tokens: Generator[Token, None, None], reasons: list[FinishReason | None]
    ) -> None:
        self._tokens, self._reasons = tokens, reasons

    @property
    def finish_reasons(self) -> list[FinishReason | None]:
        return list(self._reasons)

    def __next__(self) -> Token:
        return next(self._tokens)

    def close(self) -> None:
        """Give up the rest. A reply that had not ended gets no finish reason."""
        self._tokens.close()


class Reply(Replies):
    """The tokens that continue one prompt."""

    @property
    def finish_reason(self) -> FinishReason | None:
        """None while it runs, and then "end_token", "stop", "max_tokens" or "context_full"."""
        return self._reasons[0]
