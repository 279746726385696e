// Plays the selected event: its frames, and a cursor over its plots.
import { getElement } from "./page.js";

const MAX_PLAYBACK_S = 20; // a longer event is played faster
const [player, screen, slider, heatToggle] = ["player", "screen", "seek", "show-heat"].map(getElement);
let event, clip, plots, currentTime, isPlaying = false, lastTimestampMs = 0;

const getCurrentFrame = () => clip.findLast((frame) => frame.time <= currentTime) ?? clip[0];
const isHeatHidden = () => heatToggle.getAttribute("aria-pressed") === "false";
export const getCurrentTime = () => currentTime;
export const getFrameTime = () => getCurrentFrame()?.time;

export function loadClip(selectedEvent, frames) {
  [event, clip] = [selectedEvent, frames];
  plots = [...document.querySelectorAll("#card .plot")].map((plot) => {
    const svg = plot.querySelector("svg");
    const cursor = svg.appendChild(document.createElementNS(svg.namespaceURI, "path"));
    cursor.classList.add("cursor");
    return { start: +plot.dataset.start, end: +plot.dataset.end, width: svg.viewBox.baseVal.width, cursor };
  });
  const times = [...clip.map((frame) => frame.time), ...plots.flatMap((plot) => [plot.start, plot.end])];
  player.hidden = !times.length;
  screen.hidden = !clip.length;
  heatToggle.hidden = !clip.some((frame) => frame.heat);
  setPlaying(false);
  currentTime = event.peak;
  if (!times.length) return;
  Object.assign(slider, { min: Math.min(...times), max: Math.max(...times) });
  seek(event.peak);
}

function seek(time) {
  slider.value = currentTime = time;
  getElement("clock").textContent = `${time.toFixed(2)} s`;
  for (const { start, end, width, cursor } of plots) {
    cursor.setAttribute("d", `M${((time - start) / (end - start || 1)) * width} -99v999`);
  }
  if (!clip.length) return;
  const { frame, heat } = getCurrentFrame();
  if (getElement("frame").src !== frame) getElement("frame").src = frame;
  getElement("heat").hidden = !heat || isHeatHidden();
  if (heat) getElement("heat").src = heat;
  screen.classList.toggle("in-alarm", event.start <= time && time <= event.end);
  screen.dispatchEvent(new Event("frame"));
}

function advancePlayback(timestampMs) {
  if (isPlaying) {
    const [start, end] = [+slider.min, +slider.max];
    const time = currentTime + ((timestampMs - lastTimestampMs) / 1000) * Math.max(1, (end - start) / MAX_PLAYBACK_S);
    seek(time > end ? start : time);
  }
  lastTimestampMs = timestampMs;
  requestAnimationFrame(advancePlayback);
}

export function setPlaying(shouldPlay) {
  isPlaying = shouldPlay && !player.hidden;
  getElement("play").firstChild.textContent = isPlaying ? "Pause" : "Play";
}

getElement("play").onclick = () => {
  if (!isPlaying && currentTime === event.peak) seek(+slider.min);
  setPlaying(!isPlaying);
};
getElement("frame").onload = ({ target }) => screen.style.setProperty("--aspect", target.naturalWidth / target.naturalHeight);
slider.oninput = () => seek(+slider.value);
heatToggle.onclick = () => {
  heatToggle.setAttribute("aria-pressed", isHeatHidden());
  seek(currentTime);
};
requestAnimationFrame(advancePlayback);
