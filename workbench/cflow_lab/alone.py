"""`view`: one of the workbench's views, alone."""

import os
from functools import partial
from typing import Any

from cflow import CflowError
from cflow.errors import check_choice, check_int, require
from cflow.host.machine import check_machine
from cflow.runtime.disk.policies import check_policy
from cflow_lab.course.coding.trial import is_stub
from cflow_lab.course.recorded_runs import RECORDED_VIEWS
from cflow_lab.session.session import Session
from cflow_lab.session.settings import Settings
from cflow_lab.views.caches.cache_view import CacheView
from cflow_lab.views.caches.kernels import KernelsView
from cflow_lab.views.claims.designs import DesignView
from cflow_lab.views.claims.scorecard import ScorecardView
from cflow_lab.views.hardware.recommend import RecommendView
from cflow_lab.views.hardware.will_it_fit import FitView
from cflow_lab.views.quality.retrofit import RetrofitView
from cflow_lab.views.tabs import TABS
from cflow_lab.views.token.expert_cache import ExpertCacheView
from cflow_lab.widgets.replacing import in_a_notebook
from cflow_lab.widgets.view import View

_NEED_A_WORKBENCH = ("overview", "tried", "compare", "share", "demo")
ALONE: dict[str, type[View]] = {
    name: kind
    for tab in TABS
    for name, kind in (
        tab.only_alone | {name: kind for name, (_, kind) in tab.views.items()}
    ).items()
    if name not in _NEED_A_WORKBENCH
} | RECORDED_VIEWS
# A keyword of `view` -> the views that take it
_TAKEN_BY = {
    "claim": ["scorecard", "silicon", "resident", "hact"],
    "context": ["fit"],
    "machine": [name for name, kind in ALONE.items() if issubclass(kind, CacheView | FitView)],
    "text": ["divergence", "sensitivity", "retrofit", "recommend"],
    "layers": ["retrofit"],
    "kernels": ["kernels"],
    "shape": ["kernels"],
    "policy": [name for name, kind in ALONE.items() if issubclass(kind, ExpertCacheView)],
}


def view(
    name: str,
    model: Any = None,
    *,
    claim: int | None = None,
    context: int | None = None,
    machine: Any = None,
    text: Any = None,
    layers: int | None = None,
    kernels: Any = None,
    shape: tuple[int, int] | None = None,
    policy: Any = None,
    **settings: Any,
) -> View:
    """One view alone. `model` and the settings are those that `Workbench` takes.

    `claim` narrows a view of claims to that one. `context` and `machine` are for the
    view "fit", and are those of `cflow.fit`. That view downloads no weights. `text` is a corpus,
    as for `cflow.perplexity`, for the views that measure on one. With `layers`, the view "retrofit"
    picks that many layers itself. The view "recommend" takes `ram_bytes` and `max_kl`.

    A view of misses simulates the caches of `machine`. The view "kernels" compares `kernels`, a
    list or a dict of Numba functions f(w, x, y), on a float32 matrix of that `shape`.
    A view of the expert cache also draws the hit rate of `policy`, an eviction policy of your own.
    """
    check_choice("The view", name, ALONE)
    _check_taken(name, claim=claim, context=context, text=text, layers=layers)
    _check_taken(name, machine=machine, kernels=kernels, shape=shape, policy=policy)
    require(
        name != "kernels" or (model is None and not settings),
        'The "kernels" view takes no model and no settings. Give it kernels=[...], and perhaps '
        "shape and machine.",
    )
    if policy is not None:
        check_policy("policy", policy, knows_future=True)
    source, quant = "", None
    if name == "fit" and isinstance(
        model := model or settings.pop("model", None), str | os.PathLike
    ):
        source, quant, model = str(model), settings.pop("quant", None), None
        require(
            not settings,
            f"A model that is only named is not loaded, so {', '.join(settings)} cannot apply. "
            "Give cflow.load_spec(name).replace(...) in its place.",
        )
    own_keys = ("ram_bytes", "max_kl") if name == "recommend" else ()
    limits = {key: settings.pop(key, None) for key in own_keys}
    session = Session()
    subject = session.shelf.subject(session.shelf.first_settings(model, Settings(), settings))
    if text is not None:
        session.texts.add(text)
    if layers is not None:
        check_int("layers", layers, 1, (subject.writer or subject).model.spec.layers)
    made = ALONE[name](session, alone=True)
    if layers is not None and isinstance(made, RetrofitView):
        made.pick(layers)
    if claim is not None and isinstance(made, ScorecardView | DesignView):
        made.narrow_to(claim)
    if isinstance(made, FitView):
        made.ask_about(source, quant, context, machine)
    if isinstance(made, RecommendView):
        made.limit_to(**limits)
    if isinstance(made, CacheView) and machine is not None:
        machine = getattr(machine, "machine", machine)  # a report of cflow.measure_machine
        made.simulate(check_machine(machine))
    if isinstance(made, KernelsView):
        made.compare(kernels, (1024, 8192) if shape is None else shape)
    if isinstance(made, ExpertCacheView) and policy is not None and not is_stub(policy):
        # Results are stored under their policy, so one that has no hash is wrapped.
        made.policy = policy if policy.__hash__ else partial(policy)
    made.stand_alone()
    with session.lock:
        session.listeners.append(made.redraw)
        session.adopt(subject)
        made.begin_alone()
    try:
        made.wait()  # otherwise the next cell would run beside its measurement
        if isinstance(made, FitView) or not in_a_notebook():  # there the view shows the cause
            made.raise_failure()
    except (KeyboardInterrupt, CflowError):
        made.close()
        raise
    return made


def _check_taken(name: str, **given: Any) -> None:
    """Refuse a keyword that the view of this name does not take."""
    for keyword, value in given.items():
        views = _TAKEN_BY[keyword]
        which = f"views {', '.join(views)}" if views[1:] else f'"{views[0]}" view'
        require(value is None or name in views, f"{keyword} applies only to the {which}.")
