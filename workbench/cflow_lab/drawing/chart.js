// Defines <cf-chart figure="…">, which draws a plotly figure, and `cflowLab.patch`, which updates
// a piece of a page in place. Every widget, saved output and page runs this, and the first wins.
globalThis.cflowLab ??= (() => {
  const CONFIG = {
    displaylogo: false,
    showSendToCloud: false,
    showTips: false,
    typesetMath: false,
    modeBarButtons: [["toImage", "zoom2d", "pan2d", "resetScale2d"]],
    toImageButtonOptions: { filename: "chart", scale: 2 },
  };
  const ASK_AGAIN_MS = 3000;
  let plotly = null; // a promise, once plotly.js has reached this page

  async function unpack(gzipped) {
    const stream = new Blob([gzipped]).stream().pipeThrough(new DecompressionStream("gzip"));
    const module = { exports: {} };
    // Given a module of its own, plotly.js does not look for the page's require.js.
    new Function("module", "exports", "define", await new Response(stream).text())(module, module.exports);
    return module.exports;
  }

  function providePlotly(gzipped) {
    plotly ??= unpack(gzipped);
    redrawAll();
  }

  // A saved output or page carries plotly.js. Around a live chart, a widget asks the kernel for it.
  function findPlotly(chart) {
    const carried = !plotly && document.querySelector("script.cf-plotly");
    if (carried) plotly = unpack(fromBase64(carried.textContent));
    if (!plotly) chart.dispatchEvent(new Event("cf-needs-plotly", { bubbles: true }));
    return plotly;
  }

  function fromBase64(text) {
    const letters = atob(text);
    const bytes = new Uint8Array(letters.length);
    for (let n = 0; n < bytes.length; n++) bytes[n] = letters.charCodeAt(n);
    return bytes;
  }

  function backgroundOf(element) {
    for (let at = element; at; at = at.parentElement) {
      const colour = getComputedStyle(at).backgroundColor;
      if (colour.startsWith("rgb(")) return colour; // any other lets what is behind it show
    }
    return "white";
  }

  class Chart extends HTMLElement {
    static observedAttributes = ["figure"];
    #plot = document.createElement("div");
    #sizes = new ResizeObserver(() => this.draw());
    #shown = ""; // what was drawn last, so that nothing is drawn twice
    #later = 0;
    #isPressed = false;

    constructor() {
      super();
      // Drawing in the middle of a drag or a click would end it.
      this.addEventListener("pointerdown", () => {
        this.#isPressed = true;
        const release = () => (this.#isPressed = false);
        for (const end of ["pointerup", "pointercancel"]) addEventListener(end, release, { once: true, capture: true });
      });
    }

    connectedCallback() {
      this.replaceChildren(this.#plot);
      this.#sizes.observe(this);
    }

    disconnectedCallback() {
      this.#sizes.disconnect();
      // A notebook moves its cells about, so only a chart that stays away is given up.
      setTimeout(async () => {
        if (this.isConnected || !this.#shown) return;
        this.#shown = "";
        (await plotly).purge(this.#plot);
      }, 1000);
    }

    attributeChangedCallback() {
      this.draw();
    }

    async draw() {
      clearTimeout(this.#later);
      if (!this.clientWidth) return; // it is hidden, and is drawn when it gets a size
      const Plotly = await findPlotly(this);
      if (!Plotly || this.#isPressed) {
        clearTimeout(this.#later);
        this.#later = setTimeout(() => this.draw(), Plotly ? 400 : ASK_AGAIN_MS);
        return;
      }
      const [width, height, text] = [this.clientWidth, this.clientHeight, this.getAttribute("figure")];
      const [ink, paper] = [getComputedStyle(this).color, backgroundOf(this)];
      const wanted = [width, height, ink, paper, text].join();
      if (!width || wanted === this.#shown) return;
      const isNew = !this.#shown;
      this.#shown = wanted;
      const { data, layout } = JSON.parse(text);
      layout.template.layout.font.color = ink;
      layout.template.layout.paper_bgcolor = paper;
      layout.template.layout.modebar.activecolor = ink;
      // While these stay the same, plotly keeps the user's zoom, and the series that they have hidden.
      layout.uirevision = JSON.stringify([layout.xaxis?.title, layout.yaxis?.title, layout.yaxis?.type]);
      const seen = {};
      for (const trace of data) {
        const name = (trace.legendgroup ?? trace.name ?? "").replace(/\W/g, (c) => c.charCodeAt(0));
        trace.uid = `t${name}_${(seen[name] = (seen[name] ?? 0) + 1)}`;
      }
      await Plotly.react(this.#plot, data, { ...layout, width, height }, CONFIG);
      if (isNew) this.#plot.on("plotly_click", ({ points }) => this.#report(points[0].customdata));
    }

    #report(click) {
      if (typeof click === "string") this.dispatchEvent(new CustomEvent("cf-click", { bubbles: true, detail: click }));
    }
  }

  function redrawAll() {
    for (const chart of document.querySelectorAll("cf-chart")) chart.draw?.();
  }

  // Only what differs is touched. So a chart keeps its zoom, and a box keeps its scroll and focus.
  function patch(element, html) {
    const template = document.createElement("template");
    template.innerHTML = html;
    patchChildren(element, template.content);
  }

  function patchChildren(old, fresh) {
    const [olds, freshes] = [[...old.childNodes], [...fresh.childNodes]];
    freshes.forEach((node, n) => (olds[n] ? patchNode(olds[n], node) : old.append(node)));
    olds.slice(freshes.length).forEach((node) => node.remove());
  }

  function patchNode(old, fresh) {
    if (old.isEqualNode(fresh)) return;
    const isAlike = old.nodeName === fresh.nodeName && old.dataset?.click === fresh.dataset?.click;
    if (!isAlike || !old.attributes) return old.replaceWith(fresh);
    for (const name of old.getAttributeNames()) {
      if (name !== "open" && !fresh.hasAttribute(name)) old.removeAttribute(name);
    }
    for (const { name, value } of fresh.attributes) {
      if (old.getAttribute(name) !== value) old.setAttribute(name, value);
    }
    if (!(old instanceof Chart)) patchChildren(old, fresh);
  }

  customElements.define("cf-chart", Chart);
  // JupyterLab names its theme on the body, a moment before the new colours have arrived.
  const afterTheme = () => [100, 1000].forEach((ms) => setTimeout(redrawAll, ms));
  new MutationObserver(afterTheme).observe(document.body, { attributeFilter: ["data-jp-theme-name"] });
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", afterTheme);
  return { patch, providePlotly };
})();
