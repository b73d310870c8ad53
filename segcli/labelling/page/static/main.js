// Joins the controls, the canvas and the server. Names only ever enter the page as text.
import { Outbox, call, coalesced } from "./requests.js";
import { Stage } from "./stage.js";

const $ = (id) => document.getElementById(id);
const make = (tag, values, ...children) => {
  const element = Object.assign(document.createElement(tag), values);
  element.append(...children);
  return element;
};
const HINTS = {
  brush: "Paint a little of each class, then wherever the prediction is wrong. Scroll zooms, and Space drags.",
  eraser: "What you erase is unlabelled again.",
  outline: "Click an object, or drag a box around it. Then Shift-click adds to it, and right-click takes away.",
};

let { names, folder, out, bands } = await call("images");
let state = { classes: [], statuses: {} };
let image = "", tool = "brush", chosen = 0, notice = "", spaceHeld = false, drag = null, object = null, timer;
let turn = Promise.resolve(), pending = 0, wanted = "";
const display = () => ({ bands, black: +$("black").value, white: +$("white").value });

function warn(error) {
  notice = error.message;
  setTimeout(() => notice === error.message && ((notice = ""), render()), 8000);
  render();
}

// Layers

function layer(name, settings = () => ({ view: stage.view() })) {
  return coalesced(async () => {
    if (!image) return;
    const asked = { image, ...settings() };
    const saved = stage.strokes.filter((stroke) => stroke.lifted && !outbox.waiting.length);
    const bitmap = await call(name, asked);
    if (asked.image !== image) return;
    stage.layers[name] = { bitmap, box: asked.view.box };
    if (name === "picture") stage.layers.whole ??= stage.layers.picture;
    if (name === "labels") stage.strokes = stage.strokes.filter((stroke) => !saved.includes(stroke));
    render();
    dispatchEvent(new Event(name)); // for whoever times the page
  }, warn);
}
const loadPicture = layer("picture", () => ({ view: stage.view(Math.min(1, stage.scale * devicePixelRatio)), display: display() }));
const loadLabels = layer("labels");
const loadPrediction = layer("prediction");
const encode = coalesced(async () => tool === "outline" && call("encode", { image, view: stage.view(), display: display() }), warn);
const loadState = coalesced(async () => {
  const previous = state;
  state = await call("state", { image });
  if (JSON.stringify(state.classes) !== JSON.stringify(previous.classes)) listClasses();
  if (state.revision !== previous.revision && stage.layers.picture && !drag) loadLabels(), loadPrediction();
  render();
}, warn);
const refresh = () => Promise.all([loadLabels(), drag || loadPrediction().then(loadState)]);

const stage = new Stage($("canvas"), () => {
  clearTimeout(timer);
  timer = setTimeout(() => (loadPicture().then(refresh), encode()), 80);
});
const outbox = new Outbox(out, () => (outbox.waiting.length ? render() : refresh()), warn);

async function open(name) {
  wanted = name;
  const [height, width, count] = await call("open", { image: name });
  if (name !== wanted) return;
  if (drag?.points) sendStroke();
  image = name;
  object = drag = null;
  Object.assign(stage, { width, height, layers: {}, strokes: [], prompts: [] }).fit();
  clearTimeout(timer);
  $("title").textContent = document.title = `${folder} / ${name}`;
  $("bands").hidden = count === 1;
  $("bands").querySelectorAll("select").forEach((select, place) => {
    select.replaceChildren(...Array.from({ length: count }, (_, band) => new Option(band + 1, band, false, band === bands[place])));
  });
  tiles.get(name).scrollIntoView({ inline: "nearest" });
  await loadPicture();
  refresh().then(encode);
}

// The pointer

function sendStroke() {
  const { edit, name, radius, points, sent } = drag;
  if (sent < points.length) outbox.add("stroke", { image, edit, name, radius, points: points.slice(Math.max(sent - 1, 0)) });
  drag.sent = points.length;
}
setInterval(() => drag?.points && sendStroke(), 400); // A long stroke is saved as it grows.

// Outlines may wait for a network. What builds on them takes its turn, and no click is dropped.
function inTurn(task) {
  pending++;
  turn = turn.then(outbox.flush).then(task).catch(warn).finally(() => (pending--, refresh()));
}
addEventListener("beforeunload", (event) => (pending || outbox.waiting.length) && event.preventDefault());

