// Lists the model's lessons in a dialog, and removes any one of them.
import { enqueue, getElement, request, showMessage, state } from "./page.js";

const dialog = getElement("model-lessons"), list = dialog.querySelector("ol"), status = dialog.querySelector("[role=status]");
let renderedIds = null;

// Sends the ID of the displayed lesson, since the model may have gained others.
export function removeLesson(lesson, click) {
  if (!lesson || click.detail > 1) return; // the second click of a double click would hit the next lesson
  const report = (text, isSuccess) => showMessage((status.textContent = text), isSuccess);
  enqueue(async () => {
    report("Removing the lesson, and repeating the later ones…", true);
    await request("/lessons/remove", { id: lesson.id }).then(
      () => report(`Removed ${lesson.text}. To teach it again, decide its event again.`, true),
      (error) => report(error.message, false),
    );
  });
}

function createItem(lesson) {
  const item = getElement("lesson").content.firstElementChild.cloneNode(true);
  item.firstChild.textContent = lesson.text;
  item.lastChild.onclick = (click) => removeLesson(lesson, click);
  return item;
}

document.addEventListener("statechange", () => {
  const { lessons } = state, ids = lessons.map((lesson) => lesson.id).join();
  Object.assign(getElement("show-lessons"), { textContent: `Lessons (${lessons.length})`, disabled: !lessons.length });
  if (ids !== renderedIds) list.replaceChildren(...lessons.map(createItem));
  renderedIds = ids;
});

getElement("show-lessons").onclick = () => {
  status.textContent = "";
  dialog.showModal();
};
