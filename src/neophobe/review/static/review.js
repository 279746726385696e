// Lists the groups of events, and handles navigation and decisions.
import { removeLesson } from "./lessons.js";
import { enqueue, formatCount, getElement, request, showMessage, state } from "./page.js";
import { loadClip } from "./player.js";
import { teachLessons } from "./proposal.js";
import { renderRegion, setEndToPlayhead, setStartToPlayhead, unsavedRegions } from "./region.js";

const POLL_INTERVAL_MS = 2000;
const LESSON_STATUS = { stillRaised: " · still raised", taught: " · taught", removed: " · not taught" };
const [groupList, memberSection, nameInput, searchInput] = ["groups", "members", "name", "search"].map(getElement);
const [memberHeading, memberList] = memberSection.children;
let allGroups = [], groupsVersion = null; // the `state.version` that `allGroups` were loaded at
let groups = []; // after filtering
let groupIndex = 0, selected = null;
let isBusy = false; // during an action that may change the selection
let isNameEdited = false;

const countPending = () => Object.values(state.decisions).filter((decision) => decision.pending).length;
const isUndecided = (event) => !state.decisions[event.key];

const thumbnailLoader = new IntersectionObserver((entries) => {
  for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
    thumbnailLoader.unobserve(target);
    request(`/events/${target.dataset.key}/thumbnail`).then(({ url, sparkline }) => {
      if (url) Object.assign(target.firstChild, { textContent: "" }).style.backgroundImage = `url("${url}")`;
      if (sparkline) target.firstChild.replaceChildren(createSparkline(sparkline));
    }, () => {}); // the same error is reported when the event is selected
  }
});

function createSparkline(paths) {
  const svg = getElement("sparkline").content.firstElementChild.cloneNode(true);
  for (const name of ["band", "line"]) svg.querySelector(`.${name}`).setAttribute("d", paths[name]);
  return svg;
}

function createTile(event, title, subtitle) {
  const tile = getElement("tile").content.firstElementChild.cloneNode(true);
  tile.firstChild.classList.add(event.detector);
  tile.firstChild.textContent = event.detector;
  tile.querySelector("b").textContent = tile.title = title;
  tile.querySelector(".note").textContent = subtitle;
  tile.dataset.key = event.key;
  tile.onclick = () => navigate(() => selectEvent(event));
  thumbnailLoader.observe(tile);
  return tile;
}

function renderTileStatus(tile, events) {
  const decisions = events.map((event) => state.decisions[event.key]).filter(Boolean);
  const labels = new Set(decisions.map(({ verdict, name }) => (name ? `${verdict}: ${name}` : verdict)));
  const isUniform = decisions.length === events.length && labels.size === 1;
  const status = Object.entries(LESSON_STATUS).find(([flag]) => decisions.every((decision) => decision[flag]))?.[1] ?? "";
  const pill = tile.querySelector(".pill");
  pill.className = isUniform ? `pill ${decisions[0].verdict === "real" ? "bad" : "good"}` : "pill";
  pill.textContent = isUniform ? [...labels][0] + status : decisions.length ? `${decisions.length} of ${events.length} decided` : "";
}

function renderWarning(id, summary, names) {
  const details = getElement(id);
  details.hidden = !names.length;
  details.firstChild.textContent = summary;
  details.lastChild.replaceChildren(...names.map((name) => Object.assign(document.createElement("li"), { textContent: name })));
}

function renderState() {
  if (groupsVersion === null) return;
  const { incomplete, stale } = state, events = allGroups.flat(), decision = state.decisions[selected?.key];
  getElement("progress").textContent = events.length
    ? `${events.filter((event) => !isUndecided(event)).length} of ${formatCount(events.length, "event")} decided`
    : stale.length ? "No event, but the results are out of date"
    : incomplete.length ? "No event, but some data was not scored" : "All normal: no event to review";
  renderWarning("stale", `Out of date: ${formatCount(stale.length, "result")} of a different model or budget. Run check again.`, stale);
  renderWarning("incomplete", `Not fully scored: ${incomplete.join(", ")}.`, incomplete);
  getElement("teach").firstChild.textContent = countPending() ? `Teach ${formatCount(countPending(), "lesson")}` : "Nothing to teach";
  getElement("teach").disabled = !countPending();
  getElement("undo").disabled = !state.undoToken;
  getElement("remove-lesson").hidden = !decision?.taught;
  if (!isNameEdited && nameInput !== document.activeElement) nameInput.value = decision?.name ?? "";
  [...groupList.children].forEach((tile, index) => renderTileStatus(tile, groups[index]));
  if (selected) [...memberList.children].forEach((tile, index) => renderTileStatus(tile, [groups[groupIndex][index]]));
  renderRegion(selected);
}

