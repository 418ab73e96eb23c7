// The page's language. `text` holds its words.

import { english } from "./english.js";
import { hebrew } from "./hebrew.js";

export let text = english;

export function setLanguage(code) {
  text = code === hebrew.code ? hebrew : english;
  document.documentElement.lang = text.code;
  document.documentElement.dir = text.dir;
  document.getElementById("language").lang = text.other;
  for (const element of document.querySelectorAll("[data-text]")) {
    element.textContent = text[element.dataset.text];
  }
}
