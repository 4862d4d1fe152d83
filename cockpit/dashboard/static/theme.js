// Light or dark: the system's choice, until the reader makes one.

const STORED = "cockpit-theme";
const system = matchMedia("(prefers-color-scheme: dark)");
const root = document.documentElement;
const listeners = [];
let chosen = null;

try {
  chosen = localStorage.getItem(STORED);
} catch {
  // Sandboxed frames have no storage.
}

function apply() {
  root.dataset.theme = chosen ?? (system.matches ? "dark" : "light");
  listeners.forEach((listener) => listener());
}

export function toggleTheme() {
  chosen = root.dataset.theme === "dark" ? "light" : "dark";
  try {
    localStorage.setItem(STORED, chosen);
  } catch {
    // The choice then lasts as long as the page.
  }
  apply();
}

export function onThemeChange(listener) {
  listeners.push(listener);
}

/** The value of a variable of theme.css, such as "muted". */
export function themed(name) {
  return getComputedStyle(root).getPropertyValue(`--${name}`).trim();
}

/** A "#rrggbb" of the instruments' palette, as the current theme shows it. */
export function markColor(hex) {
  return themed(`mark-${hex.slice(1).toLowerCase()}`) || hex;
}

system.addEventListener("change", apply);
apply();
