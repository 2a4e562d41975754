// A button that asks the kernel for a file, and hands it to the browser.
export default {
  render({ model, el }) {
    const button = el.appendChild(document.createElement("button"));
    button.className = "jupyter-button widget-button cf-download";
    button.textContent = model.get("label");
    let asked = false; // the same widget may be on the page twice
    button.onclick = () => {
      asked = true;
      button.textContent = "Preparing the file…";
      model.send({});
    };
    model.on("msg:custom", ({ name, error }, buffers) => {
      if (!asked) return;
      asked = false;
      button.textContent = error ?? model.get("label");
      if (error) return;
      const href = URL.createObjectURL(new Blob(buffers));
      Object.assign(document.createElement("a"), { href, download: name }).click();
      setTimeout(() => URL.revokeObjectURL(href), 10_000);
    });
  },
};