function highlightTile(list, selectedIndex) {
  [...list.children].forEach((tile, index) => tile.setAttribute("aria-current", index === selectedIndex));
  list.children[selectedIndex].scrollIntoView({ block: "nearest", inline: "nearest" });
}

async function selectEvent(event) {
  const newGroupIndex = groups.findIndex((members) => members.includes(event)), members = groups[newGroupIndex];
  if (!members) return;
  const { html, clip, hasEvidence } = await request(`/events/${event.key}`);
  if (newGroupIndex !== groupIndex || !selected) {
    const formatSubtitle = ({ start, score }) => `${start.toFixed(1)} s · score ${score.toFixed(2)}`;
    memberHeading.textContent = members.length > 1 ? `${members.length} similar events. A decision applies to all of them.` : "";
    memberList.replaceChildren(...members.map((member) => createTile(member, member.recording, formatSubtitle(member))));
  }
  [groupIndex, selected] = [newGroupIndex, event];
  memberSection.hidden = getElement("scope").hidden = members.length < 2;
  getElement("actions").hidden = getElement("stage").hidden = false;
  getElement("card").innerHTML = html; // the server's template escapes all text
  getElement("card").querySelector(".interval").prepend(`${event.recording}, `);
  highlightTile(groupList, groupIndex);
  highlightTile(memberList, members.indexOf(event));
  loadClip(event, clip);
  if (!hasEvidence) showMessage("This result has no images or plots. Check again without --no-report to see them.");
}

async function reloadGroups() {
  ({ groups: allGroups, version: groupsVersion } = await request("/groups"));
  await applyFilter();
}

// Lists the events that contain every word of the filter. Keeps the selected event if it is among them.
async function applyFilter() {
  const terms = searchInput.value.toLowerCase().split(/\s+/), previousKey = selected?.key;
  const isMatch = ({ recording, detector, stream, explanation }) =>
    terms.every((term) => `${recording} ${detector} ${stream} ${explanation}`.toLowerCase().includes(term));
  [groups, selected] = [allGroups.map((members) => members.filter(isMatch)).filter((members) => members.length), null];
  const formatSubtitle = ({ length, 0: first }) => `${length > 1 ? formatCount(length, "event") : first.recording} · score ${first.score.toFixed(2)}`;
  groupList.replaceChildren(...groups.map((members) => createTile(members[0], members[0].explanation, formatSubtitle(members))));
  getElement("no-match").hidden = groups.length || !allGroups.length;
  const events = groups.flat(), previous = events.find((event) => event.key === previousKey);
  if (!previous) {
    resetNameInput();
    memberSection.hidden = getElement("actions").hidden = getElement("stage").hidden = true;
  }
  await selectEvent(previous ?? events.find(isUndecided) ?? events[0]);
}

function resetNameInput() {
  isNameEdited = false;
  nameInput.blur();
  nameInput.value = "";
}

function navigate(action) {
  if (isBusy) return;
  resetNameInput(); // its text was typed for the previous event
  enqueue(action);
}

function selectAdjacentEvent(offset) {
  const events = groups.flat();
  return selectEvent(events[events.indexOf(selected) + offset]);
}

// Ignores input until `action` ends, because the user has not yet seen the event that it selects.
function runExclusively(action) {
  if (isBusy) return;
  isBusy = true;
  enqueue(() => action().finally(() => (isBusy = false)));
}

