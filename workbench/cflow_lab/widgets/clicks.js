// Tells Python about clicks on anything with a data-click attribute in the same workbench or view.
// The drawings themselves are plain HTML, so they appear even if this script never runs.
export default {
  render({ model, el }) {
    const ended = new AbortController();
    const listen = (type, handler) => addEventListener(type, handler, { capture: true, signal: ended.signal });
    const root = () => el.closest(".cf");
    const targetOf = (event) => (root()?.contains(event.target) ? event.target.closest("[data-click]") : null);
    let focused = null; // the data-click of the element that has the keyboard

    // A live drawing may be replaced between press and release, and then no click ever comes.
    listen("pointerdown", (event) => {
      const target = targetOf(event);
      focused = null;
      if (target && event.button === 0) model.send(target.dataset.click);
    });
    // Screen readers click without a pointer.
    listen("click", (event) => {
      const target = targetOf(event);
      if (target && !event.pointerType) model.send(target.dataset.click);
    });
    listen("keydown", (event) => {
      const target = targetOf(event);
      if (!target || !["Enter", " "].includes(event.key)) return;
      event.preventDefault();
      event.stopPropagation(); // or JupyterLab would start editing the cell
      model.send(target.dataset.click);
    });
    listen("focusin", (event) => (focused = targetOf(event)?.dataset.click ?? null));

    // Redrawing replaces the element that has the keyboard, so its successor takes over.
    const redraws = new MutationObserver(() => {
      if (focused === null || document.activeElement !== document.body) return;
      root()?.querySelector(`[data-click="${CSS.escape(focused)}"][tabindex]`)?.focus({ preventScroll: true });
    });
    redraws.observe(document.body, { subtree: true, childList: true });
    return () => {
      ended.abort();
      redraws.disconnect();
    };
  },
};
