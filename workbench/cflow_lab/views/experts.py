"""Which experts each token of a text chooses."""

from cflow.measure.routing import choices
from cflow.model.nodes import Experts
from cflow.model.weights import Progress
from cflow.runtime.text import prompt_ids
from cflow_lab.figures.markup import heading
from cflow_lab.figures.routing import routing_panel
from cflow_lab.subject import Subject
from cflow_lab.views.base import View

_TOKENS = 40


class ExpertsView(View):
    def _refresh(self, subject: Subject) -> None:
        self._panel.compute("Following the routers", lambda progress: _follow(subject, progress))


def _follow(subject: Subject, progress: Progress) -> str:
    model, tokenizer = subject.model, subject.model.tokenizer
    experts = {n.name: n.experts for n in model.spec._graph.nodes if isinstance(n, Experts)}
    if not experts:
        return heading("This model has no experts, so every token reads the same weights")
    ids = prompt_ids(model, subject.settings.prompt if tokenizer else [0], 1 << 20)[-_TOKENS:]
    temperature = 0.8 if tokenizer else 4.0  # random weights must wander
    with subject.engine(2 * _TOKENS, progress) as engine:
        more = _TOKENS - len(ids)
        for token in engine.generate(
            ids, max_tokens=more, temperature=temperature, seed=0, stop_at_eos=False
        ):
            ids.append(token.id)
            progress(len(ids), _TOKENS)
        chosen = choices(engine, ids)
    words = [tokenizer.decode([token]) if tokenizer else str(token) for token in ids]
    return routing_panel(words, chosen, experts, model.origin)
