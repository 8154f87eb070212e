// DOM helpers.
export const $ = id => document.getElementById(id);

// Strings become text nodes, so nothing that a user or a model wrote is ever read as markup.
export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.filter(Boolean));
  return element;
}

export async function copyToClipboard(box) {
  try {
    await navigator.clipboard.writeText(box.value);
    return "Copied.";
  } catch {  // over plain HTTP to another machine, a browser offers no clipboard
    box.focus();
    box.select();
    return "The text is selected, so that you can copy it.";
  }
}

export function download(box, name) {
  const href = URL.createObjectURL(new Blob([box.value + "\n"], {type: "application/json"}));
  createElement("a", {href, download: name}).click();
  URL.revokeObjectURL(href);
  return "Downloaded.";
}
