// Text from the server or the user enters the page only as text nodes, never as markup.

export const byId = (id) => document.getElementById(id);

export const keyIn = (id) => byId(id).value.trim();

export const fromTemplate = (id) => byId(id).content.firstElementChild.cloneNode(true);

export const count = (number, noun) =>
  `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

// Leaves equal text alone, so that a refresh neither ends a selection nor is read aloud again.
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

// An empty text hides the notice.
export function setNotice(element, text) {
  setText(element, text);
  element.hidden = !text;
}
