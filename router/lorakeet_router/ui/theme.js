// Not a module: those run after the first paint, which would flash the wrong colours.
document.documentElement.dataset.theme = localStorage.getItem("lorakeet.theme") ?? "";

addEventListener("DOMContentLoaded", () => {
  const choice = document.getElementById("theme");
  choice.value = document.documentElement.dataset.theme;
  choice.addEventListener("change", () => {
    document.documentElement.dataset.theme = choice.value;
    localStorage.setItem("lorakeet.theme", choice.value);
  });
});
