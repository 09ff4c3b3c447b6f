"use strict";
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const panes = all(".pane:not(#spec)");
const only = document.getElementById("only");
const hint = document.getElementById("hint");
const advice = hint.textContent;
const used = new Set(all("[data-from]").flatMap((line) => line.dataset.from.split(" ")));
let chosen = null;

function show(line) {
  if (!line) return;
  const files = line.closest(".files");
  const below = line.getBoundingClientRect().top - files.getBoundingClientRect().top;
  files.scrollTop += below - files.clientHeight / 3;
}

// Goes to the start of a run of lit lines: the longest, or the one after or before the last shown.
function step(pane, by) {
  const runs = all(".lit:not(.lit + .lit)", pane);
  const lengths = runs.map(function length(line) {
    return line?.matches(".lit") ? 1 + length(line.nextElementSibling) : 0;
  });
  pane.run = by ? (pane.run + by + runs.length) % runs.length : lengths.indexOf(Math.max(...lengths));
  show(runs[pane.run]);
}

function choose(key, stay) {
  chosen = key;
  for (const line of all(".lit")) line.classList.remove("lit");
  for (const line of all("[role=button]")) {
    line.setAttribute("aria-pressed", line.dataset.key === key);
    line.classList.toggle("lit", line.dataset.key === key);
  }
  if (key) for (const line of all(`[data-from~="${key}"]`)) line.classList.add("lit");
  document.body.classList.toggle("narrow", only.checked && key !== null);
  hint.textContent = advice;
  for (const pane of panes) {
    const count = all(".lit", pane).length;
    pane.querySelector("output").value = key ? `${count} line${count === 1 ? "" : "s"}` : "";
    for (const button of all(".step", pane)) button.disabled = !count;
    pane.run = 0;
    if (pane !== stay) step(pane, 0);
  }
}

function pick(line) {
  if (used.has(line.dataset.key)) return choose(line.dataset.key === chosen ? null : line.dataset.key);
  choose(null);
  hint.textContent = "That line has no code of its own in this variant: it is a choice, or was folded away.";
}

for (const line of all("[data-key]")) {
  line.addEventListener("click", () => pick(line));
  if (!used.has(line.dataset.key)) continue;
  line.setAttribute("role", "button");
  line.tabIndex = 0;
  line.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" && event.key !== " ") return;
    event.preventDefault();
    pick(line);
  });
}

for (const pane of panes) {
  pane.addEventListener("click", (event) => {
    const line = event.target.closest("[data-from]");
    if (event.target.matches(".step")) step(pane, Number(event.target.value));
    if (!line || line.classList.contains("lit")) return;
    choose(line.dataset.from.split(" ")[0], pane);
    show(document.querySelector("#spec .lit"));
  });
  pane.querySelector("select")?.addEventListener("change", (event) => {
    const other = document.getElementById(event.target.value);
    event.target.value = pane.id;
    pane.hidden = true;
    other.hidden = false;
    other.querySelector("select").focus();
    step(other, 0);
  });
}

only.addEventListener("change", () => choose(chosen));
document.addEventListener("keydown", (event) => event.key === "Escape" && choose(null));
choose(null);
