// ipywidgets' own HTML widget replaces its whole content, which would reset a chart at each update.
export default {
  render({ model, el }) {
    const content = el.appendChild(document.createElement("div"));
    content.className = "cf-content";
    const update = () => cflowLab.patch(content, model.get("value"));
    model.on("change:value", update);
    update();
    // anywidget drops the listener with which ipywidgets keeps an element's classes up to date.
    let classes = model.get("_dom_classes");
    model.on("change:_dom_classes", () => {
      el.classList.remove(...classes);
      el.classList.add(...(classes = model.get("_dom_classes")));
    });
  },
};
