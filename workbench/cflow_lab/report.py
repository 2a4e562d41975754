"""What the views show, as one HTML file that needs nothing else."""

from collections.abc import Mapping
from html import escape

from cflow.host.machine import machine
from cflow_lab.subject import Subject
from cflow_lab.views.base import STYLE, View, descendants
from cflow_lab.views.panel import Panel
from cflow_lab.widgets.chart import plotly_source

_DRAW = """<script>
for (const area of document.querySelectorAll("[data-figure]"))
  Plotly.newPlot(area, JSON.parse(area.dataset.figure));
</script>"""


def html_report(subject: Subject, views: Mapping[str, View], text: str) -> str:
    parts = [
        f"<h1>cflow-lab report</h1><p>{escape(f'{machine().name}. {subject.note}')}</p>",
        f"<pre>{escape(subject.as_python())}</pre>",
        text,
    ]
    for title, view in views.items():
        panels = [
            panel for panel in descendants(view) if isinstance(panel, Panel) and panel.html.value
        ]
        if panels:
            parts.append(f"<h2>{escape(title)}</h2>")
        for panel in panels:
            parts.append(panel.html.value)
            if panel.chart and panel.chart.figure_json != "{}":
                parts.append(f'<div data-figure="{escape(panel.chart.figure_json)}"></div>')
    head = f'<meta charset="utf-8"><title>cflow-lab report</title><style>{STYLE}</style>'
    body = f'<body class="cf" style="max-width:900px;margin:2em auto">{"".join(parts)}'
    return f"<!doctype html>{head}{body}<script>{plotly_source().decode()}</script>{_DRAW}"