const brushRadius = () => Math.max($("size").value / 2 / stage.scale, 0.5);
const canvas = $("canvas");
canvas.oncontextmenu = (event) => event.preventDefault();
canvas.onpointerdown = (event) => {
  if (!event.isPrimary || !stage.layers.picture) return;
  const start = stage.toImage(event.offsetX, event.offsetY), [name, color] = state.classes[chosen] ?? [];
  canvas.setPointerCapture(event.pointerId);
  if (spaceHeld || event.button === 1 || (event.button === 2 && tool !== "outline")) drag = { panning: true };
  else if (!name) warn(new Error("Name or choose a class first."));
  else if (tool === "outline") drag = { start, name };
  else {
    drag = { edit: crypto.randomUUID(), name: null, radius: brushRadius(), points: [start], sent: 0 };
    if (tool === "brush") Object.assign(drag, { name, color: `#${color}` });
    stage.strokes.push(drag);
  }
  stage.draw();
};
canvas.onpointermove = (event) => {
  if (!event.isPrimary) return; // such as a palm on a touch screen
  const [x, y] = stage.toImage(event.offsetX, event.offsetY);
  stage.cursor = tool === "outline" ? null : [x, y, brushRadius()];
  if (drag?.panning) stage.pan(event.movementX, event.movementY);
  drag?.points?.push([x, y]);
  if (drag?.start && Math.hypot(x - drag.start[0], y - drag.start[1]) * stage.scale > 6) {
    const [left, top] = drag.start;
    stage.prompts = drag.box = [[Math.min(left, x), Math.min(top, y), 2], [Math.max(left, x), Math.max(top, y), 3]];
  }
  stage.draw();
};
canvas.onpointerleave = () => ((stage.cursor = null), stage.draw());
canvas.onpointerup = canvas.onpointercancel = (event) => {
  if (!event.isPrimary) return;
  if (drag?.points) {
    drag.lifted = true;
    drag.sent = Math.min(drag.sent, drag.points.length - 1); // Its arrival brings the new prediction.
    sendStroke();
  }
  const takesAway = event.button === 2 || event.altKey;
  if (drag?.start && (object || !takesAway)) {
    const mends = object && !drag.box && (takesAway || event.shiftKey);
    if (!mends) object = { image, edit: crypto.randomUUID(), name: drag.name, view: stage.view(), display: display(), points: [] };
    stage.prompts = object.points = drag.box ?? [...object.points, [...drag.start, takesAway ? 0 : 1]];
    const asked = { ...object };
    inTurn(() => call("outline", asked));
  }
  drag = null;
  render();
};

// The controls

function render() {
  const problem = outbox.problem && `Cannot save. ${outbox.problem} Your strokes wait in this browser.`;
  $("alert").textContent = problem || notice;
  $("alert").hidden = !(problem || notice);
  $("saved").textContent = problem ? "Not saved" : pending || outbox.waiting.length ? "Saving…" : "Saved";
  $("activity").textContent = state.activity && `${state.activity}…`;
  $("hint").textContent = (tool === "outline" && state.outlineProblem) || state.problem || HINTS[tool];
  $("accept").disabled = !stage.layers.prediction?.bitmap;
  for (const button of document.querySelectorAll("[data-tool]")) button.ariaPressed = button.dataset.tool === tool;
  [...$("classes").children].forEach((button, index) => (button.ariaPressed = index === chosen));
  for (const name of inView) Object.assign(tiles.get(name), { className: state.statuses[name] ?? "", ariaPressed: name === image });
  // Once accepted, the labels take the prediction's place.
  const done = state.statuses[image] === "done", shows = $("show").checked;
  stage.hidden = new Set([(done || !shows) && "prediction", done && !shows && "labels"]);
  stage.draw();
}

function choose(newTool, index = chosen) {
  [tool, chosen, object, stage.prompts] = [newTool, index, null, []];
  if (!state.outlineProblem) encode();
  render();
}

async function nameClass(name, old = null) {
  if (!name?.trim()) return;
  chosen = null;
  await outbox.flush();
  const index = await call("name_class", { name, old });
  chosen ??= index;
  await loadState();
}

