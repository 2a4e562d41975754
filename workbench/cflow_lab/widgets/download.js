// A button that asks the kernel for a file, and hands it to the browser.
export default {
  render({ model, el }) {
    const button = el.appendChild(document.createElement("button"));
    button.className = "jupyter-button widget-button cf-download";
    button.textContent = model.get("label");
    let asked = false; // the same widget may be on the page twice
    button.onclick = () => {
      asked = true;
      model.send({});
    };
    model.on("msg:custom", ({ name }, [content]) => {
      if (!asked) return;
      asked = false;
      const href = URL.createObjectURL(new Blob([content]));
      Object.assign(document.createElement("a"), { href, download: name }).click();
      setTimeout(() => URL.revokeObjectURL(href), 10_000);
    });
  },
};
