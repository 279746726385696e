// Previews the pending lessons in a dialog, and saves them on confirmation.
import { formatCount, getElement, request, showMessage } from "./page.js";

const [dialog, saveButton, confirmButton] = ["proposal", "save", "confirm"].map(getElement);

function renderList(id, entries) {
  const createItem = ({ text, harmful }) => Object.assign(document.createElement("li"), { textContent: text, className: harmful ? "bad" : "" });
  getElement(id).replaceChildren(...entries.map(createItem));
}

// Resolves to "save", "confirm", or "" on cancellation.
function showProposal({ lessons, changes, warnings }) {
  const silencedCount = changes.filter((change) => change.harmful).length;
  const safeCount = lessons.filter((lesson) => !lesson.harmful).length;
  getElement("proposal-title").textContent = silencedCount
    ? `This would silence ${formatCount(silencedCount, "event")} marked real`
    : `Save ${formatCount(lessons.length, "lesson")}?`;
  getElement("effect").textContent = changes.length ? `Changes to ${formatCount(changes.length, "event")}` : "No event changes.";
  renderList("changes", changes);
  renderList("lessons", lessons);
  renderList("warnings", warnings.map((text) => ({ text })));
  saveButton.firstChild.textContent = silencedCount ? `Preview only the ${formatCount(safeCount, "other lesson")}` : "Save";
  saveButton.hidden = !!silencedCount && (!safeCount || safeCount === lessons.length);
  confirmButton.hidden = !silencedCount;
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue)));
}

export async function teachLessons(pendingCount, skippedKeys = []) {
  const status = `Previewing ${formatCount(pendingCount - skippedKeys.length, "lesson")}. Nothing is saved yet.`;
  let isDone = false;
  const pollProgress = () => request("/progress").then(({ progress }) => isDone || showMessage(`${status} ${progress}`, true), () => {});
  const timer = setInterval(pollProgress, 1000);
  showMessage(status, true);
  const { proposal } = await request("/proposal", { skippedKeys }).finally(() => (clearInterval(timer), (isDone = true)));
  if (!proposal.lessons.length) return showMessage(proposal.warnings.join("\n") || "There is nothing left to teach.");
  showMessage("");
  const choice = await showProposal(proposal);
  const harmfulKeys = proposal.lessons.filter((lesson) => lesson.harmful).map((lesson) => lesson.key);
  if (!choice) return showMessage("Nothing was taught.", true);
  if (choice === "save" && harmfulKeys.length) return teachLessons(pendingCount, [...skippedKeys, ...harmfulKeys]);
  const { lessonCount } = await request("/proposal/save", { token: proposal.token, confirmed: choice === "confirm" });
  showMessage(`Taught ${formatCount(lessonCount, "lesson")}. Run check again to see the remaining events.`, true);
}

saveButton.onclick = () => dialog.close("save");
confirmButton.onclick = (click) => click.detail < 2 && dialog.close("confirm"); // ignores a double click
getElement("cancel").onclick = () => dialog.close("");
dialog.onkeydown = (keyEvent) => {
  if (keyEvent.key !== "Enter" || keyEvent.repeat || keyEvent.target.tagName === "BUTTON" || saveButton.hidden) return;
  keyEvent.preventDefault();
  saveButton.click();
};
