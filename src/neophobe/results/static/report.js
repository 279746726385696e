const cards = [...document.querySelectorAll("#cards .card")];
const isPressed = (button) => button.getAttribute("aria-pressed") === "true";
const data = JSON.parse(document.getElementById("data").textContent);

const timeline = createTimeline(document.querySelector("#timeline canvas"), data, (eventIndex) => {
  const card = document.getElementById(`event-${eventIndex + 1}`);
  if (!card) return;
  card.hidden = false;
  card.classList.remove("no-match");
  location.hash = card.id;
  card.scrollIntoView();
});

// The robot and the day depend on the other recordings, so index.html passes them in the URL.
function showOrigin(query) {
  if (!query.has("robot")) return;
  const prefix = [query.get("robot"), query.get("day")].filter(Boolean).map((part) => `${part} · `).join("");
  document.getElementById("origin").textContent = prefix;
  document.getElementById("back").hidden = false;
  document.title = prefix + document.title;
}

function filterAndSortCards() {
  const filters = [...document.querySelectorAll("[data-filter]")];
  const hiddenDetectors = filters.filter((button) => !isPressed(button)).map((button) => button.dataset.filter);
  const sortsByScore = isPressed(document.getElementById("sort-by-score"));
  for (const card of cards) {
    card.hidden = hiddenDetectors.includes(card.dataset.detector);
    card.style.order = sortsByScore ? -Math.round(Math.min(card.dataset.score, 1e5) * 1e4) : "";
  }
}

document.addEventListener("click", ({ target }) => {
  const [action, interval, toggle] = ["[data-action]", ".interval", "[aria-pressed]"].map((selector) => target.closest(selector));
  if (action) timeline[action.dataset.action]();
  if (interval) {
    const { start, end } = interval.closest("[data-start]").dataset;
    const margin = Math.max(2, end - start);
    timeline.setRange(+start - margin, +end + margin);
  }
  if (toggle) {
    toggle.setAttribute("aria-pressed", !isPressed(toggle));
    filterAndSortCards();
  }
});

showOrigin(new URLSearchParams(location.search));
