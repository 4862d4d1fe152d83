// The training script, with an editor that opens on the chosen line.

import { element, fill } from "../static/dom.js";

const TOKENS = /(#.*)|("[^"]*")|\b(def|return|for|in|with|if|else|break)\b|\b(True|False|\d[\d.]*(?:e-?\d+)?)\b/g;
const KINDS = ["comment", "string", "keyword", "constant"];

/** Without `act`, the script is only read. */
export function codeView({ code, suppressed_errors, first_error }, act) {
  const lines = code.split("\n");
  const editors = new Map();
  const rows = lines.map((text, index) => {
    const row = element("li");
    const content = [element("span.gutter", {}, String(index + 1)), element("code", {}, coloured(text))];
    if (!act || !text) return fill(row, element("div.source", {}, content));
    const open = () => {
      editors.forEach((close) => close());
      const close = () => {
        editors.delete(row);
        fill(row, button);
      };
      const cancel = () => {
        close();
        button.focus();
      };
      editors.set(row, close);
      row.append(editor(text, index + 1, act, cancel));
      row.querySelector("textarea").focus();
    };
    const button = element("button.source", { type: "button", "aria-label": `Edit line ${index + 1}: ${text.trim()}`, onclick: open }, content);
    return fill(row, button);
  });
  const settings = lines.indexOf("") + 1;
  return [
    suppressed_errors > 0 && element("p.notice.error", {}, `The loop suppressed ${suppressed_errors} errors. The first: ${first_error}.`),
    element("div.script", {}, element("ol", {}, rows.slice(0, settings - 1)), element("ol", {}, rows.slice(settings))),
  ];
}

function editor(text, line, act, cancel) {
  const field = element("textarea", { rows: 2, maxlength: 2000, spellcheck: "false", "aria-label": `Replacement for line ${line}` });
  field.value = text.trim();
  const onsubmit = (event) => {
    event.preventDefault();
    act({ action_type: "fix_code", line, replacement: field.value });
  };
  const onkeydown = (event) => {
    if (event.key === "Escape") cancel();
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) onsubmit(event);
  };
  const buttons = element(
    "div.row",
    {},
    element("button.primary", { title: "Ctrl+Enter" }, "Replace line"),
    element("button", { type: "button", title: "Escape", onclick: cancel }, "Cancel"),
    element("span.muted", {}, "Add lines to insert code. Leave it empty to delete."),
  );
  return element("form.editor", { onsubmit, onkeydown }, field, buttons);
}

function coloured(text) {
  const parts = [];
  let end = 0;
  for (const match of text.matchAll(TOKENS)) {
    const kind = KINDS[match.slice(1).findIndex(Boolean)];
    parts.push(text.slice(end, match.index), element(`span.${kind}`, {}, match[0]));
    end = match.index + match[0].length;
  }
  return [...parts, text.slice(end)];
}
