"""What the views of misses share: a machine whose caches they simulate."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import cflow
from cflow.host.units import size_text
from cflow_lab.widgets.view import View

if TYPE_CHECKING:
    from cflow.host.caches import Cache
    from cflow.host.machine import Machine


class CacheView(View):
    """A view that simulates the caches of this computer, or of the machine that it is given."""

    _given_machine: Machine | None = None

    def simulate(self, machine: Machine) -> None:
        self._given_machine = machine

    @property
    def _machine(self) -> Machine:
        return self._given_machine or cflow.machine()

    @property
    def _on_machine(self) -> list[tuple[str, Any]]:
        """The arguments that put the question `misses` to the given machine. Without one there are
        none, so that the first screen's result serves."""
        return [("machine", self._given_machine)] if self._given_machine else []


def cache_text(cache: Cache) -> str:
    return f"{size_text(cache.size_bytes)}, {cache.ways}-way, {cache.line_bytes}-byte lines"


def machine_text(machine: Machine) -> str:
    """A machine's name and its L1, since a changed machine's name does not say what changed."""
    return f"{machine.name} (L1: {cache_text(machine.caches[0])})"
