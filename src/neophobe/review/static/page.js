// Shared by all modules: the server's latest state, the status message and the action queue.
export const getElement = (id) => document.getElementById(id);
export const formatCount = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
export const state = { version: null, decisions: {}, lessons: [], incomplete: [], stale: [], undoToken: null };
let queue = Promise.resolve();

// Sends a GET request, or a POST if `body` is given. Updates `state` if the response contains it.
export async function request(path, body) {
  const options = body && { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(path, options).catch(() => {
    throw new Error(`neophobe review has stopped${body ? ", so that was not saved" : ""}. Start it again.`);
  });
  const result = response.ok ? await response.json() : { error: `The request failed: ${response.statusText}.` };
  if (result.error) throw new Error(result.error);
  if (result.decisions) for (const name in state) state[name] = result[name];
  return result;
}

export function showMessage(text, isSuccess = false) {
  Object.assign(getElement("message"), { textContent: text, hidden: !text, className: isSuccess ? "warning good" : "warning" });
}

// Runs actions one at a time, and dispatches "statechange" after each.
export function enqueue(action, { silent = false } = {}) {
  queue = queue
    .then(() => silent || showMessage(""))
    .then(action)
    .catch((error) => silent || showMessage(error.message))
    .then(() => document.dispatchEvent(new Event("statechange")));
  return queue;
}
