// Shows the recorded point that the knobs or the address choose. Python has drawn every piece.
// A point's name is also the fragment of its link, such as "dense_delay=1&expert_delay=0&…".
const byId = (id) => document.getElementById(id);
const recording = JSON.parse(byId("recording").textContent);
const { labels, switchLabels, opening, points, pieces } = recording;
const steps = new Map(recording.steps); // knob -> its recorded values
const sliders = [...document.querySelectorAll(".cf-knob input")];
const noNode = byId("node").innerHTML;

let shown = null;
let selected = ""; // a node of the DAG

const valueOf = (point, knob) => new URLSearchParams(point).get(knob);

function moved(point, knob, value) {
  const values = new URLSearchParams(point);
  values.set(knob, value);
  return values.toString();
}

function show(point) {
  const { panels } = points[point];
  for (const [id, piece] of Object.entries(panels)) {
    if (piece !== points[shown]?.panels[id]) cflowLab.patch(byId(id), pieces[piece]);
  }
  for (const slider of sliders) {
    slider.value = steps.get(slider.id).indexOf(valueOf(point, slider.id));
    slider.nextElementSibling.textContent = labels[slider.id][slider.value];
    slider.setAttribute("aria-valuetext", labels[slider.id][slider.value]);
  }
  byId("storage").textContent = switchLabels[valueOf(point, "storage")];
  shown = point;
  showNode();
}

function showNode() {
  for (const node of byId("dag").querySelectorAll("[role=button]")) {
    node.setAttribute("aria-pressed", node.dataset.click === `node:${selected}`);
  }
  byId("node").innerHTML = pieces[points[shown].nodes[selected]] ?? noNode;
}

// Each move is a step in the browser's history, so Back undoes it.
function go(point) {
  show(point);
  location.hash = point;
}

// Whatever a link leaves out, or gets wrong, stays as it is at the opening.
function followAddress() {
  let point = opening;
  const unknown = [];
  for (const [knob, value] of new URLSearchParams(location.hash.slice(1))) {
    if (steps.get(knob)?.includes(value)) point = moved(point, knob, value);
    else unknown.push(value ? `${knob}=${value}` : knob);
  }
  const ignored = unknown.join(", ").slice(0, 200);
  byId("problem").textContent = `This page has no recording of “${ignored}”, so that part of the link is ignored.`;
  byId("problem").hidden = !unknown.length;
  show(point);
}

function selectNode(event) {
  const name = event.target.closest("[data-click]")?.dataset.click.replace("node:", "");
  if (!name) return;
  event.preventDefault(); // or the space bar would scroll
  selected = name === selected ? "" : name;
  showNode();
}

for (const slider of sliders) {
  const chosen = () => moved(shown, slider.id, steps.get(slider.id)[slider.value]);
  slider.addEventListener("input", () => show(chosen()));
  slider.addEventListener("change", () => go(chosen()));
}
byId("storage").addEventListener("click", () => {
  const other = steps.get("storage").find((value) => value !== valueOf(shown, "storage"));
  go(moved(opening, "storage", other));
});
byId("reset").addEventListener("click", () => go(moved(opening, "storage", valueOf(shown, "storage"))));
byId("dag").addEventListener("click", selectNode);
byId("dag").addEventListener("keydown", (event) => {
  if (["Enter", " "].includes(event.key)) selectNode(event);
});
addEventListener("hashchange", followAddress);
followAddress();
