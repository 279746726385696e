// Edits the region of an event's lesson: its interval and its bounding box.
import { enqueue, getElement, request, showMessage, state } from "./page.js";
import { getCurrentTime, getFrameTime, setPlaying } from "./player.js";

const MIN_BOX_SIDE = 0.02; // as a fraction of the frame
const [editor, screen, boxElement, startInput, endInput] = ["region", "screen", "box", "from", "to"].map(getElement);
export const unsavedRegions = {}; // by event key
let event, drag;

const getRegion = () => unsavedRegions[event.key] ?? state.decisions[event.key]?.region ?? event.region;
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

export function renderRegion(selectedEvent) {
  const isNewEvent = selectedEvent !== event;
  event = selectedEvent;
  editor.hidden = !event?.hasRegion;
  if (!event || drag) return;
  const { start, end, box, at } = getRegion();
  const decision = state.decisions[event.key], isTaught = decision?.taught && !decision.stillRaised;
  for (const [input, time] of [[startInput, start], [endInput, end]]) {
    if (isNewEvent || input !== document.activeElement) input.value = +time.toFixed(2);
  }
  editor.disabled = !!isTaught;
  getElement("reset").disabled = getRegion() === event.region;
  screen.classList.toggle("editable", event.acceptsBox && !isTaught);
  getElement("hint").textContent = isTaught ? "Taught." : box
    ? `Covers the object in the box at ${at.toFixed(2)} s. Drag the box, or draw another, on any frame.`
    : event.acceptsBox ? "Covers the whole frame. To teach a single object, draw a box around it." : "";
  drawBox(box);
  shadePlots(start, end);
}

function drawBox(box) {
  boxElement.hidden = !box;
  if (!box) return;
  const [left, top, right, bottom] = box.map((edge) => 100 * edge);
  boxElement.style.inset = `${top}% ${100 - right}% ${100 - bottom}% ${left}%`;
  boxElement.classList.toggle("other-frame", !drag && Math.abs(getCurrentTime() - getRegion().at) > 0.2);
}

function shadePlots(start, end) {
  for (const plot of document.querySelectorAll("#card .plot")) {
    const svg = plot.querySelector("svg"), [plotStart, plotEnd] = [+plot.dataset.start, +plot.dataset.end];
    const shade = svg.querySelector(".lesson-interval") ?? svg.appendChild(document.createElementNS(svg.namespaceURI, "path"));
    const toX = (time) => ((time - plotStart) / (plotEnd - plotStart || 1)) * svg.viewBox.baseVal.width;
    shade.classList.add("lesson-interval");
    shade.setAttribute("d", getRegion() === event.region ? "" : `M${toX(start)} -99H${toX(end)}v999H${toX(start)}z`);
  }
}

// Merges `fields` into the region. null restores the default region.
function updateRegion(fields) {
  if (editor.hidden || editor.disabled) return;
  const target = event;
  enqueue(async () => {
    if (target !== event) return;
    const region = fields && { ...getRegion(), ...fields };
    if (region && !(0 <= region.start && region.start < region.end)) throw new Error("A lesson needs 0 ≤ start < end.");
    const isBoxOutside = region?.box && !(region.start <= region.at && region.at <= region.end);
    const canSave = state.decisions[target.key] && !isBoxOutside;
    if (canSave) await request("/region", { key: target.key, region });
    if (region && !canSave) unsavedRegions[target.key] = region;
    else delete unsavedRegions[target.key];
    if (isBoxOutside) showMessage("The box is outside the lesson's interval. Draw it on a frame within the interval.");
  });
}

export const setStartToPlayhead = () => updateRegion({ start: getCurrentTime() });
export const setEndToPlayhead = () => updateRegion({ end: getCurrentTime() });
startInput.onchange = () => updateRegion({ start: startInput.valueAsNumber });
endInput.onchange = () => updateRegion({ end: endInput.valueAsNumber });
getElement("reset").onclick = () => updateRegion(null);
screen.addEventListener("frame", () => event && !drag && drawBox(getRegion().box));

function toFramePosition({ clientX, clientY }) {
  const { left, top, width, height } = screen.getBoundingClientRect();
  return [(clientX - left) / width, (clientY - top) / height].map((fraction) => clamp(fraction, 0, 1));
}

function computeDraggedBox(pointer) {
  const [x, y] = toFramePosition(pointer), [startX, startY] = drag.start;
  if (!drag.box) return [Math.min(x, startX), Math.min(y, startY), Math.max(x, startX), Math.max(y, startY)];
  const [left, top, right, bottom] = drag.box;
  const dx = clamp(x - startX, -left, 1 - right), dy = clamp(y - startY, -top, 1 - bottom);
  return [left + dx, top + dy, right + dx, bottom + dy];
}

screen.onpointerdown = (pointer) => {
  if (!screen.classList.contains("editable")) return;
  setPlaying(false);
  // Dragging inside a box that covers half of the frame draws a new one, since there is no space beside it.
  const { box } = getRegion(), isMove = box && pointer.target === boxElement && (box[2] - box[0]) * (box[3] - box[1]) < 0.5;
  drag = { start: toFramePosition(pointer), box: isMove && box };
  screen.setPointerCapture(pointer.pointerId);
};
screen.onpointermove = (pointer) => drag && drawBox(computeDraggedBox(pointer));
screen.onpointercancel = () => (drag = null);
screen.onpointerup = (pointer) => {
  if (!drag) return;
  const box = computeDraggedBox(pointer).map((edge) => +edge.toFixed(4)), { start, end } = getRegion();
  const hasMoved = toFramePosition(pointer).some((fraction, axis) => Math.abs(fraction - drag.start[axis]) > MIN_BOX_SIDE / 2);
  drag = null;
  if (!hasMoved || Math.min(box[2] - box[0], box[3] - box[1]) < MIN_BOX_SIDE) return renderRegion(event);
  // The clip is subsampled, so the displayed frame can precede the lesson's start.
  const isInside = start <= getCurrentTime() && getCurrentTime() <= end;
  updateRegion({ box, at: isInside ? Math.max(getFrameTime(), start) : getFrameTime() });
};
