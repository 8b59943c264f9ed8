// Builds nodes. A string always becomes a text node, so nothing that a model writes is markup.

export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

export function fromTemplate(id) {
  return document.getElementById(id).content.cloneNode(true);
}
