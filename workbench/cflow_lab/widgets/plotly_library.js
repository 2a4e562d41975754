// Runs plotly.js, which comes from the installed Python package, once for the whole page.
export default {
  initialize({ model }) {
    if (globalThis.cflowPlotly) return;
    const source = new TextDecoder().decode(model.get("source"));
    const module = { exports: {} };
    new Function("module", "exports", "define", source)(module, module.exports, undefined);
    globalThis.cflowPlotly = module.exports;
    globalThis.dispatchEvent(new Event("cflow-plotly"));
  },
};
