// Hides the elements matching #search's `data-items` selector unless they contain every typed word.
document.getElementById("search")?.addEventListener("input", ({ target }) => {
  const terms = target.value.toLowerCase().split(/\s+/).filter(Boolean);
  const items = [...document.querySelectorAll(target.dataset.items)];
  const matches = new Set(items.filter((item) => terms.every((term) => item.textContent.toLowerCase().includes(term))));
  for (const item of items) item.classList.toggle("no-match", !matches.has(item));
  for (const item of terms.length ? matches : []) item.closest("details")?.setAttribute("open", "");
  document.getElementById("match-count").textContent = terms.length ? `${matches.size} of ${items.length}` : "";
});
