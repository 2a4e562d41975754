"""Controls that choose a machine: this one, a known one, a JSON file, or a data sheet."""

from typing import Any

import ipywidgets as widgets

import cflow
from cflow.errors import require
from cflow.host.machine import DESCRIBED, Machine
from cflow_lab.session.python_source import call
from cflow_lab.session.settings import as_pasted
from cflow_lab.widgets.assembly import show_if
from cflow_lab.widgets.compatibility import set_tooltip
from cflow_lab.widgets.knob import typed_number

THIS_COMPUTER, _FILE, _DATA_SHEET, _GIVEN = (
    "this computer",
    "a JSON file…",
    "a data sheet…",
    "given",
)
_SHEET_NAME = "the described machine"
# A keyword of cflow.machine -> its label, the value that it starts with, and its help
_NUMBERS = {
    "cores": ("cores", 4, "Physical cores. On a hybrid CPU, count only the performance cores"),
    "ghz": ("GHz", 3.0, "The clock, with all cores busy"),
    "ram_gb": ("RAM GB", 8.0, "The RAM, as the shop gives it"),
    "memory_gb_per_second": ("RAM GB/s", 51.2, "The peak. Two channels of DDR4-3200 give 51.2"),
}


class MachineChoice:
    """The controls that choose a machine. `choice` is the list, and `details` holds what the chosen
    entry needs besides."""

    def __init__(self) -> None:
        self._given: Machine | None = None
        known = [(machine.name, name) for name, machine in DESCRIBED.items()]
        own = [(name, name) for name in (THIS_COMPUTER, _DATA_SHEET, _FILE)]
        self.choice = widgets.Dropdown(options=own + known, description="machine")
        self.choice.add_class("cf-machine").observe(lambda _: self._show_details(), "value")
        self._file = widgets.Text(
            description="file",
            placeholder="as `cflow-lab machine --json` writes it",
            continuous_update=False,
        ).add_class("cf-machine-file")
        self._numbers = {}
        for name, (label, value, meaning) in _NUMBERS.items():
            box = widgets.Text(str(value), description=label, continuous_update=False)
            self._numbers[name] = box.add_class(f"cf-{name}")
            set_tooltip(self._numbers[name], meaning)
        self.details = widgets.HBox([self._file, *self._numbers.values()]).add_class("cf-row")
        self.controls = [self.choice, *self.details.children]
        self._show_details()

    def choose(self, given: Any) -> None:
        """Whatever `cflow.fit` takes as its machine."""
        given = getattr(given, "machine", given)  # a report of cflow.measure_machine
        if isinstance(given, Machine):
            self._given = given
            self.choice.options = (*self.choice.options, (given.name, _GIVEN))
            self.choice.value = _GIVEN
        elif given is not None:
            cflow.machine(given)  # it refuses what is neither a name nor a file
            if given not in DESCRIBED:
                self._file.value = str(given)
            self.choice.value = given if given in DESCRIBED else _FILE

    def machine(self) -> Machine:
        """The chosen machine. A file is read anew, so an edited one takes effect."""
        if self._given and self.choice.value == _GIVEN:
            return self._given
        arguments, keywords = self._arguments()
        return cflow.machine(*arguments, **keywords)

    def python(self) -> str:
        """An expression that gives this machine."""
        if self.choice.value == _GIVEN:
            return "machine"
        arguments, keywords = self._arguments()
        return call("cflow.machine", *arguments, **keywords)

    def _arguments(self) -> tuple[list[str], dict[str, Any]]:
        chosen = self.choice.value
        if chosen == _DATA_SHEET:
            numbers = {name: typed_number(box.value) for name, box in self._numbers.items()}
            return [_SHEET_NAME], numbers
        if chosen == _FILE:
            chosen = as_pasted(self._file.value)
            require(
                chosen,
                "Type the path of a machine's file, and press Enter. To make one, run "
                "`cflow-lab machine --json > laptop.json` on that machine.",
            )
        return [] if chosen == THIS_COMPUTER else [chosen], {}

    def _show_details(self) -> None:
        show_if(self._file, self.choice.value == _FILE)
        for box in self._numbers.values():
            show_if(box, self.choice.value == _DATA_SHEET)
