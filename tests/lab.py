"""Using a workbench without a browser: pressing its widgets, and reading what they hold."""

import html
import json
import re
import threading
import time
from contextlib import nullcontext

import ipywidgets
import plotly.graph_objects

from cflow_lab.widgets.assembly import descendants
from cflow_lab.widgets.panel import NOT_CURRENT, Panel

MARKUP = '<img src=x onerror="alert(1)">'
PATIENCE = 240  # seconds, which a first run may need to compile


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def markup(widget):
    """The HTML of all that is not marked as belonging to earlier settings."""
    session = getattr(widget, "_session", None)
    with session.lock if session else nullcontext():  # so that no redraw is half done
        return " ".join(
            w.value
            for w in descendants(widget)
            if isinstance(w, ipywidgets.HTML | Panel)
            and not w.value.startswith("<style")
            and NOT_CURRENT not in w._dom_classes
        )


def words(source):
    """Of a widget or of some HTML, without the tags."""
    text = source if isinstance(source, str) else markup(source)
    return " ".join(
        html.unescape(re.sub(r"<style.*?</style>|<[^>]+>", " ", text, flags=re.S)).split()
    )


def figures(source):
    """The plotly figures in a widget or in some HTML. Making them checks every key."""
    text = source if isinstance(source, str) else markup(source)
    found = re.findall(r"<cf-chart [^>]*figure='([^']*)'", text)
    return [plotly.graph_objects.Figure(json.loads(html.unescape(one))) for one in found]


def settled(bench, **settings):
    """Applies the settings, waits, and gives the words on screen."""
    if settings:
        bench.set(**settings)
    assert bench.wait(PATIENCE)
    return words(bench)


def button(widget, label):
    buttons = (w for w in descendants(widget) if isinstance(w, ipywidgets.Button))
    return next(one for one in buttons if one.description.startswith(label))


def press(widget, label):
    found = button(widget, label)
    assert not found.disabled
    found.click()


def click(bench, pattern):
    """Clicks the first thing in a drawing whose data-click starts with `pattern`."""
    with bench._session.lock:
        target = re.search(f'data-click="({pattern}[^"]*)"', markup(bench._shown))[1]
        relay = bench.children[1]
        relay._handle_custom_msg({"click": html.unescape(target)}, [])


def open_view(bench, name):
    bench._open_view(name)
    settled(bench)
    return bench._views[name]


def control(bench, name):
    return bench._sidebar.controls.by_name[name]


def type_beside(bench, name, text):
    """What the page sends when a slider is moved, or its box is typed into."""
    control(bench, name)._handle_custom_msg({"text": text, "id": text}, [])


def our_threads():
    return [thread.name for thread in threading.enumerate() if thread.name.startswith("cflow-")]
