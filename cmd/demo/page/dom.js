// Helpers for drawing. Everything is set as text, never as markup.

export const byID = (id) => document.getElementById(id);

export const fromTemplate = (id) => byID(id).content.firstElementChild.cloneNode(true);

// setText leaves unchanged text alone, which keeps a reader's selection.
export function setText(element, value) {
  if (element.textContent !== value) element.textContent = value;
}

export function setOptions(select, names) {
  select.replaceChildren(...names.map((name) => new Option(name)));
}
