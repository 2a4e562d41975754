// Draws the latest whole figure. Nothing is sent back, so no edit can be lost or come too early.
const plotly = () =>
  globalThis.cflowPlotly ??
  new Promise((resolve) =>
    globalThis.addEventListener("cflow-plotly", () => resolve(globalThis.cflowPlotly), { once: true }),
  );

export default {
  async render({ model, el }) {
    const Plotly = await plotly();
    const area = el.appendChild(document.createElement("div"));
    area.className = "cf-chart";
    const draw = () => {
      const { data, layout, config } = JSON.parse(model.get("figure_json"));
      area.style.display = data ? "" : "none";
      if (!data || !el.clientWidth) return;
      const color = getComputedStyle(area).color; // the theme's, so that light and dark both read
      Plotly.react(area, data, { ...layout, width: el.clientWidth, font: { ...layout.font, color } }, config);
    };
    const resizes = new ResizeObserver(() => requestAnimationFrame(draw));
    const themes = new MutationObserver(() => setTimeout(draw, 200));
    resizes.observe(el);
    themes.observe(document.body, { attributeFilter: ["data-jp-theme-name"] });
    model.on("change:figure_json", draw);
    el.style.width = "100%";
    return () => {
      resizes.disconnect();
      themes.disconnect();
      Plotly.purge(area);
    };
  },
};
