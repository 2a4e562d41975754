"""What drawing costs the live speed, with JupyterLab and Chromium on the same cores.

A thread in the kernel turns all drawing off and on in turns, and notes the live run's samples.
"""

import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import browser

CELL = """
import threading, time
import cflow_lab
from cflow.measure.ratios import paired_ratio, take_turns, typical

bench = cflow_lab.Workbench(scenario="memory wall")
session = bench._session
drawers = list(session.listeners)

def turn(listeners):
    with session.lock:
        session.listeners[:] = listeners
    time.sleep(0.5)  # for the browser to finish
    with session.lock:
        last = session.live.samples[-1]
    time.sleep(3)
    with session.lock:
        samples = list(session.live.samples)
    return typical([speed for _, speed in samples[samples.index(last) + 1 :]])

def measure():
    lines = []
    two_threads = {"storage": "ram", "activations": "int8", "threads": 2}
    for title, settings in (("The opening settings", {}), ("Two threads, in RAM", two_threads)):
        session.listeners[:] = drawers
        bench.set(**settings)
        bench.wait()
        time.sleep(10)
        drawn, undrawn = take_turns([lambda: turn(drawers), lambda: turn([])], 12)
        lines.append(f"{title}: with drawing, {paired_ratio(drawn, undrawn)} the speed without")
    with open("result.txt", "w") as file:
        print(*lines, sep="\\n", file=file)

threading.Thread(target=measure).start()
bench
"""

if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as home,
        browser.jupyter_lab(Path(home)) as address,
        browser.laptop_page(1366, 1400) as page,  # tall, so that the charts are in sight
    ):
        notebook = browser.open_new_notebook(page, address, Path(home, "notebooks"), CELL)
        browser.run_workbench_cell(page)
        page.locator(".cf-live .nsewdrag").scroll_into_view_if_needed()
        result = notebook.with_name("result.txt")
        for _ in range(120):
            page.wait_for_timeout(5000)
            if result.exists():
                break
        print(result.read_text(), end="")
