// Loaded before the first paint, so that a chosen theme never flashes.
"use strict";

const root = document.documentElement;
if (localStorage.theme) root.dataset.theme = localStorage.theme;

function switchTheme() {
  const dark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  localStorage.theme = root.dataset.theme = dark ? "light" : "dark";
}

function closeMenus(except) {
  for (const menu of document.querySelectorAll(".menu[open]")) if (!menu.contains(except)) menu.open = false;
}

// The clipboard exists only on HTTPS and loopback. Elsewhere the text is left selected.
async function copy(input, button) {
  input.select();
  if (!navigator.clipboard) return;
  await navigator.clipboard.writeText(input.value);
  button.textContent = "Copied";
}

function showTrouble(text) {
  Object.assign(document.getElementById("offline"), { hidden: !text, textContent: text });
}

document.addEventListener("click", ({ target }) => {
  closeMenus(target);
  if (target.closest("[data-switch-theme]")) switchTheme();
  if (target.dataset.copy) copy(document.getElementById(target.dataset.copy), target);
});

document.addEventListener("change", ({ target }) => {
  if (target.matches("select") && target.form?.matches("[data-submit-on-change]")) target.form.requestSubmit();
});

// A browser cannot point at a fault in a folded field, and would refuse the form without a word.
document.addEventListener("invalid", ({ target }) => target.closest("details")?.toggleAttribute("open", true), true);

document.addEventListener("submit", (event) => {
  const question = event.submitter?.dataset.confirm;
  if (question && !confirm(question)) return event.preventDefault();
  // A double click would start two runs.
  const form = event.target;
  if (form.method !== "post") return;
  if (event.timeStamp - form.dataset.sentAt < 1000) return event.preventDefault();
  form.dataset.sentAt = event.timeStamp;
});

document.addEventListener("keydown", (event) => {
  const { key, target } = event;
  if (key === "Escape") return closeMenus(null);
  if (event.ctrlKey || event.metaKey || event.altKey) {
    if (key === "Enter" && target.matches("textarea")) target.form?.querySelector("button.primary")?.click();
    return;
  }
  if (target.matches("input, textarea, select")) return;
  const shortcut = document.querySelector(`[data-key="${CSS.escape(key)}"]`);
  if (!shortcut) return;
  event.preventDefault();
  shortcut.matches("input") ? shortcut.focus() : shortcut.click();
});

// A poll that is redirected has lost its session. Reloading leads to the sign-in page and back here.
document.addEventListener("htmx:beforeSwap", ({ detail }) => {
  if (new URL(detail.xhr.responseURL).pathname !== "/login/") return;
  detail.shouldSwap = false;
  location.reload();
});
document.addEventListener("htmx:sendError", () => showTrouble("The hub does not answer. This page may be out of date."));
document.addEventListener("htmx:afterOnLoad", ({ detail: { xhr } }) => {
  showTrouble(xhr.status < 400 ? "" : `The hub answered ${xhr.status} ${xhr.statusText}. Reload the page to see why.`);
});