function listClasses() {
  $("classes").replaceChildren(...state.classes.map(([name, color], index) => {
    const swatch = make("i"), key = index < 9 ? `${index + 1}` : "";
    const button = make("button", { title: "Double-click to rename" }, swatch, make("span", {}, name), make("kbd", {}, key));
    button.onclick = () => choose(tool === "eraser" ? "brush" : tool, index);
    button.ondblclick = () => nameClass(prompt("Rename this class in all labels", name), name);
    button.dataset.key = key;
    swatch.style.background = `#${color}`;
    return button;
  }));
}

addEventListener("unhandledrejection", (event) => (warn(event.reason), event.preventDefault()));
addEventListener("error", warn); // such as the browser's storage being full
for (const button of document.querySelectorAll("[data-tool]")) button.onclick = () => choose(button.dataset.tool);
$("undo").onclick = $("redo").onclick = ({ currentTarget }) => {
  const asked = { image, direction: currentTarget.id };
  choose(tool);
  if (pending) inTurn(() => outbox.add("step", asked));
  else outbox.add("step", asked);
};
$("new-class").onchange = ({ target }) => (nameClass(target.value), (target.value = ""), target.blur());
$("fit").onclick = () => stage.fit();
$("show").onchange = render;
$("black").oninput = $("white").oninput = () => ((stage.layers.whole = null), loadPicture());
$("bands").onchange = async () => {
  bands = [...$("bands").querySelectorAll("select")].map((select) => +select.value);
  $("black").oninput();
  await call("bands", { bands }).then(loadState);
};
$("accept").onclick = () => {
  const asked = { image, edit: crypto.randomUUID() };
  choose(tool);
  inTurn(() => outbox.problem || call("accept", asked));
};
$("next").onclick = async () => {
  const name = await call("next", { image });
  await (name ? open(name).catch((error) => (warn(error), $("next").click())) : $("finish").onclick());
};
$("finish").onclick = async () => {
  await turn.then(outbox.flush);
  if (outbox.problem) return;
  $("command").textContent = await call("finish");
  await loadState();
  const count = (status) => Object.values(state.statuses).filter((each) => each === status).length;
  $("counts").textContent = `${count("done")} accepted and ${count("painted")} with strokes, of ${names.length}. End segcli label with Ctrl-C, and run:`;
  $("ending").showModal();
};

onblur = () => (spaceHeld = false);
onkeydown = onkeyup = (event) => {
  if (event.target.id === "new-class" || $("ending").open) return;
  let key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
  if (key === " ") return (spaceHeld = event.type === "keydown"), event.preventDefault();
  if (event.type === "keyup" || drag || (event.repeat && key === "Enter")) return;
  if ((event.ctrlKey || event.metaKey) && !event.altKey) key = key === "z" && event.shiftKey ? "Ctrl+y" : `Ctrl+${key}`;
  const control = document.querySelector(`[data-key="${CSS.escape(key)}"]`);
  const others = { "[": () => $("size").stepDown(), "]": () => $("size").stepUp(), "+": () => stage.zoom(1.25), "=": () => stage.zoom(1.25), "-": () => stage.zoom(0.8) };
  if (control || others[key]) event.preventDefault();
  control?.click();
  others[key]?.();
};

// The strip. Thumbnails load one at a time, to leave the browser's connections to the brush.

const tiles = new Map(), inView = new Set(), shown = new Set();
const loadThumbnails = coalesced(async () => {
  for (const name of inView) {
    if (shown.has(name)) continue;
    shown.add(name);
    const bitmap = await call("thumbnail", { image: name }).catch(() => null);
    if (bitmap) Object.assign(tiles.get(name).firstChild, { width: bitmap.width, height: bitmap.height }).getContext("2d").drawImage(bitmap, 0, 0);
  }
}, warn);
const watcher = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    inView[isIntersecting ? "add" : "delete"](target.title);
    if (isIntersecting && !target.firstChild) target.append(make("canvas"), make("span", {}, target.title.split("/").pop()));
  }
  render();
  loadThumbnails();
});
for (const name of names) tiles.set(name, make("button", { title: name, onclick: () => open(name) }));
for (const tile of tiles.values()) $("strip").append(tile), watcher.observe(tile);

await loadState();
setInterval(loadState, 700);
for (const name of [...names.filter((each) => state.statuses[each] !== "done"), ...names]) {
  if (await open(name).then(() => true, warn)) break;
}
