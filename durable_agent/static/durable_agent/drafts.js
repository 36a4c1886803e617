// Keeps what is typed into our forms until the server has taken it. The pages work without this.
//
// A draft lives in this tab's sessionStorage, for one user and for twelve hours at most. It goes
// back only into a form with the same address and the same hidden fields, which say what the page
// showed. Otherwise it is shown as text to copy. Nothing here submits a form.
"use strict";

{
  const script = document.currentScript;
  const { user, page = location.pathname, isAnswer } = script.dataset;
  const STORE = "durable_agent_drafts";
  const TAKEN = /(?:^|; )durable_agent_taken=([\w.]*)/; // Set by web/drafts.py.
  const LIFETIME_MS = 12 * 3600 * 1000;
  const NOT_SHOWN = ["csrfmiddlewaretoken", "draft", "next", "from"];
  const FORMS = ":is(.da-page, .da-approval) form[method=post]";
  const unsent = new Map(); // Each form's draft, even if the browser refuses to store it.
  let isStored = true;
  let isLeavingSafely = false;

  // Storage

  function load() {
    const taken = document.cookie.match(TAKEN)?.[1].split(".") ?? [];
    let drafts = [];
    try {
      drafts = JSON.parse(sessionStorage.getItem(STORE)) ?? [];
    } catch {}
    for (const draft of drafts.filter(({ id }) => taken.includes(id))) {
      // What was unticked was left out of the action, and should not come back ticked.
      draft.entries = draft.entries.filter(({ value }) => value === false);
    }
    return drafts.filter((one) => one.user === user && one.entries.length && Date.now() - one.at < LIFETIME_MS);
  }

  function store(drafts) {
    try {
      sessionStorage.removeItem(STORE);
      if (drafts.length) sessionStorage.setItem(STORE, JSON.stringify(drafts));
      isStored = true;
    } catch {
      isStored = false;
    }
  }

  // Forms and their fields

  const isBox = (field) => field.type === "checkbox" || field.type === "radio";
  const nameOf = (field) => (isBox(field) ? `${field.name}=${field.value}` : field.name);
  const valueOf = (field) => (isBox(field) ? field.checked : field.value);
  const isText = ({ value }) => typeof value === "string" && value.trim() !== "";
  const fieldsOf = (form) => [...form.querySelectorAll("[name]:is(textarea, select, input):not([type=hidden], [type=file])")];

  function labelOf(field) {
    const label = field.labels[0]?.cloneNode(true);
    for (const aside of label?.querySelectorAll("select, kbd, .da-quiet") ?? []) aside.remove();
    return label?.textContent.trim() || field.ariaLabel || field.name;
  }

  function isChanged(field) {
    if (isBox(field)) return field.checked !== field.defaultChecked;
    if (!field.options) return field.value !== field.defaultValue.replace(/\r\n?/g, "\n");
    return field.selectedIndex !== Math.max([...field.options].findIndex((one) => one.defaultSelected), 0);
  }

  function keyOf(form) {
    const hidden = [...form.querySelectorAll("[type=hidden]")].filter(({ name }) => !NOT_SHOWN.includes(name));
    return JSON.stringify([form.getAttribute("action") ?? page, ...hidden.map(({ name, value }) => [name, value])]);
  }

  // On a page that answers a refused form, what was typed is the fields' default.
  const sentBack = new Set();

  function isSentBack(form, draft) {
    const values = new Map(fieldsOf(form).map((field) => [nameOf(field), valueOf(field)]));
    return isAnswer && draft.page === page && draft.entries.every(({ name, value }) => values.get(name) === value);
  }

  function save(form, id = Math.random().toString(36).slice(2)) {
    const typed = fieldsOf(form).filter((field) => isChanged(field) || sentBack.has(field));
    const entries = typed.map((field) => ({ name: nameOf(field), label: labelOf(field), value: valueOf(field) }));
    const draft = { id, user, page, key: keyOf(form), entries, at: Date.now() };
    const others = load().filter(({ key }) => key !== draft.key && key !== unsent.get(form)?.key);
    unsent.set(form, draft);
    store(entries.length ? [...others, draft] : others);
  }

  function fill(form, draft) {
    const filled = fieldsOf(form).filter((field) => {
      const entry = draft.entries.find(({ name }) => name === nameOf(field));
      if (!entry) return false;
      for (let box = field; (box = box.parentElement.closest("details")); ) box.open = true;
      if (valueOf(field) === entry.value) {
        sentBack.add(field);
        return false;
      }
      field[isBox(field) ? "checked" : "value"] = entry.value;
      field.dispatchEvent(new Event("input", { bubbles: true }));
      return true;
    });
    const names = fieldsOf(form).map(nameOf);
    const strays = draft.entries.filter(({ name }) => !names.includes(name));
    unsent.set(form, draft);
    if (!isAnswer) showAsText({ ...draft, entries: strays });
    if (!filled.length) return;
    const words = "Your unsent changes to this form are back.";
    form.before(notice(words, [], () => discard(form)));
  }

  function discard(form) {
    form.reset();
    for (const field of fieldsOf(form)) field.dispatchEvent(new Event("input", { bubbles: true }));
  }

  // Telling the user

  function element(tag, className, ...children) {
    const made = Object.assign(document.createElement(tag), { className });
    made.append(...children);
    return made;
  }

  function notice(words, details, onDiscard) {
    const button = Object.assign(element("button", "da-discard", "Discard"), { type: "button" });
    const made = element("div", "da-notice da-wait da-draft", words, " ", button, ...details);
    made.setAttribute("role", "status");
    button.addEventListener("click", () => {
      onDiscard();
      made.remove();
    });
    return made;
  }

  function showAsText(draft) {
    const texts = draft.entries.filter(isText);
    if (!texts.length) return;
    const details = texts.flatMap(({ label, value }) => [element("strong", "", label), element("div", "da-text", value)]);
    const words = "You typed this here earlier. The page has changed since, so it was not put back.";
    const onDiscard = () => store(load().filter(({ id }) => id !== draft.id));
    script.after(notice(words, details, onDiscard));
  }

  // A button with `data-drops` does not use the fields whose names begin with that.
  function onSubmit(event) {
    const { target: form, submitter } = event;
    const { drops, warning, keepsDraft } = submitter?.dataset ?? {};
    const draft = unsent.get(form);
    const isDropped = drops !== undefined && draft?.entries.some(({ name }) => name.startsWith(drops));
    if (isDropped && !confirm(warning)) return event.preventDefault();
    isLeavingSafely = true;
    if (!draft?.entries.length) return;
    save(form, draft.id);
    const field = form.elements.draft ?? Object.assign(element("input", ""), { type: "hidden", name: "draft" });
    field.value = keepsDraft === undefined ? draft.id : "";
    form.append(field);
  }

  // A reload, or Back, then asks for this address afresh instead of posting the form again.
  if (isAnswer) history.replaceState(null, "", location.href);

  document.addEventListener("DOMContentLoaded", () => {
    const drafts = new Map(load().map((draft) => [draft.key, draft]));
    store([...drafts.values()]);
    for (const form of document.querySelectorAll(FORMS)) {
      form.autocomplete = "off"; // The browser would put text back whatever the page now shows.
      const draft = drafts.get(keyOf(form)) ?? [...drafts.values()].find((one) => isSentBack(form, one));
      if (draft) fill(form, draft);
      drafts.delete(draft?.key);
      form.addEventListener("input", () => save(form));
      form.addEventListener("submit", onSubmit);
    }
    for (const draft of drafts.values()) if (draft.page === page && !isAnswer) showAsText(draft);
    document.querySelector("#logout-form")?.addEventListener("submit", () => store([]));
  });

  // A draft outlasts a link within the site, but perhaps no other way out, such as closing the tab.
  document.addEventListener("click", ({ target, ctrlKey, metaKey, shiftKey }) => {
    const link = target.closest('a[href]:not([href^="#"], [target])');
    isLeavingSafely = isStored && link?.origin === location.origin && !(ctrlKey || metaKey || shiftKey);
  });
  window.addEventListener("beforeunload", (event) => {
    const hasText = [...unsent.values()].some(({ entries }) => entries.some(isText));
    if (hasText && !isLeavingSafely) event.preventDefault();
    isLeavingSafely = false;
  });
}
