// Shows the tooltip under the pointer in every plot of the same card. They share their time bins.
document.addEventListener("pointerover", ({ target }) => {
  for (const bin of document.querySelectorAll(".tooltips .active")) bin.classList.remove("active");
  if (!target.matches(".tooltips i")) return;
  const index = [...target.parentElement.children].indexOf(target);
  for (const { children } of target.closest(".card").querySelectorAll(".tooltips")) children[index]?.classList.add("active");
});
