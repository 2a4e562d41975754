"""Delaying one block of the DAG, or taking its delay away."""

from typing import NamedTuple

from cflow.model.hyperparameters import PerLayer, per_layer
from cflow.model.nodes import Node
from cflow_lab.session.settings import Settings
from cflow_lab.session.subject import Subject

_KNOB_OF_KIND = {"dense": "dense_delay", "experts": "expert_delay"}


class Toggle(NamedTuple):
    knob: str
    value: PerLayer  # the setting's new value
    delay: int  # the layer's new delay


def toggle_for(node: Node, subject: Subject, settings: Settings) -> Toggle | None:
    """A layer with no delay gets the longest that another has, or 1. `settings` may be ahead of
    the subject's, if the last click has not been drawn yet."""
    knob = _KNOB_OF_KIND.get(node.kind)
    if not knob or not subject.can_delay(knob):
        return None
    asked = getattr(settings, knob)
    is_listed = isinstance(asked, tuple) and len(asked) == subject.spec.layers
    delays = list(asked if is_listed else per_layer(subject.spec, knob))
    delays[node.layer] = 0 if delays[node.layer] else max(*delays, 1)
    is_even = len(set(delays)) == 1 and not (settings.layer_range and delays[0])
    return Toggle(knob, delays[0] if is_even else tuple(delays), delays[node.layer])
