// The page's end of link.py: it reports clicks, fetches plotly.js, and notices a kernel that is gone.
function relayClicks(model, root, signal) {
  const listen = (type, handler) => addEventListener(type, handler, { capture: true, signal });
  const isOurs = (event) => root()?.contains(event.target);
  const targetOf = (event) => (isOurs(event) ? event.target.closest("[data-click]") : null);
  const send = (target) => model.send({ click: target.dataset.click });
  let focused = null; // the data-click of the element that has the keyboard

  // A live drawing may be replaced between press and release, and then no click ever comes.
  listen("pointerdown", (event) => {
    const target = targetOf(event);
    focused = null;
    if (target && event.button === 0) send(target);
  });
  // Screen readers click without a pointer.
  listen("click", (event) => {
    const target = targetOf(event);
    if (target && !event.pointerType) send(target);
  });
  listen("keydown", (event) => {
    const target = targetOf(event);
    if (!target || !["Enter", " "].includes(event.key)) return;
    event.preventDefault();
    event.stopPropagation(); // or JupyterLab would start editing the cell
    send(target);
  });
  listen("cf-click", (event) => isOurs(event) && model.send({ click: event.detail }));
  listen("focusin", (event) => (focused = targetOf(event)?.dataset.click ?? null));

  // Redrawing may replace the element that has the keyboard, and then its successor takes over.
  const redraws = new MutationObserver(() => {
    if (focused === null || document.activeElement !== document.body) return;
    root()?.querySelector(`[data-click="${CSS.escape(focused)}"][tabindex]`)?.focus({ preventScroll: true });
  });
  redraws.observe(document.body, { subtree: true, childList: true });
  signal.addEventListener("abort", () => redraws.disconnect());
}

function fetchPlotly(model, root, signal) {
  let askedAt = -Infinity;
  const ask = (event) => {
    if (!root()?.contains(event.target) || performance.now() - askedAt < 10_000) return;
    askedAt = performance.now();
    model.send({ wants: "plotly" });
  };
  addEventListener("cf-needs-plotly", ask, { signal });
  model.on("msg:custom", (message, buffers) => message.plotly && cflowLab.providePlotly(buffers[0]));
}

// While the kernel lives, the widgets are shown. Otherwise the ordinary output before them is.
function followHeartbeat(model, root, signal) {
  const still = `.${model.get("still_class")}`;
  const hiding = document.createElement("style");
  hiding.textContent = `${still}, .jp-OutputArea-child:has(${still}) { display: none; }`;
  let silence = 0;

  function die() {
    hiding.remove();
    root()?.classList.add("cf-dead");
    root()?.classList.toggle("cf-has-still", Boolean(document.querySelector(still)));
  }

  function live() {
    if (signal.aborted) return;
    if (!hiding.isConnected) document.head.append(hiding);
    root()?.classList.remove("cf-dead");
    clearTimeout(silence);
    silence = setTimeout(die, 1000 * model.get("silence_seconds"));
    model.send({});
  }

  model.on("msg:custom", live);
  model.on("comm_live_update", die); // JupyterLab's word that the kernel has been restarted
  signal.addEventListener("abort", () => (clearTimeout(silence), hiding.remove()));
  live();
}

export default {
  render({ model, el }) {
    const ended = new AbortController();
    for (const start of [relayClicks, fetchPlotly, followHeartbeat]) start(model, () => el.closest(".cf"), ended.signal);
    return () => ended.abort();
  },
};
