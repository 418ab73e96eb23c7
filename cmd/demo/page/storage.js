// What the page remembers across a reload. Where the browser refuses storage, it forgets.

export function remember(name, value) {
  try {
    localStorage.setItem(`pglimit.${name}`, JSON.stringify(value));
  } catch {
    // The page works all the same.
  }
}

export function recall(name) {
  try {
    return JSON.parse(localStorage.getItem(`pglimit.${name}`));
  } catch {
    return null;
  }
}
