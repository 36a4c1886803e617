// Comforts for the page of an approval, which works without them.
// No shortcut decides: a letter only moves the focus to a button, which then takes Enter.
"use strict";

document.addEventListener("DOMContentLoaded", () => {
  const button = (key) => document.querySelector(`.da-page [data-key="${key}"]`);
  if (!button("s")) return;
  const form = document.querySelector(".da-decide");
  const note = form?.elements.note;
  const edit = form?.querySelector(".da-edit");
  const SETTLE_MS = 400;
  const TYPING_MS = 600;
  let picked = null;
  let typedAt = -Infinity;

  form?.classList.add("da-has-keys");

  // The second half of a double click would land on the next approval's button.
  const approve = button("a");
  if (approve) {
    approve.disabled = true;
    setTimeout(() => (approve.disabled = false), SETTLE_MS);
  }

  function pick(key) {
    const needsNote = key === "r" || (key === "a" && note?.required);
    if (!button(key)) return;
    if (needsNote && !note.value.trim()) return note.focus();
    (picked = button(key)).focus();
  }

  function openEdit() {
    if (!edit) return;
    edit.open = true;
    (edit.querySelector("textarea") ?? edit.querySelector("input, select"))?.focus();
  }

  const shortcuts = { a: pick, r: pick, s: pick, e: openEdit, n: () => note?.focus() };

  document.addEventListener("keydown", (event) => {
    const { key, target } = event;
    if (target.matches("input, textarea, select")) {
      if (key === "Escape" && form?.contains(target)) target.blur();
      return;
    }
    if (key === "Enter" && event.repeat) event.preventDefault();
    if (key === "Enter" || key === "Tab" || key === "Shift") return;
    if (target === picked) {
      // Any other key puts the button down again. A space would have pressed it.
      if (key === " ") event.preventDefault();
      picked.blur();
    }
    picked = null;
    if (key.length > 1 || event.ctrlKey || event.metaKey || event.altKey) return;
    if (performance.now() - typedAt < TYPING_MS || !shortcuts[key]) {
      typedAt = performance.now(); // Words that were meant for a field are no shortcuts.
      return;
    }
    event.preventDefault();
    shortcuts[key](key);
  });

  // A page that comes back with an error holds changes already, as its defaults.
  const sentBack = new Set(edit?.querySelectorAll('[data-edited="yes"]'));
  const isEdited = () => Boolean(edit?.querySelector('[data-edited="yes"]'));

  edit?.addEventListener("input", ({ target }) => {
    const field = target.closest(".da-field");
    const isDefault = target.selectedOptions?.[0].defaultSelected ?? target.value === target.defaultValue;
    field.dataset.edited = sentBack.has(field) || !isDefault ? "yes" : "";
    approve.textContent = isEdited() ? "Approve with changes" : "Approve";
  });
});
