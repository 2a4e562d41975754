"""Trying a chart in Chromium as a reader would: hover, zoom, the legend and the camera."""

import re

from playwright.sync_api import expect

# The pixel of some point of each trace, from plotly's own record of what it drew.
_POINTS = """chart => {
  const plot = chart.firstElementChild, box = plot.getBoundingClientRect();
  const { xaxis, yaxis } = plot._fullLayout;
  return plot.calcdata.flatMap(points => {
    const { type, orientation } = points[0].trace;
    const middle = (list) => list[list.length >> 1];
    let x, y;
    if (type === "heatmap") {
      [x, y] = [points[0].x, points[0].y].map(edges => (edges[0] + edges[1]) / 2);
    } else if (type === "bar") {
      const bar = points.reduce((a, b) => Math.abs(b.s) > Math.abs(a.s || 0) ? b : a);
      const along = (bar.s0 > 0 ? bar.s0 + bar.s1 : 1.98 * bar.s1) / 2;
      const across = (bar.p0 + bar.p1) / 2;
      [x, y] = orientation === "h" ? [along, across] : [across, along];
    } else {
      ({ x, y } = middle(points.filter(one => Number.isFinite(one.x + one.y))) ?? {});
    }
    const pixel = [box.x + xaxis._offset + xaxis.c2p(x), box.y + yaxis._offset + yaxis.c2p(y)];
    return pixel.every(Number.isFinite) ? [pixel] : [];
  });
}"""
_RANGES = """chart => ["xaxis", "yaxis"].map(
    axis => chart.firstElementChild._fullLayout[axis].range)"""
_HIDDEN = (
    "chart => chart.firstElementChild._fullData.filter(t => t.visible === 'legendonly').length"
)


def until(page, condition):
    for _ in range(300):
        if condition():
            return
        page.wait_for_timeout(50)
    raise AssertionError("It did not happen.")


def ranges(chart):
    return chart.evaluate(_RANGES)


def hover_text(chart):
    page, label = chart.page, chart.locator(".hovertext")

    def shows_a_label():
        for x, y in chart.evaluate(_POINTS):
            page.mouse.move(x + 1, y)
            page.mouse.move(x, y)
            page.wait_for_timeout(80)
            if label.count():
                return True
        return False

    until(page, shows_a_label)
    return " ".join(label.all_text_contents())


def zoom(chart):
    """Drag across the middle of the plot, and give the ranges of its axes."""
    page, before = chart.page, ranges(chart)
    box = chart.locator(".nsewdrag").bounding_box()
    page.mouse.move(box["x"] + 0.3 * box["width"], box["y"] + 0.2 * box["height"])
    page.mouse.down()
    page.mouse.move(box["x"] + 0.6 * box["width"], box["y"] + 0.8 * box["height"], steps=3)
    page.mouse.up()
    width = before[0][1] - before[0][0]
    until(page, lambda: 0 < (ranges(chart)[0][1] - ranges(chart)[0][0]) / width < 0.5)
    return ranges(chart)


def hide_a_series(chart):
    chart.locator(".legendtoggle").first.click()
    until(chart.page, lambda: chart.evaluate(_HIDDEN))


def take_a_picture(chart):
    with chart.page.expect_download() as download:
        chart.locator(".modebar-btn[data-title^='Download']").click()
    return download.value.path().read_bytes()


def explore(chart):
    """All four, on one chart."""
    chart.scroll_into_view_if_needed()
    expect(chart.locator(".nsewdrag")).to_be_visible(timeout=60_000)
    assert re.search(r"\d", hover_text(chart))
    zoom(chart)
    assert take_a_picture(chart).startswith(b"\x89PNG")
    hide_a_series(chart)
