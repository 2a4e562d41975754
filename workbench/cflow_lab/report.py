"""Results as one HTML file that needs nothing else, and no network."""

from collections.abc import Mapping, Sequence

from cflow.errors import require
from cflow.formats.loading import is_downloaded
from cflow_lab.drawing.markup import escape
from cflow_lab.drawing.scripts import STYLE, chart_scripts, has_chart
from cflow_lab.session.python_source import python_script
from cflow_lab.session.session import Session


def described(session: Session) -> tuple[str, str]:
    """What the figures are of, and the Python that gives them."""
    require(
        session.subject or is_downloaded(session.settings.model),
        f"There is nothing to report: {session.settings.model} has not been downloaded.",
    )
    subject = session.subject or session.shelf.subject(session.settings)  # it may be closed
    return f"{subject.configuration.name}, on {session.results.cpu}", python_script(subject)


def html_page(name: str, python: str, sections: Mapping[str, Sequence[str]]) -> str:
    """A whole page. `sections` hold the HTML of each panel, under their headings."""
    about = f"{name}. These are its settings:"
    parts = [
        f"<h1>cflow-lab report</h1><p>{escape(about)}</p>",
        f"<pre>{escape(python)}</pre>",
    ]
    for title, panels in sections.items():
        parts.append(f"<h2>{escape(title)}</h2>" if title and panels else "")
        parts += [f'<div class="cf-panel">{panel}</div>' for panel in panels]
    head = f'<meta charset="utf-8"><title>cflow-lab report</title><style>{STYLE}</style>'
    body = "".join(parts)
    scripts = chart_scripts() if has_chart(body) else ""
    return f'<!doctype html>{head}<body class="cf cf-report">{body}{scripts}'
