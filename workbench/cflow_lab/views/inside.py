"""Inside a model: its routing, and its layout in a file."""

from typing import Any

import cflow
from cflow.formats.container import GROUP_LAYERS
from cflow.model.layout import Layout, stage_major
from cflow.model.nodes import Experts
from cflow.model.weights import Progress
from cflow.runtime.text import prompt_ids
from cflow_lab.figures.inside import layout_panel, routing_panel
from cflow_lab.figures.style import heading
from cflow_lab.shelf import Subject
from cflow_lab.views.base import Panel, View

_TOKENS = 40


class ExpertsView(View):
    def _build(self) -> list[Any]:
        self._panel = Panel()
        return [self._panel]

    def _refresh(self, subject: Subject) -> None:
        model, settings = subject.model, subject.settings
        experts = {
            node.name: node.experts for node in model.spec._graph.nodes if isinstance(node, Experts)
        }

        def job(progress: Progress) -> str:
            if not experts:
                return heading("This model has no experts, so every token reads the same weights")
            prompt = prompt_ids(model, settings.prompt if model.tokenizer else [0], 1 << 20)[
                -_TOKENS:
            ]
            with cflow.Engine(
                model, context=2 * _TOKENS, progress=progress, **subject.engine_options
            ) as engine:
                more = engine.generate(
                    prompt,
                    max_tokens=_TOKENS - len(prompt),
                    temperature=0.8 if model.tokenizer else 4,
                    seed=0,
                    stop_at_eos=False,
                )
                ids = [*prompt, *(token.id for token in more)]
                choices = []
                for position, token in enumerate(ids):
                    progress(position, _TOKENS)
                    engine._executor.decode(token, position)
                    choices.append(engine._executor.chosen_experts())
            words = [
                model.tokenizer.decode([token]) if model.tokenizer else str(token) for token in ids
            ]
            return routing_panel(words, choices, experts, model.origin)

        self._panel.compute("Following the routers", job)


class LayoutView(View):
    def _build(self) -> list[Any]:
        self._panel = Panel()
        return [self._panel]

    def _refresh(self, subject: Subject) -> None:
        graph, quant_of = subject.spec._graph, subject.model._weights.source.quant_of
        orders = {".cflow": None, ".vflow": stage_major(graph, GROUP_LAYERS)}
        self._panel.draw(
            layout_panel(
                graph,
                {
                    name: Layout.of(graph, quant_of, subject.settings.tile, order)
                    for name, order in orders.items()
                },
            )
        )