function setVerdict(verdict, inputEvent) {
  if (isBusy || !selected || inputEvent.detail > 1) return; // ignores the second click of a double click
  const isSingle = inputEvent.shiftKey || getElement("single").checked, expectedVersion = groupsVersion;
  // The input shows the selected event's name, which is applied only on request. null keeps each event's name.
  const name = verdict === "real" && (isNameEdited || inputEvent.target === nameInput) ? nameInput.value : null;
  resetNameInput();
  runExclusively(async () => {
    if (expectedVersion !== groupsVersion) throw new Error("A new check has changed the events, so nothing was saved.");
    const events = isSingle ? [selected] : groups[groupIndex], keys = events.map((event) => event.key);
    const regions = Object.fromEntries(Object.entries(unsavedRegions).filter(([key]) => verdict && keys.includes(key)));
    const { unchangedCount } = await request("/verdict", { keys, verdict, name, regions });
    for (const key of keys) delete unsavedRegions[key];
    if (verdict) await selectEvent([...groups.slice(groupIndex), ...groups.slice(0, groupIndex)].flat().find(isUndecided));
    if (unchangedCount) showMessage(`${formatCount(unchangedCount, "event")} of that group kept an earlier decision. Hold Shift to change a single event.`);
    else if (verdict && events[0].detector === "health") showMessage("Saved as a label. Health events cannot be taught.");
    else if (!allGroups.flat().some(isUndecided)) showMessage(`Every event is decided.${countPending() ? " Now teach the model." : ""}`, true);
  });
}

function undoEdit() {
  if (!state.undoToken) return;
  runExclusively(async () => {
    const { key } = await request("/undo", { token: state.undoToken });
    await selectEvent(groups.flat().find((event) => event.key === key));
    showMessage("Undid the last decision.", true);
  });
}

getElement("harmless").onclick = (inputEvent) => setVerdict("harmless", inputEvent);
getElement("real").onclick = (inputEvent) => setVerdict("real", inputEvent);
getElement("clear").onclick = (inputEvent) => setVerdict(null, inputEvent);
getElement("teach").onclick = () => countPending() && runExclusively(() => teachLessons(countPending()));
getElement("undo").onclick = undoEdit;
getElement("remove-lesson").onclick = (click) => removeLesson(state.lessons.find(({ id }) => id === state.decisions[selected.key]?.lesson), click);
searchInput.oninput = () => enqueue(applyFilter);
nameInput.oninput = () => (isNameEdited = true);

const KEY_BINDINGS = {
  arrowright: () => navigate(() => selectAdjacentEvent(1)),
  arrowleft: () => navigate(() => selectAdjacentEvent(-1)),
  arrowdown: () => navigate(() => selectEvent(groups[groupIndex + 1]?.[0])),
  arrowup: () => navigate(() => selectEvent(groups[groupIndex - 1]?.[0])),
  " ": () => enqueue(() => getElement("play").click()),
  m: () => getElement("show-heat").click(),
  h: getElement("harmless").onclick,
  r: getElement("real").onclick,
  u: getElement("clear").onclick,
  z: undoEdit,
  f: () => searchInput.focus(),
  n: () => (nameInput.focus(), nameInput.select()),
  i: setStartToPlayhead,
  o: setEndToPlayhead,
  t: getElement("teach").onclick,
};

document.onkeydown = (keyEvent) => {
  if (document.querySelector("dialog[open]")) return;
  if (keyEvent.target === nameInput) {
    if (keyEvent.key === "Enter" && !keyEvent.isComposing) setVerdict("real", keyEvent);
    if (keyEvent.key === "Escape") (resetNameInput(), renderState());
    return;
  }
  if (["number", "search"].includes(keyEvent.target.type)) {
    if (["Enter", "Escape"].includes(keyEvent.key)) keyEvent.target.blur();
    return;
  }
  const key = keyEvent.key.toLowerCase();
  if (!KEY_BINDINGS[key] || (!selected && key !== "f") || keyEvent.ctrlKey || keyEvent.metaKey || keyEvent.altKey) return;
  keyEvent.preventDefault();
  document.activeElement.blur(); // otherwise Space also activates the focused button
  if (!keyEvent.repeat || key.startsWith("arrow")) KEY_BINDINGS[key](keyEvent); // auto-repeat must not decide events
};

// Another tab, `check` and `teach` can change the state at any time.
async function pollState() {
  await enqueue(async () => {
    if (document.hidden) return;
    await request("/state");
    if (state.version === groupsVersion) return;
    if (getElement("message").classList.contains("good")) showMessage(""); // it may request the check that has now run
    await reloadGroups();
  }, { silent: true });
  setTimeout(pollState, POLL_INTERVAL_MS);
}

document.addEventListener("statechange", renderState);
enqueue(reloadGroups).then(() => setTimeout(pollState, POLL_INTERVAL_MS));
