// The page's end of knob.py. While a move is unanswered, the page keeps what the user did.
export default {
  render({ model, el }) {
    el.innerHTML = `<span class="cf-name"><b></b> <span></span></span>
      <input type="text" spellcheck="false"><input type="range" min="0"><span class="cf-meaning"></span>`;
    const [box, track] = el.querySelectorAll("input");
    const [label, reminder, meaning] = el.querySelectorAll(".cf-name > *, .cf-meaning");
    let awaited = null; // the id of the latest move, until the kernel has answered it
    let isTyping = false;
    let steps = []; // those under the track, which stay as they are while a move is unanswered

    function showPosition(text) {
      track.setAttribute("aria-valuetext", text);
      track.style.setProperty("--filled", track.value / Math.max(track.max, 1));
      if (!isTyping) box.value = text;
    }

    function update() {
      const name = `${model.get("label")} ${model.get("reminder")}`.trim();
      track.setAttribute("aria-label", name);
      box.setAttribute("aria-label", `${name}, typed`);
      label.textContent = model.get("label");
      reminder.textContent = model.get("reminder");
      meaning.textContent = model.get("meaning");
      el.title = model.get("help");
      box.disabled = track.disabled = model.get("disabled");
      if (model.get("answered") === awaited) awaited = null;
      if (awaited) return;
      const { texts, index } = model.get("scale");
      steps = texts;
      track.max = texts.length - 1;
      track.value = index;
      showPosition(texts[index]);
    }

    function send(text) {
      isTyping = false;
      awaited = String(Math.random());
      model.send({ text, id: awaited });
    }

    track.addEventListener("input", () => {
      send(steps[track.value]);
      showPosition(steps[track.value]);
    });
    box.addEventListener("input", () => (isTyping = true));
    box.addEventListener("keydown", (event) => event.key === "Enter" && isTyping && send(box.value));
    box.addEventListener("blur", () => isTyping && send(box.value));
    // Otherwise JupyterLab takes the arrow keys and Enter for itself.
    for (const input of [box, track]) input.dataset.lmSuppressShortcuts = true;
    model.on("change", update);
    update();
  },
};
